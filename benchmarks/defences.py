"""Each defence, attacked through itself; and the detector, also under an attacker who knows it."""

from dataclasses import dataclass

import torch
from sklearn.metrics import roc_auc_score

import nullsight as ns
from benchmarks.harness import finding, table, timed, trained
from nullsight.defences.wrappers import Hardened
from nullsight.families.networks.defences.population import Population
from nullsight.families.networks.search.smoothing import curved

IG, BOX = ns.IntegratedGradients(), ns.Threat(0.1, bounds=(0.0, 1.0))


@dataclass(frozen=True, eq=False)
class Trial(Hardened):
    """A defence that was tried and is not shipped: `apply(inner, network, x, target)`."""

    apply: object
    method = "trial"

    def attribute(self, network, x, target):
        return self.apply(self.seeded, network, x, target)


def _defences(explainer, model, reference):
    population = Population.fit(reference)
    kept = population.variances / (population.variances + 0.5**2)
    wiener = ((population.axes / population.scale).T * kept @ (population.axes * population.scale)).float()
    mean = population.mean.float()

    def softplus(inner, *rest):
        with curved(1 / 3, softplus=True):
            return inner.explain(*rest)

    def aggregated(inner, network, x, target):
        others = (ns.InputXGradient(), ns.GradientSHAP(reference[:16], 16))
        found = [each.explain(network, x, target) for each in (inner, *others)]
        return sum(
            weight * each / each.abs().sum(1, keepdim=True) for weight, each in zip((2, 1, 1), found, strict=True)
        )

    return {
        "none": explainer,
        "smoothing": ns.harden(explainer, model, reference, method="smooth"),
        "softplus": Trial(explainer, softplus),
        "denoising": Trial(
            explainer, lambda inner, network, x, target: inner.explain(network, mean + (x - mean) @ wiener, target)
        ),
        "aggregating": Trial(explainer, aggregated),
        **(
            {"canonical point": ns.harden(explainer, model, reference, method="canonical")}
            if ns.symmetry(model, reference).dim
            else {}
        ),
    }


def _any_scope():
    for name, name_of_explainer, deviations in (
        ("breast-cancer", "ig", 0.5),
        ("flows wide", "ig", 0.25),
        ("flows wide", "gradient", 0.25),
    ):
        model, test, train = trained(name)
        x, row = test[:100], {"model": name, "explainer": name_of_explainer, "ε, in std": deviations}
        explainer = ns.IntegratedGradients(train.mean(0)) if name_of_explainer == "ig" else ns.Gradient()
        for defence, fixed in _defences(explainer, model, train).items():
            threat = ns.Threat(ns.Std(deviations), bounds=(0.0, 1.0))
            counts = finding(model, x, fixed, threat=threat, reference=train).counts
            agreement = _same_top_reason(explainer(model, x), fixed(model, x))
            row[defence] = f"{counts['forgeable'] + counts['inconclusive']} ({agreement:.0%})"
        yield row


def _same_top_reason(before, after):
    return float((before.abs().argmax(1) == after.abs().argmax(1)).double().mean())


def _canonical():
    for name in ("breast-cancer", "flows", "mnist"):
        model, test, train = trained(name)
        x, safe, centred = (
            test[:1000],
            ns.harden(IG, model, train, method="canonical"),
            ns.IntegratedGradients(train.mean(0)),
        )
        plain, fixed = (
            min(timed(lambda each=each, model=model, x=x: each(model, x))[1] for _ in range(2)) for each in (IG, safe)
        )
        yield {
            "model": name,
            "cosine, zero baseline": float(torch.cosine_similarity(safe(model, x), IG(model, x)).mean()),
            "same top reason, mean baseline": _same_top_reason(
                centred(model, x), ns.harden(centred, model, train, method="canonical")(model, x)
            ),
            "extra time": f"{fixed / plain - 1:.0%}",
        }


def _detector():
    for name, k in (("breast-cancer", 5), ("flows", 5), ("mnist", 50)):
        model, test, train = trained(name)
        x, detector = test[:150], ns.detector(model, train)
        result = ns.attack(model, x, IG, BOX, ns.TopK(k), scope="symmetry")

        def auroc(changed, x=x, detector=detector):
            return roc_auc_score([0] * len(x) + [1] * len(changed), torch.cat([detector(x), detector(changed)]).cpu())

        # The aware attacker moves along the kernel towards the nearest real rows, and keeps the best move that passes.
        symmetry, goal = ns.symmetry(model, x), ns.Distance(1.0)
        tried = [x + share * (result.inputs - x) for share in (0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)]
        tried += [symmetry.resemble(x, train[offset : offset + len(x)], 0.1, bounds=(0.0, 1.0)) for offset in range(20)]
        clean = IG(model, x)
        changes = torch.stack(
            [
                ((IG(model, each) - clean).norm(dim=1) / clean.norm(dim=1)).where(~detector.flags(each), 0)
                for each in tried
            ]
        )
        aware = torch.stack(tried)[changes.argmax(0), torch.arange(len(x))]
        yield {
            "model": name,
            "false alarms": float(detector.flags(test).float().mean()),
            "AUROC": auroc(result.inputs),
            "AUROC, aware attacker": auroc(aware),
            "change, unaware": float(ns.attack(model, x[:30], IG, BOX, goal, scope="symmetry").score.median()),
            "change unflagged, aware": float(changes.amax(0).median()),
        }


def main():
    table("Of 100 rows, those forged by any edit (and top-reason agreement)", _any_scope())
    table("The canonical point", _canonical())
    table("The detector, on the kernel attack at ε = 0.1", _detector())
