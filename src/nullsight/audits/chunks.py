"""One unit of an audit's work: one explainer on a few rows, through both scopes and every budget."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from nullsight.attacks.stages import inherit, search_kernel, search_level_set, shrunk
from nullsight.explainers.base import Explainer, Response
from nullsight.goals.base import Goal
from nullsight.models.model import Model
from nullsight.proofs.chains import AffineLayer
from nullsight.proofs.ranges import Prover
from nullsight.reports.attributions import Witnesses
from nullsight.reports.storage import pack
from nullsight.searches.chance import plain_noise
from nullsight.symmetries.kernels import Kernel
from nullsight.threats.limits import Limits
from nullsight.verifier.case import Case, make_case
from nullsight.verifier.ledger import Ledger, reseeding
from nullsight.verifier.verdicts import obstacles, verdicts

_SHRUNK_ROWS = 8


@dataclass(frozen=True, eq=False)
class Job:
    """What all chunks of one explainer share. `budgets` are multiples of the headline one, which is among them."""

    explainer: Explainer
    goal: Goal
    limits: Limits
    names: tuple[str, ...] | None
    total: int
    seed: int
    scopes: tuple[str, ...]
    budgets: tuple[float, ...]
    chain: Sequence[AffineLayer] | None
    deadline: float | None
    response: Response = "other"
    random_model: bool = False


@dataclass(frozen=True, eq=False)
class Chunk:
    task: Job
    network: Model
    x: Tensor
    target: Any
    indices: Tensor

    def case(self) -> Case:
        task = self.task
        return make_case(
            self.network,
            task.explainer.take(self.indices, (task.total, *self.x.shape[1:])),
            task.goal,
            task.limits,
            self.x,
            self.target,
            indices=self.indices,
            total=task.total,
            names=task.names,
            seed=task.seed,
        )


@dataclass(frozen=True)
class Outcome:
    """One scope's result for a chunk. `rows` has lists with an entry a row; `budget` is the least that forged it."""

    rows: dict[str, list[Any]]
    witnesses: Witnesses


def to_bytes(outcomes: dict[str, Outcome]) -> bytes:
    tensors = {
        f"{scope}.{key}": value for scope, each in outcomes.items() for key, value in vars(each.witnesses).items()
    }
    rows = json.dumps({scope: each.rows for scope, each in outcomes.items()}).encode()
    return pack(tensors | {"rows": torch.frombuffer(bytearray(rows), dtype=torch.uint8)})


def from_bytes(content: bytes) -> dict[str, Outcome]:
    tensors = safetensors.torch.load(content)
    return {
        scope: Outcome(
            rows, Witnesses(**{key.partition(".")[2]: v for key, v in tensors.items() if key.startswith(f"{scope}.")})
        )
        for scope, rows in json.loads(tensors.pop("rows").numpy().tobytes()).items()
    }


def audit_chunk(chunk: Chunk, kernel: Kernel | None) -> dict[str, Outcome]:
    """The headline budget is searched first. Smaller ones are tried only on rows that fell, and larger on the rest."""
    task, case = chunk.task, chunk.case()
    noise = reseeding(case)
    sweeps: dict[str, _Sweep] = {}
    for scope in task.scopes:
        prover = Prover(case, kernel if scope == "symmetry" else None, task.response, task.chain)
        sweeps[scope] = _Sweep(task, prover, noise, sweeps.get("symmetry"))
    for budgets in (sorted((b for b in task.budgets if b < 1), reverse=True), sorted(b for b in task.budgets if b > 1)):
        for before, budget in zip([1.0, *budgets], budgets, strict=False):
            for sweep in sweeps.values():
                sweep.extend(before, budget)
    return {scope: sweep.outcome(chunk.indices) for scope, sweep in sweeps.items()}


