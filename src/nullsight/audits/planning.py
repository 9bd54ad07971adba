"""What an audit will do, settled before any search: its explainers, rows, scopes and budgets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from nullsight.audits.chunks import Chunk, Job
from nullsight.audits.sampling import Sample
from nullsight.audits.subject import describe_kernel
from nullsight.errors import InputError
from nullsight.explainers.base import Explainer
from nullsight.explainers.foreign.libraries import adopt
from nullsight.explainers.registry import default_names, named_explainer
from nullsight.goals.base import Goal
from nullsight.models.model import is_large
from nullsight.proofs.chains import read_chain
from nullsight.symmetries.discovery import discover, examples_of
from nullsight.symmetries.kernels import Kernel
from nullsight.verifier.case import SCOPES, Case, Scenario
from nullsight.verifier.response import confirm_response
from nullsight.verifier.verdicts import is_random

_BUDGETS = (0.25, 0.5, 1.0, 2.0)
_FEWER_BUDGETS = (0.5, 1.0, 2.0)


@dataclass(frozen=True, eq=False)
class AuditPlan:
    """`tasks` has one entry an explainer, under its name in the report. `kernel` was found on `examples`, if at all.

    `probes` are the outputs, attributions and scores of a few rows. `per_feature` says whether some explainer gives
    one attribution a feature, so that the goal can be asked of a linear model too.
    """

    sample: Sample
    tasks: dict[str, Job]
    kernel: Kernel | None
    examples: Tensor
    notes: list[str]
    probes: dict[str, Tensor]
    per_feature: bool

    @property
    def shared(self) -> Job:
        """For the fields that all tasks have in common."""
        return next(iter(self.tasks.values()))

    def chunks(self) -> Iterator[Chunk]:
        """Explainers take turns, so that each has some results if time runs out."""
        return (self.sample.chunk(task, part) for part in self.sample.parts() for task in self.tasks.values())


def choose_explainers(scenario: Scenario, given: Any, seed: int) -> list[Explainer]:
    listed = default_names(scenario.x) if given is None else given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise InputError("explainers is empty. Pass at least one, or leave it unset for the defaults.")
    categories = getattr(scenario.network.module, "categories", {})
    coded = [index for index, name in enumerate(scenario.names or ()) if name in categories]
    return [
        named_explainer(each, scenario.reference, coded=coded, graph=scenario.network.graph, seed=seed)
        if isinstance(each, str)
        else adopt(each)
        for each in listed
    ]


def schedule(
    sample: Sample,
    explainers: list[Explainer],
    goal: Goal,
    scopes: Sequence[str],
    *,
    sweep: bool,
    seed: int,
    deadline: float | None,
) -> AuditPlan:
    scenario, limits = sample.scenario, sample.scenario.resolved.limits
    examples = examples_of(scenario.x).clone()
    kernel = discover(scenario.network, examples)[0] if "symmetry" in scopes else None
    notes = [] if kernel is None else describe_kernel(kernel, limits)
    if kernel is not None and not kernel.dim_without(limits.epsilon == 0):
        # An audit with no finding at all would read as a pass, so the other scope takes this one's place.
        kernel, scopes = None, ["any"]
    chain = read_chain(scenario.network, scenario.x)
    tasks: dict[str, Job] = {}
    probes: dict[str, Tensor] = {}
    per_feature = False
    for explainer in explainers:
        task = Job(
            explainer,
            goal,
            limits,
            names=scenario.names,
            total=sample.total,
            seed=int(seed),
            scopes=tuple(scope for scope in SCOPES if scope in scopes),
            budgets=(1.0,) if not sweep else _FEWER_BUDGETS if is_large(scenario.x) else _BUDGETS,
            chain=chain,
            deadline=deadline,
        )
        twins = sum(each.explainer.name == explainer.name for each in tasks.values())
        label = f"{explainer.name} ({twins + 1})" if twins else explainer.name
        tasks[label], case = _tried(task, sample, kernel)
        per_feature |= case.shape == case.x.shape[1:]
        if case.explainer.repeatable and not tasks[label].random_model:
            scores = goal.score(case.state, case.state.clean.roll(1, 1)).nan_to_num(0, 0, 0)
            probes |= {"model's outputs": case.logits, f"results of {label}": case.state.clean}
            probes[f"goal's scores of {label}"] = scores
    return AuditPlan(sample, tasks, kernel, examples, [*scenario.resolved.doubts, *notes], probes, per_feature)


def _tried(task: Job, sample: Sample, kernel: Kernel | None) -> tuple[Job, Case]:
    """Try the explainer on a few rows, and learn what holds for all."""
    few = sample.chunk(task, sample.parts()[0][: 1 if is_large(sample.scenario.x) else 16])
    task = replace(task, explainer=sample.scenario.prepare(task.explainer, few.network, few.x, few.target))
    case = replace(few, task=task).case()
    if is_random(case):
        return replace(task, random_model=True), case
    return (task if kernel is None else replace(task, response=confirm_response(case, kernel))), case
