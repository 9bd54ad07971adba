"""Options that several commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from nullsight.errors import printable

REPORT_FOLDER = Path("nullsight-report")

Model = Annotated[
    str,
    Argument(
        help="A .skops, .onnx, XGBoost, LightGBM or CatBoost file, timm:NAME, hf:NAME, a folder of either, or module:factory.",
        metavar="MODEL",
    ),
]
Out = Annotated[Path, Option(help="The folder for the report.", file_okay=False)]
Task = Annotated[
    Literal["classification", "multi-label", "regression"] | None,
    Option(help="What the model's outputs are, if its file does not say."),
]
Cutoff = Annotated[float | None, Option(help="The probability of the second class from which the model gives it.")]
Weights = Annotated[Path | None, Option(help="A safetensors file for module:factory.")]
Trust = Annotated[bool, Option("--trust", help="Load a pickle, .pt2 or TorchScript model, which can run code.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Unset, CUDA if there is one.")]


def gate(report: Any, fail_above: float | None) -> None:
    """What `--fail-above` does."""
    if fail_above is not None and (failures := report.failures(fail_above)):
        print(*(f"gate failed: {printable(failure)}" for failure in failures), sep="\n", file=sys.stderr)
        raise Exit(1)
