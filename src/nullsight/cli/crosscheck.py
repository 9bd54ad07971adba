"""`nullsight crosscheck`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from nullsight.cli import options
from nullsight.cli.questions import AttackOptions
from nullsight.cli.subjects import DataOptions, ModelOptions
from nullsight.errors import InputError, printable


def crosscheck(
    files: Annotated[
        list[str],
        Argument(
            help="A model and the population's table; or that table alone, with --outputs.", metavar="[MODEL] DATA"
        ),
    ],
    *,
    out: options.Out = Path("nullsight-crosscheck"),
    explainer: options.Explainers = None,
    outputs: Annotated[
        str | None, Option(help="Without a model: the column of DATA with its outputs, or a file of them.")
    ] = None,
    attributions: Annotated[Path | None, Option(help="Without a model: a table of the claimed attributions.")] = None,
    target: Annotated[str | None, Option(help="Of more than two classes, the one to check.")] = None,
    gate: Annotated[bool, Option("--gate", help="Exit with 1 if a column is understated.")] = False,
    junit: options.Junit = None,
    witnesses: Annotated[bool, Option(help="Save the background, or the outputs and attributions, for verify.")] = True,
    config: options.Config = None,
    data_options: DataOptions,
    attack_options: AttackOptions,
    model_options: ModelOptions,
    seed: options.Seed = 0,
) -> None:
    """Find the columns whose part an explanation understates, on a population that you trust."""
    *model, data = files
    if len(model) > 1 or bool(model) == bool(outputs) or bool(model) == bool(attributions) or len(explainer or ()) > 1:
        raise InputError("Pass MODEL DATA with at most one --explainer, or DATA with --outputs and --attributions.")

    import nullsight as ns
    from nullsight.cli.loading import open_explainer
    from nullsight.files.vendors import read_vendor_files
    from nullsight.reports.junit import write_junit

    if model:
        module = model_options.open(model[0])
        loaded = data_options.read(data, module)
        rows, notes, unread = loaded.inputs, loaded.notes, loaded.unread
        given = {
            "explainer": explainer and open_explainer(explainer[0], model=module, reference=rows),
            "target": target,
        }
    else:
        rows, scores, claimed, notes = read_vendor_files(
            Path(data), str(outputs), Path(str(attributions)), data_options.left_out
        )
        module, given, unread = None, {"outputs": scores, "attributions": claimed}, ()
    goal = attack_options.goal(rows, unread) if attack_options.reason_codes else None
    report = ns.crosscheck(
        module, rows, **{name: value for name, value in given.items() if value is not None}, goal=goal, seed=seed
    )
    names = {"data": Path(data).name} | (
        {"model": f"{Path(model[0]).name} ({report.subject['model']})"} if model else {}
    )
    page = replace(report, subject={**report.subject, **names}).save(out, witnesses=witnesses)
    print(printable("\n".join([repr(report), *(f"• {note}" for note in notes), f"\nThe full report is {page}"])))
    if junit is not None:
        write_junit(report, junit, None)
    if gate and report.understated:
        raise Exit(1)
