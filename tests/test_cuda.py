import copy

import pytest
import torch
from zoo import convnet, inputs, relative, small

import nullsight as ns
from nullsight.explainers.registry import NAMES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("name", [name for name in NAMES if name != "grad-cam"])
def test_witnesses_from_the_gpu_replay_on_the_cpu(name):
    model = small(8, 4, 3)
    report = ns.audit(copy.deepcopy(model).cuda(), inputs(40, 8), explainers=[name], epsilon=0.3, goal=ns.Distance())
    assert report.findings[-1].counts["forgeable"] > 0
    assert ns.verify(report, model)


def test_images_are_verified_in_full_precision_and_the_setting_is_restored():
    model, x, before = convnet(8), inputs(4, 3, 12, 12), torch.backends.cudnn.conv.fp32_precision
    result = ns.attack(copy.deepcopy(model).cuda(), x, ns.IntegratedGradients(), ns.Threat(0.1), ns.Distance())
    assert relative(result.clean.cpu(), ns.IntegratedGradients()(model, x)) < 1e-4
    assert (model(result.inputs.cpu()) - model(x)).abs().max() < 1e-4
    assert torch.backends.cudnn.conv.fp32_precision == before
