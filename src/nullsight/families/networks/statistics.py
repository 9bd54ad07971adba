"""What a network remembers of its training data."""

from collections.abc import Iterator

from torch import Tensor, nn

from nullsight.core.models.model import Model, evaluate
from nullsight.core.summary import TrainingStatistics


def batch_norm_statistics(model: Model, x: Tensor) -> Iterator[TrainingStatistics]:
    layer = next((module for module in model.module.modules() if type(module) is nn.BatchNorm1d), None)
    # Its running statistics start from 0 and 1, and forget those only after some steps.
    if (
        layer is None
        or layer.num_batches_tracked is None
        or (1 - (layer.momentum or 1)) ** layer.num_batches_tracked > 1e-6
    ):
        return
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())):
        evaluate(model, x)
    if seen and seen[0].dim() == 2 and layer.running_mean is not None and layer.running_var is not None:
        yield TrainingStatistics(
            "the data that the model's batch norm was trained on",
            seen[0],
            layer.running_mean,
            layer.running_var.sqrt(),
        )
