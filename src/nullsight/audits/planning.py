"""What an audit will do, settled before any search: its explainers, rows and scopes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from nullsight.audits.chunks import Chunk, Job
from nullsight.audits.column_coverage import ColumnCoverage
from nullsight.audits.familiarity import unfamiliar
from nullsight.audits.sampling import Sample, as_rows
from nullsight.core.case import make_case
from nullsight.core.constraint import UNSTATED
from nullsight.core.doubts import is_random
from nullsight.core.explainer import Explainer
from nullsight.core.ledger import FULL_PROOF, Effort
from nullsight.core.models.model import examples_of
from nullsight.core.runner import in_scope
from nullsight.errors import Caution, InputError, listed
from nullsight.explainers.adopted.blackbox import is_slow
from nullsight.explainers.registry import default_names
from nullsight.request import SCOPES, ResolvedAudit, check_scope

# A network's full proof takes as long as the search, and changes no forged share. So it is for audits of a few rows,
# whose own verdicts matter, and its effort falls so fast with more that a full sample gets none. It starts at a quarter
# of the full effort, which proves nearly as many rows.
_PROVED_IN_FULL = 100
# Regressing each column on the others takes at least this many reference rows, and is slow beyond this many columns.
_LEAST_ROWS, _WIDEST = 30, 256
_NO_SYMMETRY = (
    "No allowed edit was found that the model cannot see, so there is no finding for such edits. That does not make "
    "its explanations safe."
)


@dataclass(frozen=True)
class Coverage:
    """How much an audit takes on. The fields are `audit`'s options."""

    target: Any
    rows: Any
    scopes: Sequence[str]
    sweep: bool
    fixes: bool | Literal["all"]
    deadline: float | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "scopes", (self.scopes,) if isinstance(self.scopes, str) else tuple(self.scopes))
        object.__setattr__(self, "rows", as_rows(self.rows))
        for scope in self.scopes or [""]:
            check_scope(scope)
        if self.fixes not in (True, False, "all"):
            raise InputError(f"fixes is {self.fixes!r}; expected True, False or 'all'.")


@dataclass(frozen=True, eq=False)
class AuditPlan:
    """`jobs` has one entry an explainer, under its name in the report. `probes` are results for a few rows."""

    sample: Sample
    coverage: Coverage
    jobs: dict[str, Job]
    notes: list[str]
    probes: dict[str, Tensor]

    def chunks(self) -> Iterator[Chunk]:
        """Explainers take turns, so that each has some results if time runs out."""
        return (self.sample.chunk(job, part) for part in self.sample.parts() for job in self.jobs.values())


def plan_audit(setup: ResolvedAudit, inputs: Any, explainers: Sequence[Any], coverage: Coverage) -> AuditPlan:
    """Each explainer is tried on a few rows, so that a mistake shows at once."""
    chosen, slow = choose_explainers(setup, explainers)
    sample = Sample.draw(setup, inputs, coverage.target, coverage.rows, slow=slow)
    few = sample.parts()[0][: 1 if setup.model.schema.large else 16]
    (model, x), target = sample.inputs(few), None if sample.classes is None else sample.classes[few]
    examples, strange = examples_of(setup.x).clone(), unfamiliar(setup)
    notes = [*setup.model.notes, *_set_aside(setup, inputs), *[UNSTATED] * (setup.model.task.kind is None)]
    proof = FULL_PROOF / 4 * min(1, _PROVED_IN_FULL / len(sample.indices)) ** 3
    effort, columns = Effort(deadline=coverage.deadline, proof=proof), ColumnCoverage.of(setup)
    jobs: dict[str, Job] = {}
    probes: dict[str, Tensor] = {}
    for explainer in chosen:
        spec = setup.spec(explainer, model, x, target, sample.total)
        case = make_case(model, spec, x, target, few)
        scopes = [scope for scope in SCOPES if scope in coverage.scopes]
        if "symmetry" in scopes:
            narrow = in_scope(case, "symmetry", examples)
            # An audit with no finding at all would read as a pass, so the other scope takes this one's place.
            scopes = ["any"] if narrow is None else scopes
            said = [_NO_SYMMETRY] if narrow is None else narrow.space.describe()
            notes += [note for note in said if note not in notes]
        twins = sum(job.spec.explainer.name == spec.explainer.name for job in jobs.values())
        label = f"{spec.explainer.name} ({twins + 1})" if twins else spec.explainer.name
        jobs[label] = Job(
            spec,
            tuple(scopes),
            coverage.sweep,
            examples,
            effort,
            strange,
            columns,
            setup.kind_rules(spec.explainer, sample.classes),
        )
        if case.explainer.repeatable and not is_random(case):
            scores = case.goal.score(case.state, case.state.clean.roll(1, 1)).nan_to_num(0, 0, 0)
            probes |= {"model's outputs": case.logits, f"results of {label}": case.state.clean}
            probes[f"goal's scores of {label}"] = scores
    return AuditPlan(sample, coverage, jobs, notes, probes)


def choose_explainers(setup: ResolvedAudit, explainers: Sequence[Any]) -> tuple[list[Explainer], bool]:
    """The user's explainers, or else the usual ones, and whether any is so slow that fewer rows are audited."""
    chosen = [setup.explainer(given) for given in explainers or default_names(setup.model, setup.x)]
    # Somebody's own code, or a sampling explainer that must ask the model for every point, is a hundred times as slow.
    asks = not setup.model.gradients and any(explainer.random for explainer in chosen)
    return chosen, asks or any(map(is_slow, chosen))


def _set_aside(setup: ResolvedAudit, inputs: Any) -> Iterator[str]:
    tables = {"inputs": ("audited rows", inputs), "reference": ("reference data", setup.request.reference)}
    for key, rows in setup.resolved.set_aside.items():
        if rows:
            what, table = tables[key]
            labels = table.index[rows].tolist() if hasattr(table, "iloc") else rows
            yield Caution(
                f"{'Rows' if len(rows) > 1 else 'Row'} {listed(labels)} of the {what} had a value far from all others, "
                "such as a placeholder or a total, and played no part in judging what is typical or how far a field "
                "may be edited."
            )


def can_check_plausibility(plan: AuditPlan) -> bool:
    """Whether the reference data can show how the columns go together."""
    schema, reference = plan.sample.setup.model.schema, plan.sample.setup.reference
    return schema.tabular and schema.width <= _WIDEST and len(reference) >= _LEAST_ROWS
