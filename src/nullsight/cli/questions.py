"""The threat and the goal, from the options that state them."""

from dataclasses import dataclass
from typing import Any

from nullsight.cli.settings import parse_epsilon, parse_group
from nullsight.errors import InputError


@dataclass(frozen=True)
class AttackOptions:
    """The options as they were typed. They are checked at once, before anything slow is imported."""

    epsilon: str | None
    frozen: list[str] | None
    switches: int | None
    edits: int | None
    keep: str | None
    reason_codes: int | None
    adverse: str | None
    group: list[str] | None
    hide: list[str] | None
    promote: list[str] | None
    top: int | None
    signed: bool

    def __post_init__(self) -> None:
        if sum(map(bool, (self.hide, self.promote, self.top or self.signed, self.reason_codes))) > 1:
            raise InputError("There is one goal. Pass only one of --hide, --promote, --top and --reason-codes.")
        if (self.adverse or self.group) and not self.reason_codes:
            raise InputError("--adverse and --group go with --reason-codes. Pass that too.")
        if self.epsilon is not None:
            parse_epsilon(self.epsilon)

    def amendments(self, inputs: Any) -> dict[str, Any]:
        """The changes to the inferred threat, under the names that `audit` gives them."""
        import nullsight as ns

        size, in_deviations = (None, False) if self.epsilon is None else parse_epsilon(self.epsilon)
        epsilon = ns.Std(size) if in_deviations and size is not None else size
        frozen = _features(self.frozen, inputs)
        return {"epsilon": epsilon, "frozen": frozen, "switches": self.switches, "edits": self.edits, "keep": self.keep}

    def goal(self, inputs: Any) -> Any:
        """The stated goal, or None for the default one."""
        import nullsight as ns

        if self.hide or self.promote:
            return (ns.Hide if self.hide else ns.Promote)(_features(self.hide or self.promote, inputs))
        if self.reason_codes:
            groups = {name: _features(columns, inputs) for name, columns in map(parse_group, self.group or ())}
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
