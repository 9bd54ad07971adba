"""Running a model so that it, and the global state, are left as found."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

_SEEDING = threading.RLock()
# The thread that is using each module. `_RELEASED` guards this and `_PROCESS_STATE`.
_USERS: dict[nn.Module, int] = {}
_RELEASED = threading.Condition()
# Restores what all threads share, once the last of them has finished.
_PROCESS_STATE = ExitStack()


def placement(model: nn.Module) -> tuple[torch.dtype | None, torch.device | None]:
    """The dtype and device of the model's first floating-point tensor, or None for a model without one."""
    for tensors in (model.parameters(), model.buffers()):
        for tensor in tensors:
            if tensor.is_floating_point():
                return tensor.dtype, tensor.device
    return None, None


def _fork_torch_rng() -> ExitStack:
    stack = ExitStack()
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    return stack


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for other people's code, and restore them after."""
    with _SEEDING, _fork_torch_rng() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield


@contextmanager
def _exclusive(model: nn.Module) -> Iterator[None]:
    """Wait until no other thread uses any part of the model, since modes and hooks are set on the modules."""
    thread, modules = threading.get_ident(), list(model.modules())
    with _RELEASED:
        _RELEASED.wait_for(lambda: all(_USERS.get(module, thread) == thread for module in modules))
        if not _USERS:
            _PROCESS_STATE.enter_context(_fork_torch_rng())
        claimed = [module for module in modules if module not in _USERS]
        _USERS.update(dict.fromkeys(claimed, thread))
    try:
        yield
    finally:
        with _RELEASED:
            for module in claimed:
                del _USERS[module]
            if not _USERS:
                _PROCESS_STATE.close()
            _RELEASED.notify_all()


def _disable_tf32() -> None:
    """TF32 alone moves a ResNet's logits by a hundred times the default tolerance."""
    with _RELEASED:
        for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
            if backend.fp32_precision != "ieee":
                _PROCESS_STATE.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"


@contextmanager
def guarded(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, full precision and gradients on; all of it, and torch's random state, is restored after."""
    with _exclusive(model), ExitStack() as stack:
        for module in model.modules():
            if module.training:
                stack.callback(setattr, module, "training", True)
                module.training = False
        device = placement(model)[1] or torch.device("cpu")
        if device.type == "cuda":
            _disable_tf32()
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
