"""DeepLIFT, Grad-CAM and conductance on models beyond plain ReLU networks, against references written out here."""

import captum.attr as captum
import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from zoo import Custom, inputs, made, relative

import nullsight as ns

pytestmark = pytest.mark.filterwarnings("ignore")

ELEMENTWISE = {
    "prelu": nn.PReLU(),
    "rrelu": nn.RReLU().eval(),
    "hardsigmoid": nn.Hardsigmoid(),
    "softsign": nn.Softsign(),
    "threshold": nn.Threshold(0.3, -1, inplace=True),
    "softshrink": nn.Softshrink(),
    "clamp": lambda z: z.clamp_(min=0),
    "keyword": lambda z: torch.relu(input=z),
    "sine": torch.sin,
    "power": lambda z: 2**z - z**3,
    "swish": lambda z: z * z.sigmoid(),
    "where": lambda z: torch.where(z > 0, z, 0.5 * (z.exp() - 1)),
    "mask": lambda z: z * (z > 0).float(),
    "step": lambda z: (z > 0.2).float(),
    "ratio": lambda z: z / (1 + z.abs()),
    "larger": lambda z: torch.max(z, 0.1 * z),
}


def around(middle, width=6):
    parts = {"middle": middle} if isinstance(middle, nn.Module) else {}
    return made(lambda: Custom(lambda m, x: m.b(middle(m.a(x))), a=nn.Linear(8, 6), b=nn.Linear(width, 3), **parts))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_deeplift_takes_the_chord_of_any_elementwise_function(name):
    function, model = ELEMENTWISE[name], around(ELEMENTWISE[name])
    x, baseline = 6 * inputs(9, 8) - 3, inputs(1, 8, seed=2)
    z, start = model.a(x), model.a(baseline)
    chord = (function(z.clone()) - function(start.clone())) / (z - start)
    expected = (x - baseline) * ((chord * model.b.weight[1]) @ model.a.weight)
    assert relative(ns.DeepLIFT(baseline)(model, x, 1), expected) < 1e-4


def recurrent(kind, read, **options):
    def forward(m, x):
        return m.head(read(*m.rnn(x if m.rnn.batch_first else x.transpose(0, 1))))

    width = 6 * (1 + options.get("bidirectional", False))
    return made(lambda: Custom(forward, rnn=kind(4, 6, **options), head=nn.Linear(width, 3)))


MIXING = {
    "adaptive max": lambda: around(lambda z: F.adaptive_max_pool1d(z[:, None], 3)[:, 0], 3),
    "max and min": lambda: around(lambda z: z.view(-1, 3, 2).max(2).values + z.view(-1, 2, 3).amin(1), 3),
    "maxout": lambda: around(lambda z: torch.maximum(*z.chunk(2, 1)), 3),
    "gate": lambda: around(lambda z: z[:, :3] * z[:, 3:].sigmoid() + F.glu(z), 3),
    "layer norm": lambda: around(nn.LayerNorm(6)),
    "sharp softmax": lambda: around(lambda z: (20 * z).softmax(1)),
    "folded rows": lambda: around(lambda z: z.reshape(-1, 2).tanh().reshape(-1, 6)),
    "lstm": lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), recurrent(nn.LSTM, lambda out, _: out[-1])),
    "transformer": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten(), nn.Linear(8, 3)
    ),
}


@pytest.mark.parametrize("name", MIXING)
def test_deeplift_is_complete_where_features_mix(name):
    model, x, baseline = made(MIXING[name]), 6 * inputs(5, 8) - 3, inputs(1, 8, seed=2)
    target = torch.tensor([0, 1, 2, 1, 0])
    change = (model(x) - model(baseline)).gather(1, target[:, None])[:, 0]
    assert relative(ns.DeepLIFT(baseline)(model, x, target).sum(1), change) < 2e-4


def test_deeplift_of_a_probability_among_several_classes_is_complete():
    model, x = around(nn.ReLU()), 40 * inputs(5, 8) - 20
    change = (model(x).softmax(1) - model(0 * x).softmax(1))[:, 1]
    assert relative(ns.DeepLIFT(output="probability")(model, x, 1).sum(1), change) < 2e-4
    squashed = nn.Sequential(model, nn.Softmax(1))
    assert relative(ns.DeepLIFT()(squashed, x, 1), ns.DeepLIFT()(model, x, 1)) < 1e-6


@pytest.mark.parametrize("middle", [lambda z: z + z.detach().tanh(), lambda z: z.gather(1, z.argsort(1))])
def test_deeplift_refuses_a_model_on_which_it_is_not_complete(middle):
    with pytest.raises(ns.InputError, match="must sum to the change"):
        ns.DeepLIFT()(around(middle), 6 * inputs(5, 8) - 3, 1)


