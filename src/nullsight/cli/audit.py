"""`nullsight audit` and `nullsight demo`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from nullsight.cli import options
from nullsight.cli.options import REPORT_FOLDER, Cutoff, Device, Model, Out, Task, Trust, Weights, gate
from nullsight.cli.questions import AttackOptions, column_names
from nullsight.cli.repeating import describe_commands
from nullsight.cli.settings import parse_rows, read_settings
from nullsight.errors import Caution, printable

_RUN = "Running"


def demo(
    name: Annotated[
        Literal["breast-cancer", "digits", "trees"], Argument(metavar="[NAME]", help="breast-cancer, digits or trees.")
    ] = "breast-cancer",
    out: Out = REPORT_FOLDER,
) -> None:
    """Train a small model on bundled data, and audit it."""
    import nullsight as ns
    from nullsight.experiments import demos
    from nullsight.reports.terminal import logged_progress

    about, arguments = demos.demo(name)
    print(about, end="\n\n")
    with logged_progress():
        report = ns.audit(**arguments)
    _present(report, out)


def audit(
    context: Context,
    model: Model,
    data: Annotated[
        str, Argument(help="A CSV, TSV, xlsx, Parquet, npy or npz file, or a folder of images.", metavar="DATA")
    ],
    out: Out = REPORT_FOLDER,
    explainer: Annotated[
        list[str] | None,
        Option(help="ig, kernel-shap, lime, smoothgrad, gradient, … or module:factory for your own. May be repeated."),
    ] = None,
    target: Annotated[
        str | None, Option(help="The class to explain, by name or index. Unset, the predicted one.")
    ] = None,
    fail_above: Annotated[
        float | None, Option(min=0, max=1, help="Exit with 1 if the forged share may exceed this.")
    ] = None,
    junit: Annotated[Path | None, Option(help="Also write the result as JUnit XML to this file.")] = None,
    witnesses: Annotated[bool, Option(help="Save the forged inputs, which hold people's records.")] = True,
    config: Annotated[
        Path | None, Option(callback=read_settings, is_eager=True, help="A TOML file with any of these options.")
    ] = None,
    label: Annotated[
        str | None, Option(help="The column of true labels, to leave out.", rich_help_panel=options.DATA)
    ] = None,
    drop: options.Drop = None,
    text: Annotated[
        str | None, Option(help="The column of strings, for a model of text.", rich_help_panel=options.DATA)
    ] = None,
    reference: Annotated[
        str | None, Option(help="Typical data, such as the training set.", rich_help_panel=options.DATA)
    ] = None,
    rows: Annotated[str | None, Option(help="How many rows to sample, or 'all'.", rich_help_panel=options.DATA)] = None,
    epsilon: options.Epsilon = None,
    frozen: options.Frozen = None,
    switches: options.Switches = None,
    edits: options.Edits = None,
    keep: options.Keep = None,
    reason_codes: options.ReasonCodes = None,
    adverse: options.Adverse = None,
    group: options.Group = None,
    hide: options.Hide = None,
    promote: options.Promote = None,
    top: options.Top = None,
    signed: options.Signed = False,
    task: Task = None,
    cutoff: Cutoff = None,
    class_name: Annotated[
        list[str] | None, Option(help="What the report calls a class. Repeat for each, in the model's order.")
    ] = None,
    weights: Weights = None,
    trust: Trust = False,
    device: Device = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same report.", rich_help_panel=_RUN)] = 0,
    sweep: Annotated[bool, Option(help="Try smaller and larger budgets too.", rich_help_panel=_RUN)] = True,
    fixes: Annotated[
        Literal["none", "quick", "all"],
        Option(help="The remedies to measure; 'all' adds a repair and other explainers.", rich_help_panel=_RUN),
    ] = "quick",
    time_budget: Annotated[
        float | None, Option(min=0, help="Stop searching after these seconds.", rich_help_panel=_RUN)
    ] = None,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.", rich_help_panel=_RUN)] = None,
    resume: Annotated[
        bool, Option("--resume", help="Finish an interrupted audit in --out.", rich_help_panel=_RUN)
    ] = False,
) -> None:
    """Find out whether a model's explanations can be forged."""
    attack_options = AttackOptions(
        epsilon, frozen, switches, edits, keep, reason_codes, adverse, group, hide, promote, top, signed
    )
    sample = parse_rows(rows)

    import nullsight as ns
    from nullsight.audits.execution import clear_checkpoint
    from nullsight.cli.loading import open_cluster, open_explainer, open_model
    from nullsight.files.inputs import MOST_ROWS, read_inputs
    from nullsight.files.models import names_factory
    from nullsight.reports.junit import write_junit
    from nullsight.reports.terminal import logged_progress

    module = ns.adapt(
        open_model(model, weights, device, trust=trust), task=task, cutoff=cutoff, class_names=class_name or None
    )
    if resume and not (out / ".unfinished").exists():
        print(
            f"There is nothing to resume in {printable(str(out))}, so the audit starts from the beginning.",
            file=sys.stderr,
        )
    read = partial(read_inputs, model=module, label=label, drop=drop or (), text=text)
    loaded = read(data, most=None if isinstance(sample, str) else max(MOST_ROWS, sample or 0))
    others = None if reference is None else read(reference, names=column_names(loaded.inputs) or None, most=MOST_ROWS)
    typical = (others or loaded).inputs
    with open_cluster(scheduler) as executor, logged_progress():
        report = ns.audit(
            module,
            loaded.inputs,
            explainers=explainer and [open_explainer(spec, model=module, reference=typical) for spec in explainer],
            goal=attack_options.goal(loaded.inputs),
            target=target,
            reference=others and others.inputs,
            seed=seed,
            **attack_options.amendments(loaded.inputs),
            fixes="all" if fixes == "all" else fixes == "quick",
            rows=sample,
            sweep=sweep,
            time_budget=time_budget,
            executor=executor,
            checkpoint=out / ".unfinished",
            resume=resume,
        )
    said = [*loaded.notes, *(type(note)(f"Reference data: {note}") for note in (others.notes if others else ()))]
    if weights is None and names_factory(model) and getattr(module, "original", None) is None:
        said.append(
            Caution("No --weights were given, so the model was audited as its factory returned it, trained or not.")
        )
    subject = {**report.subject, "model": f"{Path(model).name} ({report.subject['model']})", "data": Path(data).name}
    subject["command"] = describe_commands(context, module, report.recipes["explainers"])
    _present(replace(report, notes=[*said, *report.notes], subject=subject), out, said, witnesses=witnesses)
    if junit is not None:
        write_junit(report, junit, fail_above)
    clear_checkpoint(out / ".unfinished")
    gate(report, fail_above)


def _present(report: Any, out: Path, read: Sequence[str] = (), *, witnesses: bool = True) -> None:
    from nullsight.reports.rows import write_rows
    from nullsight.reports.terminal import show

    # The terminal is often a CI log, which must not hold records that the files do not.
    report = report if witnesses else report.without_witnesses()
    page = report.save(out)
    write_rows(report, out / "rows.csv")
    show(report, read)
    print(f"\nThe full report is {printable(str(page))}")
