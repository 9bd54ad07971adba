"""What checking a report against its model gives."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Replayed:
    """One finding's witnesses. `failed` lists the rows that no longer forge; `problem` says why none could run.

    `proofs` counts the rows whose proofs were repeated.
    """

    explainer: str
    scope: str
    witnesses: int
    failed: tuple[int, ...] = ()
    problem: str = ""
    proofs: int = 0


@dataclass(frozen=True)
class Verification:
    """True if all that could be recomputed agrees with the report.

    `same_model` says whether the weights are the audited ones. `problems` are the report's statements that do not
    hold, and `unchecked` those that could not be checked with what was at hand.
    """

    findings: tuple[Replayed, ...]
    same_model: bool
    problems: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return not self.problems and not any(finding.failed or finding.problem for finding in self.findings)


@dataclass
class Checks:
    """What verifying a report of any kind has established so far."""

    same_model: bool = False
    findings: list[Replayed] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def result(self) -> Verification:
        return Verification(tuple(self.findings), self.same_model, tuple(self.problems), tuple(self.unchecked))
