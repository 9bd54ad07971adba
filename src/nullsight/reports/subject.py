"""What was audited, and under which rules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from nullsight.core.threat import Change, Percent, numbers
from nullsight.errors import listed
from nullsight.reports.attributions import AttributionFinding, AttributionResults
from nullsight.reports.pages import number

SCOPES = {"symmetry": "edits the model cannot see", "any": "any edit within the limit"}
_EXPLAINERS = {
    "ig": "integrated gradients",
    "kernel-shap": "KernelSHAP",
    "tree-shap": "TreeSHAP",
    "gradient-shap": "GradientSHAP",
    "input-x-gradient": "input × gradient",
    "smoothgrad": "SmoothGrad",
    "deeplift": "DeepLIFT",
    "lime": "LIME",
    "c-lime": "C-LIME",
    "grad-cam": "Grad-CAM",
}
_MULTIPLES = {0.25: "a quarter of", 0.5: "half of", 0.75: "three quarters of", 1: "the whole of", 2: "twice"}


@dataclass(frozen=True)
class Allowance:
    """What the threat lets one column do. Its number may `fall` and `rise` so far, in whole steps where it has them."""

    name: str
    fall: float | Percent
    rise: float | Percent
    switches: bool
    low: float
    high: float
    step: float

    @property
    def move(self) -> str:
        """In words, to follow the column's name; empty if its number cannot move."""
        fall, rise = (
            f"{number(end.percent, 3)}%" if isinstance(end, Percent) else number(end, 3) if end else ""
            for end in (self.fall, self.rise)
        )
        if fall == rise:
            return rise and f"by {rise}"
        return " or ".join(f"{way} by {size}" for way, size in (("down", fall), ("up", rise)) if size)

    @property
    def frozen(self) -> bool:
        return not (self.move or self.switches)


