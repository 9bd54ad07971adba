import pickle

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import nullsight as ns
from nullsight.families.networks.passes.layers import find_layer

pytestmark = pytest.mark.filterwarnings("ignore")

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), dtype=np.uint8))
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "intermediate_size": 8}


def assert_same(folder, expected):
    model = pickle.loads(pickle.dumps(ns.load_model(folder)))
    x = model.prepare(PHOTO)[None].requires_grad_()
    assert x.shape[1:] == model.input_shape
    assert 0 <= x.min() < x.max() <= 1
    torch.testing.assert_close(model(x), expected, atol=1e-5, rtol=1e-4)
    (gradient,) = torch.autograd.grad(model(x)[0, 0], x, create_graph=True)
    assert torch.autograd.grad(gradient.square().sum(), x)[0].abs().max() > 0
    return model


def test_a_timm_folder(tmp_path):
    arguments = {"img_size": 32, "depth": 1, "embed_dim": 12}
    net = timm.create_model("test_vit", num_classes=2, pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **arguments)
    timm.models.save_for_hf(net, tmp_path, {"label_names": ["cat", "dog"]}, arguments, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    model = assert_same(tmp_path, net.eval()(transform(PHOTO)[None]))
    assert model.class_names == ("cat", "dog")
    assert find_layer(model, "blocks.0").attn.num_heads == net.blocks[0].attn.num_heads


@pytest.mark.parametrize(
    ("processor", "options"),
    [
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}, "image_mean": [0.2, 0.4, 0.7]}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_a_transformers_folder(processor, options, tmp_path):
    net = transformers.ViTForImageClassification(transformers.ViTConfig(id2label={0: "cat", 1: "dog"}, **VIT)).eval()
    processor = getattr(transformers, processor)(**options)
    net.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert assert_same(tmp_path, net(**processor(PHOTO, return_tensors="pt")).logits).class_names == ("cat", "dog")


def test_a_backbone_gets_no_random_head(tmp_path):
    net = transformers.ViTModel(transformers.ViTConfig(**VIT)).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    net.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert assert_same(tmp_path, net(**processor(PHOTO, return_tensors="pt")).pooler_output).task == "regression"


def test_refusals(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ns.InputError, match="--trust"):
        ns.load_model(tmp_path)
    with pytest.raises(ns.InputError, match="expected a sequence classifier"):
        ns.load_model(f"hf:{tmp_path}", trust=True)
    with pytest.raises(ns.InputError, match="Did you mean"):
        ns.load_model("timm:resnet81.a1_in1k")