@pytest.mark.parametrize("middle", [nn.MaxPool2d(3, 1, 1), nn.ReLU6(), nn.SiLU(), nn.GELU()], ids=str)
def test_deeplift_of_an_onnx_file_is_that_of_its_source(middle, tmp_path):
    model = made(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), middle, nn.Flatten(), nn.Linear(144, 3)))
    x, explainer = inputs(4, 3, 8, 8), ns.DeepLIFT(inputs(1, 3, 8, 8, seed=2))
    torch.onnx.export(model, (x[:1],), tmp_path / "model.onnx", dynamo=False)
    assert relative(explainer(ns.load_model(tmp_path / "model.onnx"), x, 1), explainer(model, x, 1)) < 1e-3


def grad_cam(model, layer, x, arrange):
    """As pytorch-grad-cam defines it, with `arrange` as its reshape_transform."""
    seen = []
    with model.get_submodule(layer).register_forward_hook(lambda _, args, out: seen.append(out)):
        out = model(x)
    (slope,) = torch.autograd.grad(getattr(out, "logits", out)[:, 1].sum(), seen)
    return (arrange(seen[0]) * arrange(slope).mean((2, 3), keepdim=True)).sum(1, keepdim=True)


def patches(skipped, *grid):
    return lambda tokens: tokens[:, skipped:].unflatten(1, grid).permute(0, 3, 1, 2)


def last_axis(values):
    return values.permute(0, 3, 1, 2)


def timm_model(name, **options):
    import timm

    return timm.create_model(name, num_classes=3, **options)


def torchvision_vit():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(32, 8, 2, 2, 16, 16, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


def torchvision_swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 2, [1, 2], [1, 2], [2, 2], num_classes=3)


def transformers_model(family, **options):
    import transformers

    config = getattr(transformers, f"{family}Config")(image_size=32, num_labels=3, **options)
    return getattr(transformers, f"{family}ForImageClassification")(config)


VIT = {"patch_size": 8, "embed_dim": 12, "depth": 2}
SWIN = {"patch_size": 4, "embed_dim": 2, "depths": (1, 2), "num_heads": (1, 2), "window_size": 2}
BERT = {"patch_size": 8, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
TRANSFORMERS = {
    "timm vit": (lambda: timm_model("vit_tiny_patch16_224", img_size=32, **VIT), "blocks.1.norm1", patches(1, 4, 4)),
    # Sixteen patches and nine other tokens would make a square.
    "timm registers": (
        lambda: timm_model("vit_tiny_patch16_224", img_size=32, reg_tokens=8, **VIT),
        "blocks.1.norm1",
        patches(9, 4, 4),
    ),
    # Both Swins end in four channels over four by four positions.
    "timm swin": (
        lambda: timm_model("swin_tiny_patch4_window7_224", img_size=32, **SWIN),
        "layers.1.blocks.1.norm1",
        last_axis,
    ),
    "torchvision swin": (torchvision_swin, "features.3.1.norm1", last_axis),
    "torchvision vit": (torchvision_vit, "encoder.layers.encoder_layer_1.ln_1", patches(1, 4, 4)),
    "transformers vit": (lambda: transformers_model("ViT", **BERT), "layernorm_before", patches(1, 4, 4)),
    "transformers registers": (lambda: transformers_model("Dinov2WithRegisters", **BERT), "norm1", patches(5, 4, 4)),
    "transformers swin": (lambda: transformers_model("Swin", **SWIN), "layernorm_before", patches(0, 4, 4)),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_grad_cam_of_a_transformer_is_on_the_patch_grid(name):
    build, ending, arrange = TRANSFORMERS[name]
    model, x = made(build), inputs(2, 3, 32, 32)
    layer = [each for each, _ in model.named_modules() if each.endswith(ending)][-1]
    expected = grad_cam(model, layer, x, arrange)
    assert expected.shape == (2, 1, 4, 4)
    for given in (None, layer):
        assert relative(ns.GradCAM(given, relu=False, upsample=False)(model, x, 1), expected) < 1e-4


def test_grad_cam_on_an_oblong_image_and_inside_attention():
    model, x = made(lambda: timm_model("vit_tiny_patch16_224", img_size=(16, 64), **VIT)), inputs(2, 3, 16, 64)
    expected = grad_cam(model, "blocks.1.norm1", x, patches(1, 2, 8))
    assert relative(ns.GradCAM(relu=False, upsample=False)(model, x, 1), expected) < 1e-4
    with pytest.raises(ns.InputError, match="channels over the input's positions"):
        ns.GradCAM("blocks.1.attn.q_norm")(model, x, 1)


@pytest.mark.parametrize(("layer", "arrange"), [("mlp", last_axis), ("norm", last_axis), ("", lambda out: out)])
def test_grad_cam_tells_channels_from_positions_of_the_same_number(layer, arrange):
    model, x = (
        made(lambda: timm_model("convnext_atto", dims=(4, 8, 8, 8), depths=(1, 1, 1, 1), conv_mlp=False)),
        inputs(2, 3, 64, 64),
    )
    layer = f"stages.1.blocks.0.{layer}".rstrip(".")
    assert (
        relative(ns.GradCAM(layer, relu=False, upsample=False)(model, x, 1), grad_cam(model, layer, x, arrange)) < 1e-4
    )


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.Sigmoid()], ids=str)
def test_grad_cam_finds_its_layer_in_front_of_a_final_squashing(last):
    body = made(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AvgPool2d(6), nn.Flatten(), nn.Linear(4, 3)))
    x = inputs(2, 3, 8, 8)
    found = ns.GradCAM(relu=False, upsample=False)(nn.Sequential(*body, last), x, 1)
    assert relative(found, captum.LayerGradCam(body, body[1]).attribute(x, 1)) < 1e-5


