"""Quicker, rougher passes for searches. Nothing that is verified or reported runs through them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nullsight.models.network import Network, is_large


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 itself, and so gains from it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def channels_last(network: Network, x: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that stores photos like `x` with their channels last, if the model gives the same results so."""
    if x.dim() != 4 or not is_large(x):
        return lambda same: same
    if "channels last" not in network.memo:
        network.memo["channels last"] = _runs(network, x[:1].contiguous(memory_format=torch.channels_last))
    layout = torch.channels_last if network.memo["channels last"] else torch.contiguous_format
    return lambda photos: photos.contiguous(memory_format=layout)


@contextmanager
def hurried(network: Network, x: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Mixed precision for photos, where the device and the model allow it. Gives `channels_last`."""
    arrange = channels_last(network, x)
    if "bfloat16" not in network.memo:
        worthwhile = x.dim() == 4 and is_large(x) and x.dtype == torch.float32 and has_bfloat16(x.device)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=worthwhile):
            network.memo["bfloat16"] = worthwhile and _runs(network, arrange(x[:1]))
    with torch.autocast(x.device.type, torch.bfloat16, enabled=network.memo["bfloat16"]):
        yield arrange


@torch.no_grad()
def _runs(network: Network, x: Tensor) -> bool:
    # `view` fails on some layouts, and some operations lack bfloat16.
    try:
        return bool(network.logits(x).isfinite().all())
    except RuntimeError:
        return False
