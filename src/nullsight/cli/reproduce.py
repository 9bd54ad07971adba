"""`nullsight reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nullsight.errors import InputError, suggest


def reproduce(
    experiment: Annotated[str, Argument(help="An experiment's name, or 'list'.", metavar="EXPERIMENT")],
    data: Annotated[
        Path, Option(envvar="NULLSIGHT_DATA", help="The folder of data sets; see docs/papers.md.", file_okay=False)
    ] = Path("nullsight-reproduce/data"),
    out: Annotated[Path, Option(help="The folder for tables and figures.", file_okay=False)] = Path(
        "nullsight-reproduce"
    ),
) -> None:
    """Write the papers' tables and figures."""
    from nullsight.experiments import algebraic, concepts

    experiments = algebraic.EXPERIMENTS | concepts.EXPERIMENTS
    if experiment == "list":
        for name, run in experiments.items():
            print(f"{name:20} {(run.__doc__ or '').partition(chr(10))[0]}")
        return
    if experiment not in experiments:
        raise InputError(f"There is no experiment called {experiment!r}. {suggest(experiment, experiments)}")
    experiments[experiment](data, out)
    print(f"The results are in {out}")
