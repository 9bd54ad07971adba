"""From an audit's tallies to its findings, with what is measured beside them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nullsight.audits.budgets import LARGER, SMALLER
from nullsight.audits.chunks import Job
from nullsight.audits.column_coverage import lack_of_coverage
from nullsight.audits.crosscheck.models import check_in_audit
from nullsight.audits.measures.advice import advise
from nullsight.audits.measures.fixes import try_fix
from nullsight.audits.measures.letters import measure_letters
from nullsight.audits.measures.locks import measure_locks
from nullsight.audits.measures.neighbours import measure_neighbours
from nullsight.audits.measures.plausibility import find_implausible
from nullsight.audits.planning import AuditPlan
from nullsight.audits.tally import Tally
from nullsight.core.standing import describe_refutation
from nullsight.errors import Caution
from nullsight.reports.attributions import AttributionFinding
from nullsight.reports.understatement import Crosschecked

_OUT_OF_TIME = "The time budget ran out, so shares are lower bounds and unfinished rows are inconclusive."
_REFUTED = "an edit refuted a method of proof that this result rested on"
_FIRST_OUTPUT = "Only the explanation of the model's first output was tested. Audit each other one as the target."


@dataclass
class Conclusion:
    findings: list[AttributionFinding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rigging: dict[str, Crosschecked] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: AuditPlan, tallies: Mapping[Job, Mapping[str, Tally]]) -> Self:
        this, setup = cls(), plan.sample.setup
        model, ranks = setup.model, setup.goal.at_any_margin() is not None
        budgets = (*SMALLER[: 1 if model.schema.large else None], 1.0, *LARGER) if plan.coverage.sweep else (1.0,)
        refuted = {method for by_scope in tallies.values() for tally in by_scope.values() for method in tally.refuted}
        if refuted:
            this.notes.append(Caution(describe_refutation(refuted)))
        for label, job in plan.jobs.items():
            for scope, tally in tallies[job].items():
                uncovered = lack_of_coverage(tally.rows["covered"], tally.rows["misfit"])
                if obstacle := job.obstacle or uncovered or (_REFUTED if refuted & set(tally.proofs) else ""):
                    tally.withhold(obstacle)
                finding = tally.finding(
                    label, scope, model.task.class_names, budgets, ranks=ranks, kind_rules=job.kind_rules
                )
                this.findings.append(finding if model.schema.tabular else replace(finding, off_grid=0))
        for label, job in plan.jobs.items() if model.schema.tabular else ():
            arguments = setup, job.spec.explainer, len(plan.sample.indices)
            if checked := this._safely(f"Whether {label} was rigged", check_in_audit, *arguments):
                this.rigging[label] = checked
        if model.task.regressor and model.task.outputs > 1 and plan.sample.classes is None:
            this.notes.append(Caution(_FIRST_OUTPUT))
        if any(tally.cut_short for by_scope in tallies.values() for tally in by_scope.values()):
            this.notes.append(Caution(_OUT_OF_TIME))
        else:
            this._measure(plan)
        return this

    def _measure(self, plan: AuditPlan) -> None:
        fixes = bool(plan.coverage.fixes)
        measures: list[tuple[str, str, Callable[..., Any], bool]] = [
            ("implausible", "The witnesses' plausibility", find_implausible, True),
            ("neighbours", "The neighbouring threats", measure_neighbours, True),
            ("locks", "The columns to lock", measure_locks, fixes),
            ("fix", "A hardened explainer", try_fix, fixes),
            ("letters", "The letters that can be proved", measure_letters, fixes),
            ("advice", "The advice", advise, fixes),
        ]
        for name, what, measure, wanted in measures:
            for place, finding in enumerate(self.findings if wanted else ()):
                if measured := self._safely(what, measure, plan, finding, self.findings):
                    self.findings[place] = replace(finding, **{name: measured})

    def _safely(self, what: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return measure(*arguments)
        except Exception as error:
            # Whatever goes wrong in a side measure, the finished audit must not be lost.
            self.notes.append(Caution(f"{what} could not be measured ({type(error).__name__}: {str(error)[:200]})."))
            return None
