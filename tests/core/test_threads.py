"""Calls that overlap in several threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from zoo import inputs, made

import nullsight as ns


def overlapped(first, second):
    """Each gets a function to call midway. The second begins during the first, and goes on once that has ended."""
    first_in, second_in, first_done = (threading.Event() for _ in range(3))

    def pause(entered, until):
        if not entered.is_set():
            entered.set()
            # A call that is rightly kept waiting never sets `until`.
            until.wait(0.5)

    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(first, lambda: pause(first_in, second_in))
        first_in.wait(30)
        other = pool.submit(second, lambda: pause(second_in, first_done))
        result = one.result()
        first_done.set()
        return result, other.result()


@pytest.mark.parametrize("wrapped", [False, True], ids=["same module", "shared layers"])
def test_a_module_in_training_mode_keeps_its_statistics(wrapped):
    model = made(lambda: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))).train()
    x, state, local = inputs(6, 5) + 1, copy.deepcopy(model.state_dict()), threading.local()
    expected = ns.IntegratedGradients()(copy.deepcopy(model).eval(), x)
    model[0].register_forward_pre_hook(lambda *_: local.pause())

    def explain(module, pause):
        local.pause = pause
        return ns.IntegratedGradients()(module, x)

    other = nn.Sequential(*model) if wrapped else model
    for attributions in overlapped(lambda pause: explain(model, pause), lambda pause: explain(other, pause)):
        torch.testing.assert_close(attributions, expected)
    torch.testing.assert_close(model.state_dict(), state)
    assert all(module.training for module in model.modules())


def test_explainers_of_different_models_keep_their_draws_and_the_users_random_state():
    def explain(pause):
        def noise(model, x, target):
            first = torch.rand(x.shape)
            pause()
            return first + torch.from_numpy(np.random.rand(*x.shape))

        return ns.BlackBox(noise)(models.pop(), x)

    models, x = [made(lambda: nn.Linear(3, 2)) for _ in range(3)], inputs(1, 3)
    expected = explain(lambda: None)
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    for attributions in overlapped(explain, explain):
        assert torch.equal(attributions, expected)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert (np.random.get_state()[1] == numpy_state).all()
