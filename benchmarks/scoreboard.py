"""Which explainer is hardest to forge? Rewrites the tables in docs/scoreboard.md."""

from collections import defaultdict
from pathlib import Path

import xgboost

import nullsight as ns
from benchmarks.harness import RESNET, SHORT, VIT, finding, on_cora, pretrained, table, trained
from benchmarks.tree_search import split
from nullsight.core.models.opening import open_model
from nullsight.explainers.registry import named_explainer
from nullsight.reports.pages import percent

PAGE = Path(__file__).parent.parent / "docs" / "scoreboard.md"
MARK = "<!-- python -m benchmarks scoreboard rewrites everything below this line -->"
TREES = "boosted trees"
_ONE_PASS = ("gradient", "input-x-gradient")
_COMMON = (*_ONE_PASS, "smoothgrad", "ig", "deeplift")
_TABLES = (*_COMMON, "gradient-shap", "c-lime", "kernel-shap", "occlusion", "lime")
_IMAGES = (*_COMMON, "grad-cam")


def _families():
    """Each family's model, inputs, reference data and options; its explainers; and those that are smoothed too."""
    for family, name, count, epsilon, explainers, smoothed in (
        ("narrow MLP", "breast-cancer", 100, ns.Std(0.5), _TABLES, _TABLES[:-1]),
        ("wide MLP", "flows wide", 100, ns.Std(0.25), _TABLES, _TABLES[:-1]),
        ("small CNN", "mnist cnn", 20, 32 / 255, _IMAGES, (*_ONE_PASS, "deeplift", "grad-cam")),
    ):
        model, test, train = trained(name)
        yield (
            family,
            (ns.adapt(model, task="classification"), test[:count], train, {"epsilon": epsilon}),
            explainers,
            smoothed,
        )
    for name, explainers in ((RESNET, (*_ONE_PASS, "ig", "grad-cam")), (VIT, (*_ONE_PASS, "ig"))):
        model, photos = pretrained(name, 20)
        yield SHORT[name], (model, photos[:5], photos, {}), explainers, ("gradient",)
    model, x, nodes = on_cora("GCNConv")
    options = {"threat": ns.Threat(0.02, bounds=(0.0, 1.0)), "target": (nodes[:5], None)}
    yield "GCN", (model, x, x[None], options), (*_ONE_PASS, "ig"), ()
    train, label, test = split("taiwan_credit")
    model = xgboost.XGBClassifier(n_estimators=100, max_depth=4, learning_rate=0.1).fit(train, label)
    yield TREES, (model, test[:50], train, {}), ("tree-shap", "kernel-shap", "occlusion", "lime"), ()


def _share(subject, explainer, scope):
    model, x, reference, options = subject
    found = finding(model, x, explainer, scope, reference=reference, **options)
    unsure = found.counts["inconclusive"]
    if found.verdict == "certified":
        return "proved 0%"
    return percent(found.forged_share) + (f" (+{unsure})" if unsure else "")


def _cell(subject, explainer, scope, method):
    before = _share(subject, explainer, scope)
    if method is None or before == "proved 0%":
        return before
    return f"{before} → {_share(subject, ns.harden(explainer, subject[0], subject[2], method=method), scope)}"


def main():
    boards = {scope: defaultdict(dict) for scope in ("any", "symmetry")}
    for family, subject, explainers, smoothed in _families():
        model, x, reference, _ = subject
        # Trees have a symmetry without a kernel, and so no canonical fix.
        fix = None if family == TREES else "canonical"
        has_symmetry = family == TREES or ns.symmetry(model, x).dim > 0
        for short in explainers:
            with open_model(model, reference) as (opened, rows):
                explainer = named_explainer(short, opened, rows, 0)
            boards["any"][short][family] = _cell(subject, explainer, "any", "smooth" if short in smoothed else None)
            if has_symmetry:
                boards["symmetry"][short][family] = _cell(subject, explainer, "symmetry", fix)
    titles = "Any edit: before → after smoothing", "Edits that the model cannot see: before → after the canonical fix"
    text = "".join(
        f"\n## {title}\n\n{table(title, [{'explainer': short, **cells} for short, cells in board.items()])}\n"
        for title, board in zip(titles, boards.values(), strict=True)
    )
    PAGE.write_text(f"{PAGE.read_text('utf-8').partition(MARK)[0]}{MARK}\n{text}", "utf-8")
