"""scikit-learn's MLPs and linear models, with their pipelines, which are searched through differentiable twins."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data
from nullsight.core.models.guard import placement
from nullsight.core.models.model import Model, predict
from nullsight.core.models.task import Task
from nullsight.core.schema import ImageSchema
from nullsight.errors import InputError
from nullsight.families.networks.adapter import flattening
from nullsight.families.tables.adapter import original_of
from nullsight.families.tables.opening import schema_of


class Twins(Adapter):
    def describe(self, subject: Any) -> Adapted | None:
        if not hasattr(subject, "get_params"):
            return None
        from nullsight.families.networks.twins.twin import with_twin
        from nullsight.families.tables.estimators import describe_estimator

        described = describe_estimator(subject)
        with suppress(InputError):
            return with_twin(described)
        return None

    def open(self, described: nn.Module, data: Data) -> Model | None:
        if not isinstance(described, Adapted) or described.body is None or described.original is None:
            return None
        if described.link == "unknown" and described.cutoff is not None:
            return None
        from nullsight.families.networks.twins.twin import with_twin
        from nullsight.families.tables.agreement import find_mismatch

        schema = schema_of(data, described.expected(every_column=data.every_column))
        levels = {str(schema.label(column)): list(values) for column, values in schema.levels.items()}
        if schema.infinite:
            return None
        if not schema.tabular:
            described, images = flattening(described, schema)
            schema = _FlatImages(**vars(images))
        elif schema.blanks or levels != described.categories or schema.shape != described.input_shape:
            try:
                described = with_twin(described, schema).to(placement(described)[1])
            except InputError:
                return None
        original = original_of(described, schema)
        model = Model(described, schema, Task(1), original=original)
        outputs = predict(model, schema.encode(data.inputs)[:1]).shape[1]
        model = replace(model, task=described.task_of(outputs))
        return None if find_mismatch(model, data.tables) else model


class _FlatImages(ImageSchema):
    """Images for an estimator, which takes their pixels in a row."""

    def decode(self, x: Tensor) -> Any:
        return x.detach().flatten(1).cpu().numpy()
