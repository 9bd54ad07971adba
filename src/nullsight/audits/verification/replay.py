"""Judging a report's witnesses, and proving its certificates, again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.audits.confirmation import refuted_witnesses
from nullsight.core.case import Case, make_case
from nullsight.core.challenge import challenge
from nullsight.core.explainer import Explainer
from nullsight.core.inputs import differs
from nullsight.core.instances import instances_of
from nullsight.core.judge import judge
from nullsight.core.kinds import KINDS, KindRules
from nullsight.core.ledger import FULL_PROOF, Effort
from nullsight.core.models.model import Model, examples_of
from nullsight.core.runner import in_scope, provers, run
from nullsight.core.schema import Schema
from nullsight.reports.attributions import AttributionFinding, SubgraphWitnesses, Witnesses
from nullsight.request import ResolvedAudit

_FULL = Effort(proof=FULL_PROOF)
# Smaller budgets are refuted at this one, where a proof is about as easy.
_LEAST = 2**-10


def recoded(values: Tensor, categories: Mapping[str, Sequence[str]], schema: Schema) -> Tensor:
    """Rows whose categories are positions in a report's `categories`, as positions in the schema's."""
    for column, levels in schema.levels.items() if values.shape[-1:] == schema.shape else ():
        spelled, stored = list(map(str, levels)), categories.get(str(schema.label(column)))
        if stored is not None and list(stored) != spelled:
            places = values.new_tensor(
                [spelled.index(level) if level in spelled else torch.nan for level in stored] + [torch.nan]
            )
            values = values.clone()
            values[..., column] = places[values[..., column].nan_to_num(-1).round().long()]
    return values


@dataclass(frozen=True)
class Replay:
    """One finding, on the model of `setup`. `total` is the number of the user's rows."""

    setup: ResolvedAudit
    finding: AttributionFinding
    explainer: Explainer
    total: int
    kind_rules: KindRules | None

    def witnesses(self, stored: Witnesses) -> tuple[list[int], list[str]]:
        """The rows that no longer forge, and which of the stored values are not what the model gives."""
        failed, wrong, least = [], set(), forged_claims(self.finding)
        for part in torch.arange(len(stored)).split(self.setup.model.schema.chunk_size):
            batch = stored.take(part).trimmed() if isinstance(stored, SubgraphWitnesses) else stored.take(part)
            batch = replace(batch, **{name: tensor.to(self.setup.x.device) for name, tensor in vars(batch).items()})
            case = self._case_of(batch)
            if case is None:
                failed += batch.rows.tolist()
                continue
            verdict = judge(case, batch.inputs.to(case.x), replay=True)
            failed += sorted(set(batch.rows.tolist()) - set(batch.rows[verdict.valid[verdict.forged]].tolist()))
            pairs = {"outputs": [(batch.clean_outputs, case.logits), (batch.outputs[verdict.valid], verdict.logits)]}
            if case.explainer.repeatable:
                after = batch.attributions[verdict.valid]
                pairs["attributions"] = [(batch.clean_attributions, case.state.clean), (after, verdict.attributions)]
            # Formats 1 to 3 measured a margin in another unit.
            if case.explainer.repeatable and self.finding.certifies_any_change:
                pairs["scores"] = [(batch.scores[verdict.valid, None], verdict.score[:, None])]
            if self.kind_rules is not None and case.explainer.repeatable and len(valid := verdict.valid):
                inputs, stated = batch.inputs.to(case.x)[valid], self.finding.kind_of
                kinds = self.kind_rules.classify(case[valid], inputs, verdict.attributions, verdict.logits)
                if [KINDS[kind] for kind in kinds] != [stated.get(row) for row in batch.rows[valid].tolist()]:
                    wrong.add("kinds")
            if case.space.box is not None:
                sizes = case.space.size(case.x, batch.inputs.to(case.x)).tolist()
                if any(least.get(row, 0) > size + 1e-3 for row, size in zip(batch.rows.tolist(), sizes, strict=True)):
                    wrong.add("least budgets")
            wrong |= {name for name, compared in pairs.items() if not all(_agree(*pair, name) for pair in compared)}
        standing = stored.take(~torch.isin(stored.rows, torch.tensor(failed).long()))
        return failed + refuted_witnesses(self.setup, [standing], self.finding.scope), sorted(wrong)

    def against_rows(self, x: Tensor, target: Tensor | None) -> Iterator[str]:
        """What the audited rows `x` contradict."""
        finding, by_node = self.finding, instances_of(self.setup.model).count is not None
        stored = finding.witnesses
        # Witnesses on subgraphs were tied to the graph as they were replayed.
        # A file of text gives a table's numbers back only to single precision.
        if (
            type(stored) is Witnesses
            and differs(stored.clean_inputs.to(x).float(), (x if by_node else x[stored.rows]).float()).any()
        ):
            yield "its witnesses do not start from the rows that they name"
        for budget, rows in _grouped(safe_claims(finding)) if finding.certifies_any_change else ():
            if left := len(rows) - self._proved(rows, budget, x, target, strict=True):
                yield f"{left} of its rows could not be proved again to be safe at {budget:g} times the budget"
        # No witness of the least size is saved, but a proof at that size would show that there is none.
        least = {row: 2.0 ** math.ceil(math.log2(max(at, _LEAST))) for row, at in forged_claims(finding).items()}
        for budget, rows in _grouped(least) if self.setup.resolved.space.box is not None else ():
            if safe := self._proved(rows, budget, x, target, strict=False):
                yield f"{safe} of its rows are proved safe at {budget:g} times the budget, above their forged_at"

    def has_symmetry(self, x: Tensor, target: Tensor | None) -> bool:
        """Whether there are edits that the model cannot see. For a graph's nodes that depends on the node."""
        model, rows = self.setup.model, torch.tensor(list(self.finding.verdict_of)[:1])
        if instances_of(model).count is not None:
            return False
        case = self._case(model, rows, x[rows], None if target is None else target[rows])
        return case is not None and in_scope(case, "symmetry", examples_of(x)) is not None

    def _proved(self, listed: list[int], budget: float, x: Tensor, target: Tensor | None, *, strict: bool) -> int:
        """How many of these rows are proved safe at this multiple of the budget: in full if `strict`, and else by a
        quick proof that they cannot be forged."""
        count, model = 0, self.setup.model
        for rows in torch.tensor(listed).split(model.schema.chunk_size):
            given = rows, x[rows] if instances_of(model).count is None else x, None if target is None else target[rows]
            # A whole graph can give a tighter bound than a subgraph, and the audit may have used either.
            models = dict.fromkeys([model, instances_of(model).undivided()] if strict else [model])
            count += next(
                filter(None, (_safe(self._case(candidate, *given), budget, strict=strict) for candidate in models)), 0
            )
        return count

    def _case_of(self, batch: Witnesses) -> Case | None:
        """None if the witnesses' scope has no edits, or if they do not start from their subgraph."""
        model, x, rows = self.setup.model, self.setup.x, batch.rows.cpu()
        clean = batch.clean_inputs.to(x)
        if not isinstance(batch, SubgraphWitnesses):
            return self._case(instances_of(model).undivided(), rows, clean, batch.targets)
        case = self._case(instances_of(model).undivided() if clean.shape == x.shape else model, rows, x, batch.targets)
        if case is None:
            return None
        if (nodes := instances_of(case.model).part_rows) is None:
            nodes = torch.arange(x.shape[1]).to(batch.nodes)
        return case if torch.equal(nodes, batch.nodes[0]) and torch.equal(case.x, clean) else None

    def _case(self, model: Model, rows: Tensor, x: Tensor, target: Tensor | None) -> Case | None:
        setup = self.setup
        model = instances_of(model).at(int(rows[0]))
        taken = self.explainer.take(rows, (self.total, *x.shape[1:]))
        spec = setup.spec(taken, model, x, target, self.total)
        if taken is not self.explainer:
            spec = replace(spec, explainer=self.explainer)
        return in_scope(make_case(model, spec, x, target, rows), self.finding.scope, examples_of(x))


