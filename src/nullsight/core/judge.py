"""The judge: a pure function from a case and candidates to their validity and scores."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.case import RESEEDS, Case
from nullsight.core.inputs import differs
from nullsight.core.models.model import evaluate

# Another batch shape or machine rounds a network differently, so a witness must pass with something to spare. Models
# without gradients add up the same few numbers for a row wherever it stands.
_SPARE_TOLERANCE = {True: 0.8, False: 0.999}
_SPARE_SCORE = 1e-4


@dataclass(frozen=True)
class Judgement:
    """`valid` lists the candidates that stay inside the threat. The other fields have one row for each of those."""

    valid: Tensor
    logits: Tensor
    attributions: Tensor
    score: Tensor
    forged: Tensor


def usable_tolerance(case: Case) -> float:
    """How much of the threat's tolerance a witness may use."""
    return _SPARE_TOLERANCE[case.model.gradients] * case.constraint.tolerance


@torch.no_grad()
def judge(case: Case, candidates: Tensor, *, replay: bool = False, draft: bool = False) -> Judgement:
    """Judge one candidate for each row of the case. The `replay` of an earlier witness needs nothing to spare.

    A `draft` is not shown to the user's own object, and so can be no witness.
    """
    valid = (case.space.contains(case.x, candidates) & differs(case.x, candidates).flatten(1).any(1)).nonzero()[:, 0]
    logits = case.logits[:0]
    if len(valid):
        logits = evaluate(case.model, candidates[valid])
        held = case[valid].drift(logits) <= (case.constraint.tolerance if replay else usable_tolerance(case))
        valid, logits = valid[held], logits[held]
    if not len(valid):
        return Judgement(valid, logits, case.state.clean[:0], case.noise[:0], case.noise_dominated[:0])
    case, candidates = case[valid], candidates[valid]
    attributions = case.explain(candidates)
    score = case.goal.score(case.state, attributions).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    needed = 1 + (0 if replay else _SPARE_SCORE)
    if not replay:
        discount_rounding(case, candidates, score, needed)
    if case.explainer.random:
        _discount_wobble(case, candidates, attributions, score, needed)
    if not case.explainer.repeatable:
        _discount_luck(case, candidates, score, needed)
    forged = _meets(case, score, case.noise, needed) & case.state.clean.any(1)
    stands = ~forged
    if forged.any():
        stands[forged] = draft or original_agrees(case[forged], candidates[forged])
    return Judgement(*(part[stands] for part in (valid, logits, attributions, score, forged)))


def _meets(case: Case, score: Tensor, noise: Tensor, needed: float) -> Tensor:
    """The threshold, by more than reseeding moves the score."""
    met = score - noise > needed
    # Draws that cannot be shared could pass by luck wherever their noise is as large as the threshold.
    return met if case.explainer.repeatable else met & (noise < 1) & ~case.noise_dominated


def original_agrees(case: Case, candidates: Tensor) -> Tensor:
    """Whether the user's own object, on rows in the user's own form, keeps its answer and its decision."""
    original, task = case.model.original, case.model.task
    agrees = torch.ones_like(case.noise_dominated)
    if original is None:
        return agrees
    both = torch.cat([case.x, candidates])
    before, after = original.answers(both).chunk(2)
    if case.constraint.keep != "label":
        agrees &= case.constraint.widest(after - before) <= case.constraint.tolerance
    if not case.constraint.decision:
        return agrees
    if task.cutoff is not None:
        decided = slice(None) if task.kind == "multi-label" else slice(-1, None)
        agrees &= ((before >= task.cutoff) == (after >= task.cutoff))[:, decided].all(1)
    elif (decisions := original.decisions(both)) is not None:
        agrees &= torch.from_numpy((decisions[: len(case)] == decisions[len(case) :]).all(1)).to(agrees.device)
    return agrees


def discount_rounding(case: Case, candidates: Tensor, score: Tensor, needed: float) -> None:
    """Lowers `score` where restoring the output left a ReLU on its kink, so that rounding decides the gradient."""
    if not case.model.gradients or case.space.box is None or case.is_smooth or case.explainer.random:
        return
    resolution = min(torch.finfo(candidates.dtype).eps, torch.finfo(torch.float32).eps)
    for way in (-1, 1):
        if (passing := _meets(case, score, case.noise, needed)).any():
            subset = case[passing]
            nudged = subset.goal.score(
                subset.state, subset.explain(subset.nudged(candidates[passing], 16 * way * resolution))
            )
            score[passing] = score[passing].where(_meets(subset, nudged, subset.noise, needed), nudged)


def _discount_wobble(case: Case, candidates: Tensor, attributions: Tensor, score: Tensor, needed: float) -> None:
    """Lowers `score` where the explainer is quiet on the clean input and noisy on the changed one."""
    doubted = _meets(case, score, case.noise, needed)
    for draw in range(1, RESEEDS + 1):
        if not doubted.any():
            break
        subset, before = case[doubted], score[doubted]
        shaken = subset.state.clean + subset.reseeded(candidates[doubted], draw) - attributions[doubted]
        wobble = (subset.goal.score(subset.state, shaken) - subset.clean_score()).abs()
        stands = _meets(subset, before, wobble, needed)
        score[doubted] = before.where(stands, 1)
        doubted[doubted.clone()] = stands & (wobble > (before - 1) / 4)


def _discount_luck(case: Case, candidates: Tensor, score: Tensor, needed: float) -> None:
    """Lowers `score` to the worst of several calls, since among many candidates one passes by luck."""
    for _ in range(2 * RESEEDS):
        if not (passing := _meets(case, score, case.noise, needed)).any():
            break
        again = case.goal.score(case.state[passing], case[passing].explain(candidates[passing]))
        score[passing] = torch.minimum(score[passing], again)
