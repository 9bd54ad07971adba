"""A stand-in for a GPU, which computes on the CPU and fails where CUDA would for a tensor on the wrong device.

It shows that tensors are moved where they must be. It says nothing of CUDA's rounding, kernels or speed.
"""

import types
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from nullsight.families.networks.passes.dispatch import Watch

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")
_MAY_MIX = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__", "grad"}
_INDEXING = {"__getitem__", "__setitem__"}
_CPU_ONLY = {"numpy", "__array__", "_linear_pointwise.default"}


def _storage(tensor):
    batched = torch._C._functorch.is_batchedtensor(tensor)
    return (torch._C._functorch.get_unwrapped(tensor) if batched else tensor).untyped_storage()


def _is_there(tensor):
    return tensor.layout == torch.strided and getattr(_storage(tensor), "on_gpu", False)


def _placed(value, there):
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        _storage(value).on_gpu = there
    return value


class _Devices(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and (wanted := func.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            there = _is_there(args[0])
            return {"device": CUDA if there else CPU, "is_cuda": there, "is_cpu": not there}[wanted]
        if name in ("to", "cuda", "cpu"):
            return self._moved(name, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        there = any(map(_is_there, tensors))
        if (device := kwargs.get("device")) is not None:
            there, kwargs["device"] = torch.device(device).type == "cuda", CPU
            result = func(*args, **kwargs)
            return _placed(result.clone() if tensors and _is_there(result) != there else result, there)
        if there:
            self._check(name, args, kwargs, tensors)
        result = func(*args, **kwargs)
        if name == "grad" and not isinstance(result, torch.Tensor):
            at = tree_leaves(args[1])
            return tuple(_placed(each, _is_there(like)) for each, like in zip(result, at, strict=True))
        if there and name not in _MAY_MIX:
            for leaf in result if isinstance(result, tuple | list) else [result]:
                _placed(leaf, True)
        return result

    def _check(self, name, args, kwargs, tensors):
        if name in _CPU_ONLY or kwargs.get("generator") is not None:
            raise TypeError(f"{name} needs the CPU, but its tensor is on CUDA")
        if name in _INDEXING:
            # A CUDA tensor takes indices from the CPU, but not the other way round.
            plain = name == "__setitem__" and not any(isinstance(i, torch.Tensor | list) for i in tree_leaves(args[1]))
            tensors = [] if plain else [args[0], *(each for each in args[2:] if isinstance(each, torch.Tensor))]
        if name not in _MAY_MIX and any(each.dim() and not _is_there(each) for each in tensors):
            raise RuntimeError(f"{name} got tensors on both the CPU and CUDA")

    def _moved(self, name, args, kwargs):
        tensor, options = args[0], [*args[1:], *kwargs.values()]
        there = {"cuda": True, "cpu": False}.get(name, _is_there(tensor))
        for option in options:
            if isinstance(option, torch.Tensor):
                there = _is_there(option)
            elif isinstance(option, str | torch.device):
                there = torch.device(option).type == "cuda"
        if name == "to":
            args, kwargs = tree_map(lambda each: CPU if isinstance(each, str | torch.device) else each, (args, kwargs))
        result = tensor.to(*args[1:], **kwargs) if name == "to" else tensor
        return _placed(result.clone() if result is tensor and there != _is_there(tensor) else result, there)


class _Followers(TorchFunctionMode):
    """For code that watches single operations, and so runs below `_Devices`: its results follow its arguments."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, torch.Tensor) and _is_there(leaf) for leaf in tree_leaves(args)):
            tree_map(lambda leaf: _placed(leaf, True), result)
        return result


def _watched(self, func, types, args=(), kwargs=None):
    with _Followers():
        return self.handler(func, args, kwargs or {})


@contextmanager
def pretend_cuda():
    card = types.SimpleNamespace(total_memory=2**33)
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=card),
        mock.patch("torch.cuda.is_bf16_supported", return_value=False),
        mock.patch.object(Watch, "__torch_dispatch__", _watched),
        _Devices(),
    ):
        yield