def safe_claims(finding: AttributionFinding) -> dict[int, float]:
    """The multiple of the budget at which each row is said to be proved safe."""
    stated = zip(finding.measures.get("row", ()), finding.measures.get("safe_below", ()), strict=True)
    return dict.fromkeys(finding.rows["certified"], 1.0) | {row: below for row, below in stated if below}


def forged_claims(finding: AttributionFinding) -> dict[int, float]:
    """The least multiple of the budget at which each row is said to be forged."""
    stated = zip(finding.measures.get("row", ()), finding.measures.get("forged_at", ()), strict=True)
    return {row: at for row, at in stated if at is not None}


def _grouped(budgets: Mapping[int, float]) -> list[tuple[float, list[int]]]:
    return [(budget, [row for row in budgets if budgets[row] == budget]) for budget in sorted(set(budgets.values()))]


def _safe(case: Case | None, budget: float, *, strict: bool) -> int:
    if case is None:
        return 0
    case = case if budget in (1, math.inf) else replace(case, space=case.space.scaled(budget))
    case = case.strict() if strict else case
    challenge(ledger := run(case, _FULL if strict else Effort(brief=True), steps=provers(case)))
    proved, room = ledger.excluded & (not ledger.refuted_proofs()), case.space.has_room(case.x)
    return int((proved & ledger.closed & room if budget == math.inf else proved | ~room).sum())


def _agree(stored: Tensor, recomputed: Tensor, name: str) -> bool:
    """Up to another machine's rounding, which may tip a ReLU and so change a gradient a little."""
    stored, recomputed = stored.flatten(1).double(), recomputed.flatten(1).double()
    share, floor = (1e-3, 1e-4) if name == "outputs" else (2e-2, 0)
    return stored.shape == recomputed.shape and bool(
        ((stored - recomputed).norm(dim=1) <= share * recomputed.norm(dim=1) + floor).all()
    )
