"""The query search beside the white-box search, and beside random edits that ask the model as often."""

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor

import nullsight as ns
from benchmarks.harness import cpu_timed, table
from benchmarks.tables import LABELS, mixed_pipeline, public_table
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.runner import run
from nullsight.request import AuditRequest, resolve_audit

ROWS, GOAL = 30, ns.TopK(1)


class Counted:
    """A model as a plain function, which counts the rows that it is asked about."""

    def __init__(self, fitted):
        self.respond, self.rows = getattr(fitted, "predict_proba", fitted.predict), 0

    def __call__(self, rows):
        self.rows += len(rows)
        return self.respond(rows)


def random_edits(model, counted, x, explainer, threat, reference, calls):
    """Uniform edits. Each costs one call, and an explanation if it holds the output."""
    counted.rows, generator = 0, torch.Generator().manual_seed(0)
    with resolve_audit(model, x, AuditRequest([explainer], threat, GOAL, reference)) as setup:
        ledger = Ledger(setup.case(explainer), Effort())
        while counted.rows < calls and len(rows := ledger.survivors().repeat(32)):
            case = ledger.case[rows]
            low, high = case.box.ends(case.x)
            ledger.submit(
                rows, case.box.project(case.x, low.lerp(high, torch.rand(low.shape, generator=generator).double())), ""
            )
    return int(ledger.forged.sum())


def compare(name, fitted, features, *, twin):
    x, reference, counted = features[-ROWS:], features[:2000], Counted(fitted)
    classifier = hasattr(fitted, "predict_proba")
    model = ns.adapt(counted, task="classification" if classifier else "regression")
    explainer = ns.KernelSHAP(reference[:8], 256, output="probability" if classifier else "logit")
    tolerance = 1e-3 if classifier else 1e-3 * float(np.std(fitted.predict(reference)))
    threat = ns.Threat(ns.Std(0.75), keep="probabilities" if classifier else "logits", tolerance=tolerance)
    options = {"explainers": [explainer], "threat": threat, "reference": reference, "scopes": "any", "goal": GOAL}
    with resolve_audit(model, x, AuditRequest([explainer], threat, GOAL, reference)) as setup:
        counted.rows = 0
        found, seconds = cpu_timed(lambda: int(run(setup.case(explainer), Effort()).forged.sum()))
    calls = counted.rows
    white = ns.audit(fitted, x, **options, sweep=False, fixes=False).findings[0].counts["forgeable"] if twin else ""
    chance = random_edits(model, counted, x, explainer, threat, reference, calls)
    return {
        "model": name,
        "queries": found,
        "white box": white,
        "random edits": chance,
        "calls a row": calls // ROWS,
        "CPU seconds": seconds,
    }


def _models():
    for name in sorted(LABELS, reverse=True):
        features, label = public_table(name)
        regression = label.nunique() > 2
        kind, label = (MLPRegressor, label / 1e5) if regression else (MLPClassifier, label)
        network = kind(hidden_layer_sizes=(32,), max_iter=30, learning_rate_init=0.01, random_state=0)
        fitted = mixed_pipeline(features, network).fit(features[:900], label[:900])
        yield compare(f"{name}, MLP", fitted, features, twin=True)
        if name == "taiwan_credit":
            trees = HistGradientBoostingClassifier(max_iter=40, max_depth=4, random_state=0)
            yield compare(f"{name}, boosted trees", trees.fit(features[:3000], label[:3000]), features, twin=False)


def main():
    table(f"Rows forged of {ROWS}: KernelSHAP, 0.75 standard deviations, the output held", _models())
