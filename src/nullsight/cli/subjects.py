"""The options that say how to open a model and its rows."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from typer import Option

from nullsight.cli import options
from nullsight.cli.questions import column_names

_MODEL, _DATA = partial(Option, rich_help_panel=options.MODEL), partial(Option, rich_help_panel=options.DATA)


@dataclass(frozen=True)
class ModelOptions:
    task: Annotated[
        Literal["classification", "multi-label", "regression"] | None,
        _MODEL(help="What the model's outputs are, if its file does not say."),
    ] = None
    cutoff: Annotated[
        float | None, _MODEL(help="The probability of the second class from which the model gives it.")
    ] = None
    class_name: Annotated[
        list[str] | None, _MODEL(help="What the report calls a class. Repeat for each, in the model's order.")
    ] = None
    weights: options.Weights = None
    trust: options.Trust = False
    device: options.Device = None

    def open(self, spec: str) -> Any:
        import nullsight as ns
        from nullsight.cli.loading import open_model

        model = open_model(spec, self.weights, self.device, trust=self.trust)
        return ns.adapt(model, task=self.task, cutoff=self.cutoff, class_names=self.class_name or None)


@dataclass(frozen=True)
class DataOptions:
    label: Annotated[str | None, _DATA(help="The column of true labels, which the model does not read.")] = None
    drop: Annotated[list[str] | None, _DATA(help="Another column to leave out.")] = None
    text: Annotated[str | None, _DATA(help="The column of strings, for a model of text.")] = None

    @property
    def left_out(self) -> list[str]:
        return [*filter(None, [self.label]), *(self.drop or ())]

    def read(self, path: str, model: Any, *, sample: int | str | None = None, like: Any = None) -> Any:
        """The file's rows for this model, enough for the `sample`. Reference data has the columns of `like`."""
        from nullsight.files.inputs import MOST_ROWS, read_inputs

        most = None if isinstance(sample, str) else max(MOST_ROWS, sample or 0)
        names = column_names(like) or None
        return read_inputs(path, model, label=self.label, drop=self.drop or (), text=self.text, most=most, names=names)
