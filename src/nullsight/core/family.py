"""What a family of models adds to the core."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from nullsight.core.case import Case
from nullsight.core.edits import EditSpace
from nullsight.core.explainer import Explainer
from nullsight.core.instances import Instances
from nullsight.core.models.adapter import Adapter
from nullsight.core.models.model import Model
from nullsight.core.models.task import Task
from nullsight.core.resolve import ResolvedThreat, ThreatRequest
from nullsight.core.schema import Schema
from nullsight.core.steps import Prover, Search
from nullsight.core.summary import TrainingStatistics


def _declines(*arguments: Any) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Family:
    """Every field is optional. A function returns None for what is not its family's, and the next family is asked."""

    # Opening the user's objects.
    adapters: Sequence[Adapter] = ()
    schemas: Sequence[type[Schema]] = ()
    # (inputs): the inputs in a form that an adapter takes, such as a loader of graphs as one batch.
    source: Callable[[Any], Any] = _declines
    # (spec, trust): the model with this name, or in this file.
    load: Callable[[str, bool], Any] = _declines
    instances: Callable[[Model], Instances | None] = _declines

    # Attacks.
    resolve: Callable[[ThreatRequest], ResolvedThreat | None] = _declines
    steps: Sequence[Search | Prover] = ()
    # Searches that `ns.attack` runs on their own, by name.
    attacks: Mapping[str, Search] = field(default_factory=dict)
    # (case, example rows): the edits that the model cannot see.
    symmetry: Callable[[Case, Tensor], EditSpace | None] = _declines
    # (case, candidates, mask of the features that may move): nearby inputs that have the clean output.
    restore: Callable[[Case, Tensor, Tensor | None], Tensor | None] = _declines
    # (case, witnesses): inputs with plainer values that the model cannot tell from them.
    plainest: Callable[[Case, Tensor], Tensor | None] = _declines
    # (case, candidates): the attributions by the model's own library, with which proofs are challenged.
    library_attributions: Callable[[Case, Tensor], Tensor | None] = _declines

    # Explainers.
    # By short name, each a function of the `Reference` data.
    explainers: Mapping[str, Callable[[Any], Explainer | None]] = field(default_factory=dict)
    default_explainers: Callable[[Model, Tensor], tuple[str, ...] | None] = _declines
    # (explainer, model): the explainer in the form that this model calls for.
    suit: Callable[[Explainer, Model], Explainer | None] = _declines
    # (object of another library): the class of explainer that calls it.
    adopter: Callable[[Any], type[Explainer] | None] = _declines
    # (model, inputs): built-in explainers that a user's function may be wrapping.
    lookalikes: Callable[[Model, Tensor], Sequence[Explainer] | None] = _declines
    # (model, background rows): an explainer that gives exact interventional SHAP values quickly.
    interventional: Callable[[Model, Tensor], Explainer | None] = _declines
    # (model, one input): the model as a `AffinePrefix`, after its first affine layer.
    affine_prefix: Callable[[Model, Tensor], object] = _declines

    # Defences and reports, whose base classes lie above the core: `Hardened`, `Detector`, `Method` and `Card`.
    defences: Sequence[type[Explainer]] = ()
    detector: type | None = None
    repair: object = None
    card: type | None = None
    # The classes that a report may name, and that are built again when it is opened.
    stored_classes: Sequence[type] = ()
    # (the user's module, the opened model): what identifies it, where that is not its weights.
    fingerprint: Callable[[nn.Module, Model | None], list[Any] | None] = _declines
    # (model): all of it as tensors, where a file can hold it. (those tensors, schema, task): the model again.
    stored_model: Callable[[Model], dict[str, Tensor] | None] = _declines
    restored_model: Callable[[Mapping[str, Tensor], Schema, Task], Model | None] = _declines
    # The columns in which the model was declared to be monotone.
    monotone_columns: Callable[[Model], Sequence[int] | None] = _declines
    # (model, rows): what the model remembers of its training data.
    training_statistics: Callable[[Model, Tensor], Iterable[TrainingStatistics] | None] = _declines
