"""Options that several commands share."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nullsight.cli.settings import read_settings
from nullsight.errors import printable

REPORT_FOLDER = Path("nullsight-report")
DATA, MODEL, RUN = "Data", "Model", "Running"

Model = Annotated[
    str,
    Argument(
        help="A .skops, .onnx, XGBoost, LightGBM or CatBoost file, timm:NAME, hf:NAME, a folder of either, or "
        "module:factory.",
        metavar="MODEL",
    ),
]
Out = Annotated[Path, Option(help="The folder for the report.", file_okay=False)]
Weights = Annotated[Path | None, Option(help="A safetensors file for module:factory.", rich_help_panel=MODEL)]
Trust = Annotated[
    bool, Option("--trust", help="Load a pickle, .pt2 or TorchScript model, which can run code.", rich_help_panel=MODEL)
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Unset, CUDA if there is one.", rich_help_panel=MODEL)]
Explainers = Annotated[
    list[str] | None,
    Option(help="ig, kernel-shap, lime, smoothgrad, gradient, … or module:factory for your own. May be repeated."),
]
Data = Annotated[
    str, Argument(help="A CSV, TSV, xlsx, Parquet, npy or npz file, or a folder of images.", metavar="DATA")
]
Config = Annotated[
    Path | None, Option(callback=read_settings, is_eager=True, help="A TOML file with any of these options.")
]
Kinds = Annotated[
    list[str] | None,
    Option(
        "--kind", help="A kind of forgery for the gate to count: spill-over, wrong-way, offset or direct. Unset, all."
    ),
]
Junit = Annotated[Path | None, Option(help="Also write the result as JUnit XML to this file.")]
Witnesses = Annotated[bool, Option(help="Save the forged inputs, which hold people's records.")]
Reference = Annotated[str | None, Option(help="Typical data, such as the training set.", rich_help_panel=DATA)]
Rows = Annotated[str | None, Option(help="How many rows to sample, or 'all'.", rich_help_panel=DATA)]
Workers = Annotated[int, Option(help="How many processes share the search; -1 for every core.", rich_help_panel=RUN)]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.", rich_help_panel=RUN)]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A command in which a parameter whose type is a dataclass stands for an option for each of its fields."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: kind for name, parameter in parameters.items() if is_dataclass(kind := parameter.annotation)
    }

    @wraps(command)
    def expanded(**given: Any) -> None:
        built = {
            name: kind(**{part.name: given.pop(part.name) for part in fields(kind)}) for name, kind in groups.items()
        }
        command(**given, **built)

    flat = [
        option.replace(kind=option.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for option in (inspect.signature(parameter.annotation).parameters.values() if name in groups else [parameter])
    ]
    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    expanded.__annotations__ = {option.name: option.annotation for option in flat}
    return expanded


def gate(report: Any, fail_above: float | None, kinds: Sequence[str] | None = None) -> None:
    """What `--fail-above` does."""
    if fail_above is None:
        return
    if failures := report.failures(fail_above, kinds=kinds):
        print(*(f"gate failed: {printable(failure)}" for failure in failures), sep="\n", file=sys.stderr)
        raise Exit(1)
    counted = f", counting {' and '.join(kinds)}" if kinds else ""
    for finding in report.gated(kinds):
        print(printable(f"gate passed: {finding.explainer} ({finding.scope}): {finding.describe_counts()}{counted}"))
