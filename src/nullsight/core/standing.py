"""From an attack on a goal to each row's verdict: forged needs the goal's margin, and certified needs none."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.challenge import challenge
from nullsight.core.doubts import doubts
from nullsight.core.inputs import differs
from nullsight.core.ledger import Ledger
from nullsight.core.runner import Step, apply, ensemble, run
from nullsight.core.steps import Prover

# A row that the search for a forgery took less than this share of the way to a change of reasons is not searched again.
_PROMISING = 0.5


@dataclass(frozen=True)
class Standing:
    """The `ledger` of a case, and that of the same rows under the `strict` form of its goal. They may be one object."""

    ledger: Ledger
    strict: Ledger

    @property
    def forged(self) -> Tensor:
        return self.ledger.forged

    @property
    def restated(self) -> Tensor:
        return self.strict.forged & ~self.forged & (self.ledger.case.goal.at_any_margin() is not None)

    @property
    def refuted(self) -> list[str]:
        """The methods of proof that a witness has shown to be wrong."""
        return sorted({*self.ledger.refuted_proofs(), *self.strict.refuted_proofs(self.forged)})

    @property
    def certified(self) -> Tensor:
        """A certificate is a claim about all edits, so one witness against a prover leaves none."""
        return self.strict.excluded & (not self.refuted)

    def verdicts(self) -> tuple[list[str], list[str]]:
        """Each row's verdict, and the reason if it is inconclusive."""
        reasons = [""] * len(self.forged)
        verdicts = ["restated" if changed else "unbroken" for changed in self.restated.tolist()]
        for row, (doubt, forged, certified) in enumerate(
            zip(doubts(self.ledger), self.forged.tolist(), self.certified.tolist(), strict=True)
        ):
            if forged or certified:
                verdicts[row] = "forgeable" if forged else "certified"
            elif doubt:
                verdicts[row], reasons[row] = "inconclusive", doubt
        return verdicts, reasons


def describe_refutation(methods: Iterable[str]) -> str:
    return (
        f"An edit changed the reasons of a row that had been proved safe ({'; '.join(sorted(methods))}). That method "
        "does not hold for this model and explainer, so its certificates are void. Please report this as a bug."
    )


def settle(ledger: Ledger, *, earlier: Sequence[Standing] = (), steps: Sequence[Step] | None = None) -> Standing:
    """For the rows that an attack did not forge, change their reasons at all, or prove that they cannot change."""
    if (case := ledger.case.strict()) is ledger.case:
        challenge(ledger)
        return Standing(ledger, ledger)
    steps = ensemble() if steps is None else steps
    challenge(strict := _strict_pass(ledger, case, [standing.strict for standing in earlier], steps))
    # What changes the reasons may do so by the margin too.
    changed = (strict.forged & differs(strict.inputs, ledger.inputs).flatten(1).any(1)).nonzero()[:, 0]
    for source, rows in strict.by_source(changed):
        ledger.submit(rows, strict.inputs[rows], source)
    return Standing(ledger, strict)


def _strict_pass(ledger: Ledger, case: Case, earlier: Sequence[Ledger], steps: Sequence[Step]) -> Ledger:
    # Any change of the reasons will do here, so no search goes on to improve one.
    searching = replace(ledger.effort, thorough=False)
    settled = ledger.forged | (ledger.closed & ~ledger.excluded)
    strict, resting = run(case, searching, earlier=[ledger, *earlier], skipped=settled, steps=()), case.clean_score()
    unpromising = ledger.moved & ~ledger.exhausted & (ledger.thorough | ~ledger.excluded)
    unpromising &= strict.score - resting < _PROMISING * (1 - resting)
    unpromising |= case.large or ledger.case.goal.at_any_margin() is None
    for step in steps:
        proves = isinstance(step, Prover)
        spared, strict.effort = unpromising & ~strict.closed & (not proves), ledger.effort if proves else searching
        strict.closed |= spared
        apply(step, strict)
        strict.closed &= ~spared
    return strict
