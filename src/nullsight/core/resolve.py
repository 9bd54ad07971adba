"""From the threat as a user states it, or leaves it, to an edit space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nullsight.core.edits import EditSpace
from nullsight.core.models.model import Model
from nullsight.core.schema import Schema
from nullsight.core.threat import Threat
from nullsight.errors import InputError
from nullsight.registry import families, first


@dataclass(frozen=True)
class ThreatRequest:
    """The user's `threat` or, without one, the `amendments` to the one that is inferred from the data.

    `x` and `reference` are batches in the schema's encoding. Rows that are being `replayed` were checked before.
    """

    model: Model
    x: Tensor
    reference: Tensor | None
    threat: Threat | None
    amendments: Mapping[str, Any]
    replayed: bool = False

    @property
    def schema(self) -> Schema:
        return self.model.schema


@dataclass(frozen=True)
class ResolvedThreat:
    """A threat whose edits are all spelled out, and its space. `reference` has the rows that are taken as typical.

    The budget is `budget` times the `unit`. `choices` are sentences on what was chosen for the user.
    `set_aside` has the positions of the rows with outliers, among the inputs and in the reference. The columns
    with `heavy_tails` have a budget under their standard deviation's share. `locked` has the flat positions that the
    user froze, or gave no budget. The `locks_bind` if they stop an edit that would be allowed, or cover every feature.
    For a table's inferred threat, `misfit` marks the columns to which the reference data gives too small a budget.
    """

    threat: Threat
    space: EditSpace
    reference: Tensor
    budget: float
    unit: str
    choices: Sequence[str] = ()
    set_aside: Mapping[str, Sequence[int]] = field(default_factory=dict)
    heavy_tails: Sequence[str | int] = ()
    locked: Sequence[int] = ()
    locks_bind: bool = False
    misfit: Tensor | None = None


def resolve(request: ThreatRequest) -> ResolvedThreat:
    given = [name for name, value in request.amendments.items() if value is not None]
    if request.threat is not None and not isinstance(request.threat, Threat):
        raise InputError(f"The threat is a {type(request.threat).__name__}; expected ns.Threat(epsilon=...).")
    if request.threat is not None and given:
        raise InputError(f"Both a threat and {given[0]} were passed. Put {given[0]} in the threat, or drop the threat.")
    resolved = first(family.resolve(request) for family in families())
    assert resolved is not None
    return resolved
