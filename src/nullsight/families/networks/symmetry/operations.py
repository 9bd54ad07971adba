"""Which ATen operations are affine, and in which arguments. Anything not listed counts as nonlinear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nullsight.families.networks.passes.dispatch import tree_leaves, tree_map
from nullsight.families.networks.passes.functions import call_name

aten = torch.ops.aten
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_UNARY = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d alias avg_pool2d avg_pool3d clone cumsum diagonal expand flip gather im2col index
    index_select mean neg permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat
    replication_pad1d replication_pad2d roll select slice split split_with_sizes squeeze sum t transpose unbind unfold
    unsafe_split unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d view _unsafe_view _reshape_alias detach _to_copy div
"""
# For each operation: the arguments that are added up, and those that are multiplied, of which one may vary.
_ROLES: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    **dict.fromkeys(_UNARY.split(), ((0,), ())),
    **dict.fromkeys(("cat", "stack"), ((0,), ())),
    **dict.fromkeys(("add", "sub", "rsub", "copy"), ((0, 1), ())),
    **dict.fromkeys(("index_add", "index_copy", "scatter_add"), ((0, 3), ())),
    **dict.fromkeys(("index_put", "masked_fill", "constant_pad_nd"), ((0, 2), ())),
    **dict.fromkeys(("mul", "mm", "bmm", "mv", "dot"), ((), (0, 1))),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "addcmul", "_sparse_addmm"), ((0,), (1, 2))),
    "where": ((1, 2), ()),
    "convolution": ((2,), (0, 1)),
}
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit_no_training")
# No finite move changes which values are blank.
_SHAPE_ONLY = "isnan empty_like full_like new_empty new_empty_strided new_full new_ones new_zeros ones_like zeros_like"


def reads_values(operation: Any) -> bool:
    """False for an operation that uses only its argument's shape and dtype."""
    return call_name(operation) not in _SHAPE_ONLY.split()


def linear_part(
    operation: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    follows: Callable[[Any], bool],
    varies: Callable[[Any], bool],
) -> Call | None:
    """The out-of-place call that maps changes of the followed tensors to the change of the result, if there is one.

    `follows` is true of tensors that are affine in the input; `varies` of all that depend on it in any way.
    """
    name = call_name(operation)
    if name in _BATCH_NORMS:
        return _batch_norm(name, args, varies)
    if name not in _ROLES or kwargs.get("rounding_mode") or any(map(varies, tree_leaves(kwargs))):
        return None
    added, multiplied = _ROLES[name]
    others = [arg for position, arg in enumerate(args) if position not in added + multiplied]
    factors = [args[position] for position in multiplied]
    if any(map(varies, tree_leaves(others))):
        return None
    if factors and (sum(map(varies, factors)) != 1 or not any(map(follows, factors))):
        return None
    if name == "view" and isinstance(args[1], torch.dtype):
        return None
    if name in ("view", "_unsafe_view", "_reshape_alias"):
        return aten.reshape.default, args[:2], {}
    if name in ("detach", "_to_copy", "clone"):
        return aten.alias.default, args[:1], {}

    def without_offset(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if follows(value) else value.new_zeros(()).expand(value.shape)
        return value if value is None else 0

    args = tuple(tree_map(without_offset, arg) if position in added else arg for position, arg in enumerate(args))
    if name == "copy":
        return aten.expand.default, (args[1], args[0].shape), {}
    return getattr(aten, name), args, {key: value for key, value in kwargs.items() if key != "dtype"}


def _batch_norm(name: str, args: tuple[Any, ...], varies: Callable[[Any], bool]) -> Call | None:
    x, weight, _bias, _mean, variance = args[:5]
    training = not name.endswith("no_training") and args[5]
    if training or any(map(varies, args[1:5])):
        return None
    scale = (variance.double() + args[-1]).rsqrt() * (1 if weight is None else weight.double())
    return aten.mul.Tensor, (x, scale.reshape(-1, *[1] * (x.dim() - 2))), {}
