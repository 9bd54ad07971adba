"""`nullsight audit` and `nullsight demo`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from nullsight.cli import options
from nullsight.cli.options import REPORT_FOLDER, Out, gate
from nullsight.cli.questions import AttackOptions
from nullsight.cli.repeating import describe_commands
from nullsight.cli.settings import parse_rows
from nullsight.cli.subjects import DataOptions, ModelOptions
from nullsight.errors import Caution, printable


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
    model: options.Model,
    data: options.Data,
    *,
    out: Out = REPORT_FOLDER,
    explainer: options.Explainers = None,
    target: Annotated[
        str | None, Option(help="The class to explain, by name or index. Unset, the predicted one.")
    ] = None,
    fail_above: Annotated[
        float | None, Option(min=0, max=1, help="Exit with 1 if the forged share may exceed this.")
    ] = None,
    kinds: options.Kinds = None,
    junit: options.Junit = None,
    witnesses: options.Witnesses = True,
    config: options.Config = None,
    data_options: DataOptions,
    reference: options.Reference = None,
    rows: options.Rows = None,
    attack_options: AttackOptions,
    model_options: ModelOptions,
    seed: options.Seed = 0,
    sweep: Annotated[bool, Option(help="Try smaller and larger budgets too.", rich_help_panel=options.RUN)] = True,
    fixes: Annotated[
        Literal["none", "quick", "all"],
        Option(help="The remedies to measure; 'all' adds a repair and other explainers.", rich_help_panel=options.RUN),
    ] = "quick",
    time_budget: Annotated[
        float | None, Option(min=0, help="Stop searching after these seconds.", rich_help_panel=options.RUN)
    ] = None,
    workers: options.Workers = 1,
    scheduler: Annotated[
        str | None, Option(help="The address of a Dask scheduler.", rich_help_panel=options.RUN)
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Finish an interrupted audit in --out.", rich_help_panel=options.RUN)
    ] = False,
) -> None:
    """Find out whether a model's explanations can be forged."""
    sample = parse_rows(rows)

    import nullsight as ns
    from nullsight.audits.execution import clear_checkpoint
    from nullsight.cli.loading import open_cluster, open_explainer
    from nullsight.files.models import names_factory
    from nullsight.reports.base import check_kinds
    from nullsight.reports.junit import write_junit
    from nullsight.reports.terminal import logged_progress

    kinds = check_kinds(kinds) if kinds else None
    module = model_options.open(model)
    if resume and not (out / ".unfinished").exists():
        print(
            f"There is nothing to resume in {printable(str(out))}, so the audit starts from the beginning.",
            file=sys.stderr,
        )
    loaded = data_options.read(data, module, sample=sample)
    others = None if reference is None else data_options.read(reference, module, like=loaded.inputs)
    typical = (others or loaded).inputs
    with open_cluster(scheduler) as executor, logged_progress():
        report = ns.audit(
            module,
            loaded.inputs,
            explainers=explainer and [open_explainer(spec, model=module, reference=typical) for spec in explainer],
            goal=attack_options.goal(loaded.inputs, loaded.unread),
            target=target,
            reference=others and others.inputs,
            seed=seed,
            **attack_options.amendments(loaded.inputs, loaded.unread),
            fixes="all" if fixes == "all" else fixes == "quick",
            rows=sample,
            sweep=sweep,
            time_budget=time_budget,
            workers=workers,
            executor=executor,
            checkpoint=out / ".unfinished",
            resume=resume,
        )
    said = [*loaded.notes, *(type(note)(f"Reference data: {note}") for note in (others.notes if others else ()))]
    if model_options.weights is None and names_factory(model) and getattr(module, "original", None) is None:
        said.append(
            Caution("No --weights were given, so the model was audited as its factory returned it, trained or not.")
        )
    subject = {**report.subject, "model": f"{Path(model).name} ({report.subject['model']})", "data": Path(data).name}
    subject["command"] = describe_commands(context, module, report.recipes["explainers"])
    _present(replace(report, notes=[*said, *report.notes], subject=subject), out, said, witnesses=witnesses)
    if junit is not None:
        write_junit(report, junit, fail_above, kinds)
    clear_checkpoint(out / ".unfinished")
    gate(report, fail_above, kinds)


def _present(report: Any, out: Path, read: Sequence[str] = (), *, witnesses: bool = True) -> None:
    from nullsight.reports.rows import write_rows
    from nullsight.reports.terminal import show

    # The terminal is often a CI log, which must not hold records that the files do not.
    report = report if witnesses else report.without_witnesses()
    page = report.save(out)
    write_rows(report, out / "rows.csv")
    show(report, read)
    print(f"\nThe full report is {printable(str(page))}")