class _Sweep:
    """One scope's ledgers, by budget."""

    def __init__(self, task: Job, prover: Prover, noise: Tensor, narrower: "_Sweep | None") -> None:
        self.task, self.prover, self.noise, self.narrower = task, prover, noise, narrower
        self.ledgers: dict[float, Ledger] = {}
        self.fragile, self.weak, self.certified = (torch.zeros_like(noise, dtype=torch.bool) for _ in range(3))
        self.least = torch.full_like(noise, math.inf, dtype=torch.float64)
        ledger = self._ledger(1.0)
        blocked = obstacles(ledger, random_model=task.random_model)
        self.certified[ledger.survivors()] = self._proved(ledger.survivors(), 1.0, tight=False)
        ledger.closed |= self.certified
        rows = ledger.survivors()
        if len(rows) and not ledger.out_of_time():
            self.fragile[rows] = plain_noise(ledger, rows)
        self.weak = self._search(1.0)
        self.certified[ledger.survivors()] = self._proved(ledger.survivors(), 1.0, tight=prover.kernel is not None)
        self.verdicts, self.reasons = verdicts(ledger, blocked, self.certified)

    def extend(self, before: float, budget: float) -> None:
        ledger = self._ledger(budget)
        obstacles(ledger, random_model=self.task.random_model)
        ledger.closed |= self.least > before if budget < before else self.least <= before
        inherit(ledger, self.ledgers[before])
        rows = ledger.survivors()
        ledger.closed[rows] = self._proved(rows, budget, tight=False)
        self._search(budget)

    def outcome(self, indices: Tensor) -> Outcome:
        ledger = self.ledgers[1.0]
        case, forged = ledger.case, ledger.forged
        rows = {
            "index": indices.tolist(),
            "label": case.network.labels(case.logits).tolist(),
            "verdict": self.verdicts,
            "reason": self.reasons,
            "source": ledger.sources,
            "fragile": self.fragile.tolist(),
            "weak": self.weak.tolist(),
            "budget": self.least.tolist(),
            "smallest": self._smallest().tolist(),
            "cut_short": [any(each.interrupted for each in self.ledgers.values())] * len(case),
        }
        before, after = (each.reshape(len(case), *case.shape) for each in (case.state.clean, ledger.attributions))
        parts = (case.target, ledger.score, case.x, ledger.inputs, before, after, case.logits, ledger.logits)
        return Outcome(rows, Witnesses(indices[forged.cpu()], *(part[forged].cpu() for part in parts)))

    def _ledger(self, budget: float) -> Ledger:
        case = replace(self.prover.case, limits=self.task.limits.scaled(budget))
        self.ledgers[budget] = Ledger(case, self.prover.kernel, self.noise, thorough=False, deadline=self.task.deadline)
        return self.ledgers[budget]

    def _proved(self, rows: Tensor, budget: float, *, tight: bool) -> Tensor:
        late = self.ledgers[budget].out_of_time()
        return torch.zeros_like(rows, dtype=torch.bool) if late else self.prover.excludes(rows, budget, tight=tight)

    def _search(self, budget: float) -> Tensor:
        ledger, weak = self.ledgers[budget], torch.zeros_like(self.weak)
        if ledger.kernel is not None:
            search_kernel(ledger, self.task.response)
        else:
            if self.narrower is not None:
                inherit(ledger, self.narrower.ledgers[budget])
            weak = search_level_set(ledger, brief=budget != 1)
        self.least[ledger.forged] = self.least[ledger.forged].clamp_max(budget)
        return weak

    def _smallest(self) -> Tensor:
        """The size of each row's smallest witness, after scaling the strongest few down as far as they still forge."""
        smallest = self.least.clone()
        if len(self.ledgers) == 1 or not smallest.isfinite().any():
            return smallest
        if (ledger := self.ledgers[float(smallest.min())]).out_of_time():
            return smallest
        case, forged = ledger.case, ledger.forged.nonzero()[:, 0]
        strongest = forged[ledger.score[forged].argsort(descending=True)[: 1 if case.large else _SHRUNK_ROWS]]
        shares = 2 ** -torch.arange(
            0.5 if case.large else 0.25, 5, 2 if case.large else 0.25, dtype=torch.float64, device=forged.device
        )
        rows, shares = strongest.repeat(len(shares)), shares.repeat_interleave(len(strongest))
        trial = Ledger(case, ledger.kernel, self.noise, thorough=True)
        candidates = shrunk(trial, rows, ledger.inputs[rows], shares[:, None])
        met = trial.meets(trial.submit(rows, candidates, ""), self.noise[rows])
        move = candidates.flatten(1).double() - case.x[rows].flatten(1).double()
        sizes = (move.abs() / self.task.limits.epsilon).nan_to_num(0, 0, 0).amax(1)
        return smallest.scatter_reduce(0, rows[met], sizes[met], "amin")