def joined(parts: Sequence[str], most: int | None = None) -> str:
    """ "a, b and c", or "a, b and 7 more"."""
    if most is not None and len(parts) > most + 1:
        parts = [*parts[:most], f"{len(parts) - most:,} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def counted(count: int, things: str) -> str:
    return f"{count:,} {things.removesuffix('s') if count == 1 else things}"


def times(factor: float) -> str:
    """Every budget but the headline one is given as a multiple of it, as in `report.frame()`."""
    figure = f"{number(100 * factor, 2)}% of" if factor < 1 else f"{number(factor, 3)} times"
    return f"{_MULTIPLES.get(round(factor, 3), figure)} the edit limit"


def needed(report: AttributionResults, factor: float) -> str:
    """The size of a forgery, to follow "needed". Some edits use none of the limit."""
    if factor:
        return times(factor)
    return "only a switch of a category or a blank" if is_table(report) else "only an edit that the model cannot see"


def explainer(finding: AttributionFinding) -> str:
    """The name that people know it by."""
    name, space, twin = finding.explainer.partition(" (")
    return _EXPLAINERS.get(name, name) + space + twin


def row_label(report: AttributionResults, row: int) -> str:
    label = report.subject["row_labels"].get(str(row), row)
    return " / ".join(map(str, label)) if isinstance(label, list) else str(label)


def column_name(report: AttributionResults, column: int) -> str:
    names = report.subject["feature_names"]
    return names[column] if names else f"feature {column}"


def class_name(report: AttributionResults, index: int) -> str:
    names = report.subject["class_names"]
    name = str(names[index] if names and index < len(names) else index)
    return f"class {name}" if name.isdecimal() else f"“{name}”"


def is_table(report: AttributionResults) -> bool:
    return report.subject["things"] == "rows" and len(report.subject["shape"]) == 1


def allowances(report: AttributionResults) -> list[Allowance]:
    """One for each column of a table, and none for other inputs."""
    if not is_table(report):
        return []
    threat, (width,) = report.threat, report.subject["shape"]
    named = {str(name): change for name, change in threat.epsilon.items()} if by_name(report) else {}
    fields = [
        numbers("epsilon", 0 if by_name(report) else threat.epsilon),
        *threat.ends(),
        numbers("step", 0 if threat.step is None else threat.step),
    ]
    frozen = set(map(str, () if threat.frozen is None else threat.frozen))
    grouped = [column for group in threat.one_hot or () for column in group if column is not None]
    categories = set(map(str, [*report.subject["categories"], *(threat.categorical or ()), *grouped]))
    blankable = set(map(str, threat.blankable or ()))
    columns = []
    for at, (epsilon, low, high, step) in enumerate(
        torch.stack([values.expand(width) for values in fields], 1).tolist()
    ):
        name = column_name(report, at)
        keys = {name} if report.subject["feature_names"] and name.isdecimal() else {name, str(at)}
        change = 0 if keys & (frozen | categories) else named.get(name, named.get(str(at), epsilon))
        fall, rise = (_reach(end, step) for end in (change if isinstance(change, tuple) else (change, change)))
        switches = bool(threat.switches and keys & (categories | blankable) and not keys & frozen)
        columns.append(Allowance(name, fall, rise, switches, low, high, step))
    return columns


def _reach(end: Change, step: float) -> float | Percent:
    if isinstance(end, Percent):
        return Percent(abs(end.percent)) if end.percent else 0
    size = abs(end) if isinstance(end, int | float) else 0
    return step * math.floor(size / step + 1e-9) if step else size


def by_name(report: AttributionResults) -> bool:
    return isinstance(report.threat.epsilon, Mapping)


def inferred(report: AttributionResults) -> bool:
    """Whether nobody said how far the inputs may be edited. Formats 1 to 3 did not record that."""
    request = report.subject.get("request")
    return request is not None and not request["stated"] and "epsilon" not in request["threat"]


def adverse(report: AttributionResults) -> str:
    """The decision that all the audited inputs got, if the goal concerns one."""
    stated = report.recipes["goal"].get("fields", {}).get("adverse")
    return "" if stated is None else class_name(report, stated) if isinstance(stated, int) else f"“{stated}”"


def margin(report: AttributionResults) -> str:
    """How far a reason has changed if that does not count as a forgery, to follow "by"."""
    recipe = report.recipes["goal"]
    # Where half of the top k must be overtaken, one reason can change by any amount and not count.
    if not (fields := recipe.get("fields", {})).get("margin") or (recipe["class"] == "TopK" and fields["k"] > 1):
        return "less than the goal asks"
    return f"under {number(100 * fields['margin'], 3)}% of the explanation's total weight"


def facts(report: AttributionResults) -> dict[str, str]:
    """Which model, data and date. Reports of the first two formats did not record them all."""
    subject, provenance = report.subject, report.provenance
    model = subject.get("model", "Name not recorded")
    if subject.get("cutoff") is not None:
        decision = "each label" if subject["task"] == "multi-label" else class_name(report, 1)
        model += f", which gives {decision} at a probability of {number(100 * subject['cutoff'])}% or above"
    elif subject.get("boundary"):
        model += f", which gives {class_name(report, 1)} at a score above {number(subject['boundary'])}"
    data, sampled = counted(subject["audited"], subject["things"]), subject["audited"] < subject["total"]
    if sampled:
        data = f"{subject['audited']:,} of the {counted(subject['total'], subject['things'])}"
    data += f" in {subject['data']}" if subject.get("data") else ""
    if decided := adverse(report):
        data += (
            f": every one that was decided as {decided}"
            if sampled and subject.get("complete")
            else f", all decided as {decided}"
        )
    return {
        "Model": f"{model}; fingerprint {provenance['model_hash'][:8]}",
        "Data": f"{data}; fingerprint {provenance['data_hash'][:8]}",
        "Date": provenance.get("date", "Not recorded"),
    }


def limit(report: AttributionResults) -> str:
    """The headline budget in the inputs' own units, to follow "The edit limit:"."""
    size, unit, threat = report.subject["budget"], report.subject["budget_unit"], report.threat
    if unit == "words":
        swaps = (
            f"up to {number(100 * size, 3)}% of the words (at least one), but not the top reason, may become synonyms"
        )
        return f"{swaps if size else 'no word may be swapped'}; edits that the model cannot see are not limited"
    amounts = {
        "std": f"{number(100 * size, 3)}% of its usual spread (standard deviation)",
        "levels": f"{number(size, 3)} of 255 brightness levels",
        "units": number(size, 3),
    }
    what = "pixel" if report.subject["things"] == "images" else "number"
    words = f"each {what} may move by up to {amounts.get(unit, 'an amount of its own')}"
    moving = [f"{column.name} {column.move}" for column in allowances(report) if column.move]
    if by_name(report):
        words = f"numbers may move at most as follows: {joined(moving, 8)}" if moving else "no number may move"
    elif moving and unit != "units":
        words += f", such as {joined(moving[:3])}"
    if heavy := report.subject.get("heavy_tails"):
        words += f"; the limit is lower for {listed(heavy)}, where a few extreme values inflate the spread"
    if threat.switches and by_name(report):
        switching = joined([column.name for column in allowances(report) if column.switches], 8)
        words += f"; {switching} may be switched (at most {counted(threat.switches, 'fields')})" * bool(switching)
    elif threat.switches:
        words += f"; {counted(threat.switches, 'fields')} may also take another category, be blanked or be filled in"
    return words + ("" if threat.edits is None else f"; at most {counted(threat.edits, 'fields')} may change")


def frozen(report: AttributionResults, most: int | None = None) -> str:
    """A sentence on what could not be edited; empty for inputs other than tables, if everything could."""
    if not (columns := allowances(report)):
        total, still = report.subject["columns"], report.subject["columns"] - report.subject["movable"]
        return f"{still:,} of the {total:,} values of each input were frozen." if 0 < still < total else ""
    names = [column.name for column in columns if column.frozen]
    if not names:
        return editable(report)
    share = f"{len(names):,} of {len(columns):,} fields"
    return f"Frozen, so left as they are under the tested rules ({share}): {joined(names, most)}."


def editable(report: AttributionResults) -> str:
    """A sentence on how much of an input could be edited."""
    if not (columns := allowances(report)):
        return f"{report.subject['movable']:,} of the {report.subject['columns']:,} values of each input could move."
    moving, switching = (
        sum(bool(column.move) for column in columns),
        sum(column.switches and not column.move for column in columns),
    )
    if moving == len(columns):
        return "Every field could move."
    kinds = f"; {switching:,} {'category' if switching == 1 else 'categories'} could switch" if switching else ""
    return f"Of the {counted(len(columns), 'fields')}, {counted(moving, 'numbers')} could move{kinds}."


def definition(report: AttributionResults) -> str:
    """What forging is, under this threat."""
    if report.threat.keep == "label":
        rest = "decision does not. Its score may move"
    else:
        rest = "prediction barely moves" if report.subject["regressor"] else "decision stays and its score barely moves"
    return f"To forge an explanation is to edit the input so that the explanation changes, while the model's {rest}."


def held(report: AttributionResults) -> str:
    """What did not change, to follow "while"."""
    threat = report.threat
    if threat.keep == "label":
        return "the model's decision stayed the same"
    tolerance, *others = numbers("tolerance", threat.tolerance or 0).flatten().tolist()
    if report.subject["regressor"]:
        sizes = joined([number(value, 2) for value in (tolerance, *others)], 5)
        return f"the model's prediction{'s' * bool(others)} moved by no more than {sizes}"
    if threat.keep == "probabilities":
        size = f"{number(100 * tolerance, 2)} percentage point{'s' * (tolerance != 0.01)}"
        return f"the model's decision stayed the same and its probabilities moved by no more than {size}"
    return f"the model's decision stayed the same and its scores moved by no more than {number(tolerance, 2)}"


def baselines(report: AttributionResults) -> list[str]:
    """What each explainer compares an input with."""
    stated, names = (
        report.subject.get("baselines", {}),
        {finding.explainer: explainer(finding) for finding in report.findings},
    )
    return [f"{names[label]}, measured against {words}" for label, words in stated.items() if words and label in names]
