"""One unit of an audit's work: one explainer on a few rows, through both scopes and every budget."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from nullsight.audits.budgets import Budgets, at_headline, measure
from nullsight.audits.column_coverage import ColumnCoverage
from nullsight.audits.simplify import simplify
from nullsight.core.case import AttackSpec, Case, make_case
from nullsight.core.instances import instances_of
from nullsight.core.kinds import KindRules
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.models.model import Model
from nullsight.core.runner import in_scope, run
from nullsight.core.standing import Standing, settle
from nullsight.reports.attributions import SubgraphWitnesses, Witnesses
from nullsight.reports.storage import named_under, pack
from nullsight.worsening import kind_names, removable_reasons, worsen

# Simplifying a witness takes some twenty more explanations. Where those are sampled, a chunk's strongest few get them.
_SIMPLIFIED = 12


@dataclass(frozen=True, eq=False)
class Job:
    """What all chunks of one explainer share. The model's symmetry is found on the `examples`, so that it is the same
    wherever a chunk runs. An `obstacle` is a reason why no row can count as safe."""

    spec: AttackSpec
    scopes: tuple[str, ...]
    sweep: bool
    examples: Tensor
    effort: Effort
    obstacle: str = ""
    coverage: ColumnCoverage | None = None
    kind_rules: KindRules | None = None


@dataclass(frozen=True, eq=False)
class Chunk:
    job: Job
    model: Model
    x: Tensor
    target: Tensor | None
    indices: Tensor

    def case(self) -> Case:
        return make_case(self.model, self.job.spec, self.x, self.target, self.indices)


@dataclass(frozen=True)
class Outcome:
    """One scope's result for a chunk. `rows` has lists with an entry a row, and `proofs` says how any were made.

    The methods of proof that are `refuted` proved a row that has a witness.
    """

    rows: dict[str, list[Any]]
    proofs: list[str]
    refuted: list[str]
    cut_short: bool
    witnesses: Witnesses


def to_bytes(outcomes: dict[str, Outcome]) -> bytes:
    tensors = {
        f"{scope}.{key}": value for scope, outcome in outcomes.items() for key, value in vars(outcome.witnesses).items()
    }
    plain = json.dumps(
        {
            scope: [outcome.rows, outcome.proofs, outcome.refuted, outcome.cut_short]
            for scope, outcome in outcomes.items()
        }
    ).encode()
    return pack(tensors | {"rows": torch.frombuffer(bytearray(plain), dtype=torch.uint8)})


def from_bytes(content: bytes) -> dict[str, Outcome]:
    tensors = safetensors.torch.load(content)

    outcomes = {}
    for scope, (rows, proofs, refuted, cut_short) in json.loads(tensors.pop("rows").numpy().tobytes()).items():
        outcomes[scope] = Outcome(rows, proofs, refuted, cut_short, Witnesses.of(named_under(tensors, f"{scope}.")))
    return outcomes


def audit_chunk(chunk: Chunk) -> dict[str, Outcome]:
    job, whole = chunk.job, chunk.case()
    outcomes, narrower, earlier = {}, None, list[Standing]()
    for scope in job.scopes:
        # The first rows had this scope. A model that turns out to be random lacks it, and so may another subgraph.
        case = in_scope(whole, scope, job.examples) or replace(whole, space=whole.space.scaled(0), locked=False)
        ledger = run(case, job.effort, earlier=[previous.ledger for previous in earlier])
        standing = settle(ledger, earlier=earlier)
        _simplify(ledger, ledger.forged.nonzero()[:, 0])
        narrower = measure(standing, narrower) if job.sweep else at_headline(standing)
        if job.kind_rules is not None:
            _simplify(ledger, worsen(ledger, job.kind_rules, [previous.ledger for previous in earlier]))
            narrower = replace(
                narrower, forged_at=narrower.forged_at.fmin(ledger.smallest.where(ledger.forged, torch.nan))
            )
        earlier = [standing]
        outcomes[scope] = _outcome(chunk, whole, standing, narrower)
    return outcomes


def _simplify(ledger: Ledger, rows: Tensor) -> None:
    if ledger.case.model.schema.tabular:
        strongest = rows[ledger.score[rows].argsort(descending=True, stable=True)]
        simplify(ledger, strongest[: _SIMPLIFIED if ledger.case.explainer.random else None])


def _outcome(chunk: Chunk, whole: Case, standing: Standing, budgets: Budgets) -> Outcome:
    ledger, ledgers = standing.ledger, (standing.strict, *budgets.ledgers.values(), *budgets.proofs)
    case, forged, (verdicts, reasons) = ledger.case, ledger.forged, standing.verdicts()
    controls = {name: torch.zeros_like(forged).index_fill(0, rows, True) for name, rows in ledger.controls.items()}
    flags = {
        "label": case.model.task.labels(case.logits),
        "fragile": controls.get("fragile", torch.zeros_like(forged)),
        "weak": controls.get("weak", torch.zeros_like(forged)),
        "off_grid": forged & ~whole.space.contains(case.x, ledger.inputs),
        "forged_at": budgets.forged_at,
        "safe_below": budgets.safe_below,
    }
    rows = {"index": chunk.indices.tolist(), "verdict": verdicts, "reason": reasons, "source": ledger.sources}
    rows |= {"kind": kind_names(ledger), "removable": removable_reasons(standing)}
    rows |= {"key": row_keys(_relevant(case), instances_of(chunk.model).picked)} | (
        chunk.job.coverage.shares(case.state.clean[:, : case.x.shape[1]])
        if chunk.job.coverage and case.lists_columns
        else {}
    )
    before, after = (flat.reshape(len(case), *case.shape) for flat in (case.state.clean, ledger.attributions))
    parts = (case.target, ledger.score, case.x, ledger.inputs, before, after, case.logits, ledger.logits)
    witnesses = Witnesses(chunk.indices[forged.cpu()], *(part[forged].cpu() for part in parts))
    if (nodes := instances_of(case.model).part_rows) is not None:
        witnesses = SubgraphWitnesses(**vars(witnesses), nodes=nodes[None][forged].cpu())
    return Outcome(
        rows | {name: flag.tolist() for name, flag in flags.items()},
        list(dict.fromkeys(method for attempt in ledgers for method in attempt.proofs)),
        sorted({*standing.refuted, *(method for proof in budgets.proofs for method in proof.refuted_proofs())}),
        any(attempt.interrupted for attempt in ledgers),
        witnesses,
    )


def _relevant(case: Case) -> Tensor:
    """A table's rows without the values that their explanations ignore, such as an id that the model never reads."""
    by_column = case.model.schema.tabular and case.shape == case.x.shape[1:]
    return case.x.where(case.state.clean != 0, 0) if by_column else case.x


def row_keys(x: Tensor, node: int | None = None) -> list[str]:
    """A short name for each input, or for that `node` of a graph, which only equal inputs share."""
    # Adding zero makes −0 and 0 the same bytes.
    values = (x.flatten(1).double().nan_to_num(-torch.pi) + 0.0).cpu().numpy()
    return [f"{hashlib.blake2b(row.tobytes(), digest_size=8).hexdigest()} {node}" for row in values]
