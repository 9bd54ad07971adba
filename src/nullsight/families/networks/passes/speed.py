"""Quicker, rougher passes for searches. Nothing that is verified or reported runs in mixed precision."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.models.model import Model, is_large


@dataclass(frozen=True)
class Shortcuts:
    """Whether a model takes its photos with the channels last, and whether it gains from bfloat16."""

    channels_last: bool = False
    bfloat16: bool = False

    def arranged(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last) if self.channels_last else x.contiguous()

    def precision(self, x: Tensor) -> torch.autocast:
        return torch.autocast(x.device.type, torch.bfloat16, enabled=self.bfloat16)


def shortcuts(model: Model, x: Tensor) -> Shortcuts:
    """The shortcuts that the model tolerates on large images. On smaller inputs they cost more than they save."""
    return model.cache("shortcuts", lambda: _tolerated(model, x)) if x.dim() == 4 and is_large(x) else Shortcuts()


def _tolerated(model: Model, x: Tensor) -> Shortcuts:
    # `view` fails on some layouts and some operations lack bfloat16, so each is tried first.
    last = _runs(model, x, Shortcuts(True, False))
    quick = x.dtype == torch.float32 and _has_bfloat16(x.device) and _runs(model, x, Shortcuts(last, True))
    return Shortcuts(last, quick)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@torch.enable_grad()
def _runs(model: Model, x: Tensor, tried: Shortcuts) -> bool:
    sample = x[:1].detach().clone().requires_grad_()
    try:
        with tried.precision(x):
            logits = model.logits(tried.arranged(sample))
        torch.autograd.grad(logits.sum(), sample)
    except RuntimeError, TypeError:
        return False
    return bool(logits.isfinite().all())
