"""Which explainer is hardest to forge? Rewrites the table in docs/scoreboard.md."""

from pathlib import Path

import nullsight as ns
from benchmarks.harness import table, trained
from nullsight.explainers.registry import named_explainer
from nullsight.reports.pages import percent

PAGE = Path(__file__).parent.parent / "docs" / "scoreboard.md"
MARK = "<!-- python -m benchmarks scoreboard rewrites everything below this line -->"
_TABLES = (
    "gradient",
    "smoothgrad",
    "c-lime",
    "input-x-gradient",
    "ig",
    "deeplift",
    "gradient-shap",
    "kernel-shap",
    "occlusion",
    "lime",
)
_IMAGES = ("gradient", "smoothgrad", "input-x-gradient", "ig", "deeplift", "grad-cam")
# Each family's model, explainers, number of rows and budget.
FAMILIES = {
    "narrow MLP": ("breast-cancer", _TABLES, 60, ns.Std(0.5)),
    "wide MLP": ("flows wide", _TABLES, 60, ns.Std(0.25)),
    "small CNN": ("mnist cnn", _IMAGES, 20, 32 / 255),
}


def _cell(model, x, reference, explainer, epsilon):
    report = ns.audit(
        model,
        x,
        explainers=[explainer],
        reference=reference,
        epsilon=epsilon,
        scopes=["any"],
        sweep=False,
        fixes=False,
        progress=False,
    )
    finding = report.findings[0]
    unsure = finding.counts["inconclusive"]
    return percent(finding.forged_share) + (f" ({unsure} inconclusive)" if unsure else "")


def main():
    rows = {}
    for family, (name, explainers, count, epsilon) in FAMILIES.items():
        model, test, train = trained(name)
        for short in explainers:
            explainer = named_explainer(short, train, coded=[], graph=False, seed=0)
            row = rows.setdefault(short, {"explainer": short})
            row[family] = _cell(model, test[:count], train, explainer, epsilon)
            if test.dim() == 2 and short != "lime":
                row[f"{family}, smoothed"] = _cell(
                    model, test[:count], train, ns.harden(explainer, model, train, method="smooth"), epsilon
                )
    text = table("Share forged by any edit", rows.values())
    PAGE.write_text(f"{PAGE.read_text('utf-8').partition(MARK)[0]}{MARK}\n\n{text}\n", "utf-8")
