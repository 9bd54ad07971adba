"""The report of `ns.audit_concepts`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from nullsight.concepts.inputs import are_pictures
from nullsight.concepts.pixels import encode
from nullsight.concepts.report.readings import LayerOutcome, ScreenOutcome
from nullsight.files.images import to_levels
from nullsight.reports.base import Finding, Report
from nullsight.reports.storage import write_together

_TENSORS = ("witnesses", "samples", "pictures", "evidence")
_DERIVED = ("verdict", "forged_share")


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

    # Layers are not a sample from a population, so a verdict and a gate take their counts as they are.
    @property
    def verdict(self) -> str:
        return "forgeable" if self.counts["forgeable"] else super().verdict

    @property
    def worst_share(self) -> float:
        return (self.counts["forgeable"] + self.counts["inconclusive"]) / self.total


@dataclass(frozen=True, eq=False, repr=False)
class ConceptReport(Report):
    """`subject` holds the class, the settings and the sizes of the sets; docs/concepts.md lists its keys."""

    findings: Sequence[ConceptFinding]
    subject: Mapping[str, Any]
    notes: Sequence[str]

    kind = "concepts"

    def __repr__(self) -> str:
        lines = (
            f"  {f.concept}: {f.verdict}, {f.counts['forgeable']} of {f.total} layers forged" for f in self.findings
        )
        return "\n".join([f"nullsight concept audit: {self.verdict}", *lines])

    def html(self) -> str:
        from nullsight.concepts.report.page import page

        return page(self)

    def without_witnesses(self) -> Self:
        return replace(self, findings=[replace(each, witnesses={}, samples={}, evidence={}) for each in self.findings])

    def save(self, folder: str | Path, *, witnesses: bool = True) -> Path:
        """As every report, and each forged set of pictures as PNG files under `tokens/`."""
        root = Path(folder) / "tokens"
        files: dict[Path, bytes] = {}
        for index, finding in enumerate(self.findings if witnesses else ()):
            for layer, tokens in finding.witnesses.items():
                if _is_eight_bit(tokens):
                    place = root / _slug(index, finding.concept) / _slug(list(finding.layers).index(layer), layer)
                    paths = (place / f"forged-{row:04}.png" for row in finding.rows)
                    files |= dict(zip(paths, encode(tokens, format="PNG"), strict=True))
        write_together(files)
        page = super().save(folder, witnesses=witnesses)
        for earlier in set(root.glob("[0-9]*-*/[0-9]*-*/forged-[0-9]*.png")) - set(files):
            earlier.unlink()
        return page

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        findings, tensors = [], {}
        for index, finding in enumerate(self.findings):
            plain = asdict(replace(finding, witnesses={}, samples={}, pictures={}, evidence={}))
            derived = {name: getattr(finding, name) for name in _DERIVED}
            findings.append({key: value for key, value in plain.items() if key not in _TENSORS} | derived)
            for group in _TENSORS:
                for key, each in getattr(finding, group).items():
                    tensors[f"findings.{index}.{group}.{key}"] = to_levels(each) if _is_eight_bit(each) else each
        return {"verdict": self.verdict, "subject": self.subject, "notes": self.notes, "findings": findings}, tensors

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        def under(prefix: str) -> dict[str, Tensor]:
            found = {key.removeprefix(prefix): each for key, each in tensors.items() if key.startswith(prefix)}
            return {key: each / 255 if each.dtype == torch.uint8 else each for key, each in found.items()}

        findings = []
        for index, stored in enumerate(data["findings"]):
            parts = {key: value for key, value in stored.items() if key not in _DERIVED}
            parts["layers"] = {name: LayerOutcome.restored(each) for name, each in stored["layers"].items()}
            parts["screen"] = stored["screen"] and ScreenOutcome.restored(stored["screen"])
            parts |= {group: under(f"findings.{index}.{group}.") for group in _TENSORS}
            findings.append(ConceptFinding(**parts))
        return cls(findings, data["subject"], data["notes"])


def _is_eight_bit(x: Tensor) -> bool:
    return are_pictures(x) and torch.equal((to_levels(x) / 255).to(x), x)


def _slug(index: int, name: str) -> str:
    """A folder's name that is safe and unique, whatever the user called the thing."""
    return f"{index}-{re.sub(r'[^A-Za-z0-9_]+', '-', name)[:40].strip('-')}"
