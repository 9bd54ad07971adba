"""The threat and the goal, from the options that state them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from typer import Option

from nullsight.cli.settings import parse_epsilon, parse_group
from nullsight.errors import InputError

_THREAT, _GOAL = partial(Option, rich_help_panel="Threat"), partial(Option, rich_help_panel="Goal")


@dataclass(frozen=True)
class AttackOptions:
    """The options as they were typed. They are checked at once, before anything slow is imported."""

    epsilon: Annotated[
        list[str] | None,
        _THREAT(
            "--epsilon",
            "--threat",
            help="The budget: 0.1 or 8/255 in the data's units, or 0.5std. Or, for each column that may change: "
            "income=10%, debt=-5000..0, years=1, score=0.1std, job=switch.",
        ),
    ] = None
    frozen: Annotated[list[str] | None, _THREAT(help="A column that may not move.")] = None
    switches: Annotated[int | None, _THREAT(min=0, help="How many categories or blanks of a row may be switched.")] = (
        None
    )
    edits: Annotated[int | None, _THREAT(min=0, help="How many columns of a row may change at all.")] = None
    keep: Annotated[str | None, _THREAT(help="What must stay: logits, probabilities, or label (the decision).")] = None
    tolerance: Annotated[float | None, _THREAT(min=0, help="How far what must stay may move.")] = None
    reason_codes: Annotated[
        int | None, _GOAL(min=1, help="Try to change one of this many reasons for an adverse decision.")
    ] = None
    adverse: Annotated[str | None, _GOAL(help="The adverse class, by name or index. Unset, the second.")] = None
    group: Annotated[list[str] | None, _GOAL(help="NAME=COLUMN,COLUMN: columns that make one reason.")] = None
    hide: Annotated[list[str] | None, _GOAL(help="Try to conceal that this column was used.")] = None
    promote: Annotated[list[str] | None, _GOAL(help="Try to make this column look important.")] = None
    top: Annotated[int | None, _GOAL(min=1, help="Try to replace half of this many top reasons.")] = None
    signed: Annotated[bool, _GOAL("--signed", help="Rank reasons by contribution, not magnitude.")] = False

    def __post_init__(self) -> None:
        if sum(map(bool, (self.hide, self.promote, self.top or self.signed, self.reason_codes))) > 1:
            raise InputError("There is one goal. Pass only one of --hide, --promote, --top and --reason-codes.")
        if (self.adverse or self.group) and not self.reason_codes:
            raise InputError("--adverse and --group go with --reason-codes. Pass that too.")
        if self.epsilon and not self._by_name:
            parse_epsilon(self.epsilon[-1])

    @property
    def _by_name(self) -> bool:
        if len(named := {"=" in entry for entry in self.epsilon or ()}) > 1:
            raise InputError("--epsilon is given both by name and for all columns. Name each column that may change.")
        return True in named

    def amendments(self, inputs: Any, unread: Sequence[str] = ()) -> dict[str, Any]:
        """The changes to the inferred threat, under the names that `audit` gives them. `unread` columns need none."""
        import nullsight as ns

        epsilon: Any = None
        if self.epsilon and self._by_name:
            names, _, changes = zip(*(entry.rpartition("=") for entry in self.epsilon), strict=True)
            epsilon = {
                name: change
                for name, change in zip(_features(list(names), inputs), changes, strict=True)
                if name not in unread
            }
        elif self.epsilon:
            size, in_deviations = parse_epsilon(self.epsilon[-1])
            epsilon = ns.Std(size) if in_deviations else size
        others = {name: getattr(self, name) for name in ("switches", "edits", "keep", "tolerance")}
        return {
            "epsilon": epsilon,
            "frozen": _features(self.frozen and [name for name in self.frozen if name not in unread], inputs),
            **others,
        }

    def goal(self, inputs: Any, unread: Sequence[str] = ()) -> Any:
        """The stated goal, or None for the default one."""
        import nullsight as ns

        if self.hide or self.promote:
            return (ns.Hide if self.hide else ns.Promote)(_features(self.hide or self.promote, inputs))
        if self.reason_codes:
            groups = {
                name: _features(read, inputs)
                for name, columns in map(parse_group, self.group or ())
                if (read := [column for column in columns if column not in unread])
            }
            adverse = 1 if self.adverse is None else self.adverse
            return ns.ReasonCodes(self.reason_codes, adverse=adverse, groups=groups or None)
        return ns.TopK(self.top or 1, signed=self.signed) if self.top or self.signed else None


def column_names(inputs: Any) -> list[str]:
    """Empty unless the inputs are a table whose columns have names."""
    columns = getattr(inputs, "columns", ())
    return list(columns) if all(isinstance(column, str) for column in columns) else []


def _features(given: list[str] | None, inputs: Any) -> Any:
    names = column_names(inputs)
    return given and [int(name) if name.isdecimal() and name not in names else name for name in given]