def hidden(state):
    return state[0] if isinstance(state, tuple) else state


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("directions", [1, 2])
def test_conductance_at_a_recurrent_layer_whose_state_feeds_the_head(kind, batch_first, directions):
    options = {"batch_first": batch_first, "num_layers": 2, "bidirectional": directions == 2}
    model, x = (
        recurrent(kind, lambda _, state: torch.cat([*hidden(state)[-directions:]], 1), **options),
        inputs(3, 5, 4),
    )
    # The head is linear, so a unit's conductance is its weight times its change.
    ends = [hidden(model.rnn(at if batch_first else at.transpose(0, 1))[1])[-directions:] for at in (x, 0 * x)]
    flow = torch.cat([*(ends[0] - ends[1])], 1) * model.head.weight[1]
    expected = torch.zeros(3, 5, 6 * directions)
    expected[:, -1, :6], expected[:, 0, 6:] = flow[:, :6], flow[:, 6:]
    assert relative(ns.LayerConductance("rnn")(model, x, 1), expected) < 5e-3


def test_tcav_at_a_recurrent_layer_is_the_same_through_its_state_and_its_output():
    readers = lambda out, _: out[-1], lambda _, state: state[0][-1]
    concept, others, x = inputs(20, 5, 4) + torch.eye(4)[0], inputs(200, 5, 4, seed=2), inputs(20, 5, 4, seed=3)
    models = [recurrent(nn.LSTM, read) for read in readers]
    target = int(models[0](x).argmax(1).mode().values)
    by_output, by_state = (ns.tcav(model, x, target, concept, others, layers=["rnn"])["rnn"] for model in models)
    assert by_state.magnitude == pytest.approx(by_output.magnitude)
    assert by_state.magnitude != 0


def test_a_head_that_reads_past_the_layers_output_is_refused():
    x = inputs(3, 5, 4)
    for read in (lambda _, state: state[1][-1], lambda _, state: state[0].sum(0)):
        with pytest.raises(ns.InputError, match="cell state or a lower layer"):
            ns.LayerConductance("rnn")(recurrent(nn.LSTM, read, num_layers=2), x, 1)
    wrapper = Custom(lambda m, at: m.rnn(at.transpose(0, 1)), rnn=nn.GRU(4, 3), drop=nn.Dropout())
    with pytest.raises(ns.InputError, match="batch first"):
        ns.LayerConductance("drop")(Custom(lambda m, at: m.a.drop(m.a(at)[0])[-1], a=wrapper), x, 1)
    wrapper = Custom(lambda m, at: m.rnn(at), rnn=nn.GRU(4, 3, batch_first=True))
    with pytest.raises(ns.InputError, match="several tensors"):
        ns.LayerConductance("a")(Custom(lambda m, at: m.a(at)[1][0], a=wrapper), x, 1)


@pytest.mark.parametrize("kind", ["LinearSVC", "RidgeClassifier"])
def test_a_two_class_margin_model_loads_from_onnx(kind, tmp_path):
    from skl2onnx import to_onnx
    from sklearn import linear_model, svm

    x = np.random.default_rng(0).normal(size=(60, 4)).astype("f4")
    model = getattr(svm if kind == "LinearSVC" else linear_model, kind)().fit(x, x[:, 0] > x[:, 1])
    onnx.save(to_onnx(model, x[:1]), tmp_path / "model.onnx")
    found = ns.Gradient()(ns.load_model(tmp_path / "model.onnx"), x[:2], 1)
    np.testing.assert_allclose(found, np.tile(model.coef_, (2, 1)), rtol=1e-5)
