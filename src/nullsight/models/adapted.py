"""A model together with what is known about its inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nullsight.errors import InputError
from nullsight.models.links import Link

Task = Literal["classification", "regression"]


class OneHot(nn.Module):
    """Expands each column of category codes, where it stands, into one column per category."""

    source: Tensor
    level: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        """`sizes` has one entry per original column: its number of categories, or 0 for a number."""
        super().__init__()
        pairs = [(column, level) for column, size in enumerate(sizes) for level in range(size) or [-1]]
        self.columns = len(sizes)
        self.register_buffer("source", torch.tensor([column for column, _ in pairs]))
        self.register_buffer("level", torch.tensor([level for _, level in pairs]))

    def forward(self, x: Tensor) -> Tensor:
        numeric = self.level < 0
        # Only category columns meet the comparison, so that the numeric ones stay affine for the tracer.
        hot = x.index_select(1, self.source[~numeric]).round() == self.level[~numeric]
        return x.index_select(1, self.source).index_copy(1, (~numeric).nonzero()[:, 0], hot.to(x.dtype))

    def gather(self, attributions: Tensor) -> Tensor:
        """Sum attributions over the expanded columns, [rows, expanded] -> [rows, original]."""
        return attributions.new_zeros(len(attributions), self.columns).index_add(1, self.source, attributions)


class Adapted(nn.Module):
    """A module that takes inputs in the user's own columns and units, and names them.

    A column listed in `categories` holds the position of its value in that list, and `body` receives it one-hot.
    `prepare` turns a PIL image into the [channels, height, width] tensor in [0, 1] that the model expects.
    """

    def __init__(
        self,
        body: nn.Module,
        *,
        task: Task | None = None,
        feature_names: Sequence[str] | None = None,
        class_names: Sequence[str] | None = None,
        categories: Mapping[str, Sequence[Any]] | None = None,
        input_shape: Sequence[int] | None = None,
        prepare: Callable[[Any], Tensor] | None = None,
        link: Link = "softmax",
    ) -> None:
        super().__init__()
        if task not in (None, "classification", "regression"):
            raise InputError(f"task is {task!r}; expected 'classification' or 'regression'.")
        self.body = body
        self.task = task
        self.feature_names = None if feature_names is None else tuple(map(str, feature_names))
        self.class_names = None if class_names is None else tuple(map(str, class_names))
        self.categories = {str(name): list(levels) for name, levels in (categories or {}).items()}
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self.prepare = prepare
        self.link = link
        if unknown := set(self.categories) - set(self.feature_names or ()):
            raise InputError(f"categories names {sorted(unknown)}, which feature_names lacks. List every column there.")
        sizes = [len(self.categories.get(name, ())) for name in self.feature_names or ()]
        self.encoder = OneHot(sizes) if self.categories else None

    def forward(self, x: Tensor) -> Any:
        return self.body(x if self.encoder is None else self.encoder(x))


def adapt(
    model: Any,
    *,
    task: Task | None = None,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
) -> nn.Module:
    """Turn a module or a fitted scikit-learn estimator into a module, and state what cannot be read from it.

    `task` settles whether a model's outputs are logits or a regressor's values.
    """
    if not isinstance(model, nn.Module):
        if not hasattr(model, "get_params"):
            raise InputError(
                f"The model is a {type(model).__name__}; expected a torch.nn.Module or a fitted scikit-learn "
                "estimator. Wrap a function in a module, or open a file with ns.load_model."
            )
        from nullsight.models.scikit.twin import convert_estimator

        model = convert_estimator(model)
    stated: dict[str, Any] = {"task": task, "feature_names": feature_names, "class_names": class_names}
    stated = {key: value for key, value in stated.items() if value is not None}
    if not stated:
        return model
    options: dict[str, Any] = {}
    if isinstance(model, Adapted):
        options = {key: getattr(model, key) for key in _DESCRIPTION}
        model = model.body
    return Adapted(model, **options | stated)


_DESCRIPTION = ("task", "feature_names", "class_names", "categories", "input_shape", "prepare", "link")
