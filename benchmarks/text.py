"""Text: invisible edits against lime, and synonym swaps beside random swaps and a greedy search at equal cost."""

import random
from collections import Counter

import pandas as pd
import shap
import torch
import transformers

import nullsight as ns
from benchmarks.harness import DEVICE, cpu_timed, data_folder, table, timed
from nullsight.core.ledger import Effort, Ledger
from nullsight.families.text.edits import fitted
from nullsight.families.text.schema import to_texts
from nullsight.families.text.swap_search import SwapSearch
from nullsight.families.text.words import rewritten
from nullsight.request import AuditRequest, resolve_audit

DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def sentences():
    return pd.read_csv(data_folder() / "text" / "sst2_dev.tsv", sep="\t", quoting=3).sentence.tolist()


class Counting:
    """Stands in for a classifier's `of_ids`, and counts the distinct inputs since `asked` was last cleared."""

    def __init__(self, of_ids):
        self.of_ids, self.known, self.asked = of_ids, {}, set()

    def __call__(self, rows):
        self.asked.update(rows)
        if new := list(set(rows) - set(self.known)):
            self.known.update(zip(new, self.of_ids(new), strict=True))
        return torch.stack([self.known[each] for each in rows])


def _submit(ledger, text, swaps):
    return float(ledger.submit(ledger.survivors(), fitted(ledger.case.x, [rewritten(text, swaps)]), "peer"))


def _ours(ledger, text, spent):
    SwapSearch().run(ledger)


def _random(ledger, text, spent):
    space, draws = ledger.case.space, random.Random(0)
    for _ in range(200):
        if spent() or ledger.forged.any():
            return
        _submit(ledger, text, dict(draws.choices(space.swaps(text), k=space.most_swaps(text))))


def _greedy(ledger, text, spent):
    """After Sinha et al. (2021): from the least important word up, keep the synonym that gets furthest."""
    space, weights, kept = ledger.case.space, ledger.case.state.clean[0].abs(), {}
    best = float(ledger.score)
    for place in sorted({place for place, _ in space.swaps(text)}, key=lambda place: weights[place]):
        stem = dict(kept)
        for word in (word for at, word in space.swaps(text) if at == place and len(stem) < space.most_swaps(text)):
            if spent() or ledger.forged.any():
                return
            if (score := _submit(ledger, text, stem | {place: word})) > best:
                best, kept = score, stem | {place: word}


def swaps(model, texts):
    """A peer gets as many passes for a sentence as nullsight took for it, and never fewer than nullsight's mean."""
    model.body.of_ids = counting = Counting(model.body.of_ids)
    passes, forged, witnesses = {}, Counter(), []
    for name, search in (("nullsight", _ours), ("random swaps", _random), ("greedy", _greedy)):
        passes[name] = dict.fromkeys(texts, 0)
        ours = passes["nullsight"]
        for text in texts:
            with resolve_audit(model, [text], AuditRequest()) as setup:
                ledger, allowed = (
                    Ledger(setup.case("occlusion"), Effort()),
                    max(ours[text], sum(ours.values()) / len(texts)),
                )
                counting.asked.clear()
                if ledger.case.space.swaps(text):
                    search(ledger, text, lambda allowed=allowed: len(counting.asked) >= allowed)
            passes[name][text] = len(counting.asked)
            forged[name] += int(ledger.forged)
            witnesses += [(name, text, *to_texts(ledger.inputs))] * int(ledger.forged)
    del model.body.of_ids
    rows = [
        {"search": name, "forged": forged[name], "of": len(texts), "passes a sentence": sum(each.values()) / len(texts)}
        for name, each in passes.items()
    ]
    table("Synonym swaps against occlusion, DistilBERT on SST-2", rows)
    return witnesses


def invisible(model, texts, samples):
    lime, rows = ns.LIME(None, samples), []
    result = ns.attack(model, texts, lime, scope="symmetry")
    hardened = ns.attack(model, texts, ns.harden(lime, model, texts), scope="symmetry")
    for name, each in (("lime", result), ("hardened", hardened)):
        counts = {"forged": int(each.forged.sum()), "certified": int(each.certified.sum())}
        rows.append({"explainer": name, **counts, "too noisy": sum("noise" in reason for reason in each.reasons)})
    table(f"Invisible edits of {len(texts)} sentences, lime with {samples} samples", rows)
    return result


def default_audit(model, texts):
    report, seconds = cpu_timed(lambda: ns.audit(model, texts, progress=False))
    table(
        f"A default audit, in {seconds:.0f} CPU seconds",
        [{"scope": each.scope, **each.counts} for each in report.findings],
    )
    return report


def shap_audit(texts):
    pipeline = transformers.pipeline("text-classification", DISTILBERT.removeprefix("hf:"), top_k=None)
    report, seconds = timed(lambda: ns.audit(pipeline, texts, explainers=shap.Explainer(pipeline), progress=False))
    table(
        f"shap's own explainer, in {seconds:.0f} s",
        [{"scope": finding.scope, **finding.counts} for finding in report.findings],
    )


def main():
    model, texts = ns.load_model(DISTILBERT).to(DEVICE), sentences()
    default_audit(model, texts[100:120])
    shap_audit([text for text in texts if 6 <= len(text.split()) <= 12][:10])
    swaps(model, texts[100:120])
    invisible(model, [text for text in texts if len(text.split()) <= 14][:10], 300)
