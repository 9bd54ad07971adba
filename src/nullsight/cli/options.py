"""Options that several commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from nullsight.errors import printable

REPORT_FOLDER = Path("nullsight-report")
DATA, _THREAT, _GOAL = "Data", "Threat", "Goal"

Model = Annotated[
    str,
    Argument(
        help="A .skops, .onnx, XGBoost, LightGBM or CatBoost file, timm:NAME, hf:NAME, a folder of either, or "
        "module:factory.",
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
Drop = Annotated[list[str] | None, Option(help="Another column to leave out.", rich_help_panel=DATA)]
Epsilon = Annotated[
    str | None, Option(help="The budget: 0.1 or 8/255 in the data's units, or 0.5std.", rich_help_panel=_THREAT)
]
Frozen = Annotated[list[str] | None, Option(help="A column that may not move.", rich_help_panel=_THREAT)]
Switches = Annotated[
    int | None,
    Option(min=0, help="How many categories or blanks of a row may be switched.", rich_help_panel=_THREAT),
]
Keep = Annotated[
    str | None, Option(help="What must stay: logits, probabilities, or label (the decision).", rich_help_panel=_THREAT)
]
Edits = Annotated[
    int | None, Option(min=0, help="How many columns of a row may change at all.", rich_help_panel=_THREAT)
]
ReasonCodes = Annotated[
    int | None,
    Option(min=1, help="Try to change one of this many reasons for an adverse decision.", rich_help_panel=_GOAL),
]
Adverse = Annotated[
    str | None, Option(help="The adverse class, by name or index. Unset, the second.", rich_help_panel=_GOAL)
]
Group = Annotated[
    list[str] | None, Option(help="NAME=COLUMN,COLUMN: columns that make one reason.", rich_help_panel=_GOAL)
]
Hide = Annotated[list[str] | None, Option(help="Try to conceal that this column was used.", rich_help_panel=_GOAL)]
Promote = Annotated[list[str] | None, Option(help="Try to make this column look important.", rich_help_panel=_GOAL)]
Top = Annotated[int | None, Option(min=1, help="Try to replace half of this many top reasons.", rich_help_panel=_GOAL)]
Signed = Annotated[bool, Option("--signed", help="Rank reasons by contribution, not magnitude.", rich_help_panel=_GOAL)]


def gate(report: Any, fail_above: float | None) -> None:
    """What `--fail-above` does."""
    if fail_above is None:
        return
    if failures := report.failures(fail_above):
        print(*(f"gate failed: {printable(failure)}" for failure in failures), sep="\n", file=sys.stderr)
        raise Exit(1)
    for finding in report.deciding:
        print(printable(f"gate passed: {finding.explainer} ({finding.scope}): {finding.describe_counts()}"))
