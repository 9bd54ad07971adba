"""What `ns.audit_concepts` found, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from nullsight.concepts.inputs import are_pictures
from nullsight.concepts.report.readings import LayerOutcome, ScreenOutcome
from nullsight.files.images import to_levels
from nullsight.reports.base import Finding, Report
from nullsight.reports.storage import named_under

_TENSORS = ("witnesses", "samples", "pictures", "evidence")


@dataclass(frozen=True)
class ConceptFinding(Finding):
    """One concept. `counts` are of layers, and `rows` are the positions of the audited tokens among the `supplied`.

    `witnesses` has the forged tokens by layer. `samples` has the first few tokens of each set, and `pictures` each
    set's faceted visualisations, both for the first layer. `evidence` is for verification: at each layer the heights
    of the `tokens`, `negatives` and `witnesses`, and the `direction` along which they were taken, as `KIND.LAYER`.
    """

    concept: str
    rows: Sequence[int] = field(repr=False)
    layers: Mapping[str, LayerOutcome] = field(repr=False)
    screen: ScreenOutcome | None = field(repr=False)
    witnesses: Mapping[str, Tensor] = field(repr=False, compare=False)
    samples: Mapping[str, Tensor] = field(repr=False, compare=False)
    pictures: Mapping[str, Tensor] = field(repr=False, compare=False)
    supplied: int | None = field(default=None, repr=False)
    evidence: Mapping[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        data = super().stored()[0]
        tensors = {f"{group}.{name}": tensor for group in _TENSORS for name, tensor in data.pop(group).items()}
        data["layers"] = {name: asdict(outcome) for name, outcome in self.layers.items()}
        data["screen"] = self.screen and asdict(self.screen)
        return data, {name: to_levels(tensor) if is_eight_bit(tensor) else tensor for name, tensor in tensors.items()}

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        tensors = {name: tensor / 255 if tensor.dtype == torch.uint8 else tensor for name, tensor in tensors.items()}
        rebuilt: dict[str, Any] = {group: named_under(tensors, f"{group}.") for group in _TENSORS}
        rebuilt["layers"] = {name: LayerOutcome.restored(outcome) for name, outcome in data["layers"].items()}
        rebuilt["screen"] = data["screen"] and ScreenOutcome.restored(data["screen"])
        return super().restored(data | rebuilt, {})

    # Layers are not a sample from a population, so a verdict and a gate take their counts as they are.
    @property
    def verdict(self) -> str:
        return "forgeable" if self.counts["forgeable"] else super().verdict

    @property
    def worst_share(self) -> float:
        return (self.counts["forgeable"] + self.counts["inconclusive"]) / self.total


@dataclass(frozen=True, eq=False, repr=False)
class ConceptResults(Report):
    """`subject` holds the class, the settings and the sizes of the sets; docs/concepts.md lists its keys."""

    findings: Sequence[ConceptFinding]
    subject: Mapping[str, Any]
    notes: Sequence[str]

    kind = "concepts"
    _finding = ConceptFinding

    def __repr__(self) -> str:
        lines = (
            f"  {f.concept}: {f.verdict}, {f.counts['forgeable']} of {f.total} layers forged" for f in self.findings
        )
        return "\n".join([f"nullsight concept audit: {self.verdict}", *lines])

    def without_witnesses(self) -> Self:
        return replace(
            self, findings=[replace(finding, witnesses={}, samples={}, evidence={}) for finding in self.findings]
        )


def is_eight_bit(x: Tensor) -> bool:
    return are_pictures(x) and torch.equal((to_levels(x) / 255).to(x), x)
