"""A model together with what it, or its user, says of its inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, get_args

from torch import Tensor, nn

from nullsight.core.models.cache import Cache
from nullsight.core.models.encoder import Encoder
from nullsight.core.models.guard import placement
from nullsight.core.models.links import Link
from nullsight.core.models.task import Kind, Task
from nullsight.core.schema import Expected
from nullsight.errors import InputError


class Adapted(nn.Module):
    """A module that takes inputs in the user's own columns and units, and names them.

    `original` is the user's object, if that is not a module; `body` is then its differentiable twin, or None. It takes
    the `columns`, of which it reads the `feature_names`, and knows the levels in `categories`. `encoder` stands in
    front of the body. `prepare` turns a PIL image into the [channels, height, width] tensor in [0, 1] that the model
    expects.
    """

    def __init__(
        self,
        body: nn.Module | None,
        *,
        original: Any = None,
        task: Kind | None = None,
        link: Link | None = None,
        cutoff: float | None = None,
        boundary: float = 0.0,
        class_names: Sequence[Any] | None = None,
        feature_names: Sequence[str] | None = None,
        columns: Sequence[Any] | None = None,
        categories: Mapping[str, Sequence[Any]] | None = None,
        input_shape: Sequence[int] | None = None,
        encoder: Encoder | nn.Flatten | None = None,
        prepare: Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if task not in (None, *get_args(Kind)):
            raise InputError(f"task is {task!r}; expected one of {', '.join(map(repr, get_args(Kind)))}.")
        if cutoff is not None and not (isinstance(cutoff, float) and 0 < cutoff < 1):
            raise InputError(f"cutoff is {cutoff!r}; expected a probability between 0 and 1, such as 0.3.")
        self.body = body
        self.encoder = encoder
        # A tuple keeps torch from taking the object for a part of this module.
        self._original = (original,)
        self.task = task
        self.link = "independent" if task == "multi-label" and link in (None, "softmax") else link
        self.cutoff = cutoff
        self.boundary = boundary
        self.class_names = None if class_names is None else tuple(map(str, class_names))
        self.feature_names = None if feature_names is None else tuple(map(str, feature_names))
        self.columns = None if columns is None else tuple(columns)
        self.categories = {str(name): list(levels) for name, levels in (categories or {}).items()}
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self.prepare = prepare
        # What `open_again` keeps.
        self.opened = Cache()

    @property
    def original(self) -> Any:
        return self._original[0]

    def forward(self, x: Tensor) -> Any:
        if self.body is None:
            raise InputError(f"The {type(self.original).__name__} has no gradients. Call it, `.original`, on a table.")
        return self.body(x if self.encoder is None else self.encoder(x))

    def changed(self, **changes: Any) -> Self:
        """A new module around the same body."""
        return type(self)(**{name: getattr(self, name) for name in _MEMBERS} | changes)

    def expected(self, *, every_column: bool = False) -> Expected:
        """With `every_column`, those that the model ignores are inputs too."""
        whole = (
            every_column and self.columns is not None and len(self.columns) > len(self.feature_names or self.columns)
        )
        names = self.columns if whole else self.feature_names
        return Expected(names, self.columns, self.categories, self.original is not None, *placement(self))

    def task_of(self, outputs: int, link: Link | None = None) -> Task:
        """The task, given the number of `outputs` and the `link` that running the model showed, if it showed one."""
        link, kind = link or self.link, self.task
        if kind is None and (link is not None or self.cutoff is not None):
            kind = "classification"
        if kind == "classification" and link == "independent" and outputs > 1:
            kind = "multi-label"
        return Task(outputs, kind, link or "softmax", self.class_names, self.cutoff, self.boundary)


_MEMBERS = (
    *("body", "original", "task", "link", "cutoff", "class_names", "feature_names", "columns", "categories"),
    *("boundary", "input_shape", "encoder", "prepare"),
)


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The model's layers, under the names that they had before nullsight wrapped the model (in `.body`)."""
    while type(model).__module__.startswith("nullsight.") and isinstance(getattr(model, "body", None), nn.Module):
        model = model.get_submodule("body")
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
