"""timm and Hugging Face models, by name or from a folder, with their own preprocessing."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.task import Kind
from nullsight.errors import InputError, require, suggest
from nullsight.families.networks.loading.pixels import Normalised, Preprocess, split_preprocessing
from nullsight.families.networks.outputs import PROBLEMS
from nullsight.files.models import local_path


def locate(spec: str, *, trust: bool) -> tuple[Literal["timm", "transformers"], str] | None:
    """The library of a named model or a saved folder, and its name there; None for a file."""
    if (folder := local_path(spec)) is None:
        scheme, _, name = spec.partition(":")
        return "timm" if scheme == "timm" or name.startswith("timm/") else "transformers", name
    if not folder.is_dir():
        return None
    if not (folder / "config.json").is_file():
        raise InputError(
            f"The folder {folder} has no config.json; expected a saved timm or Hugging Face model. For a model in one "
            "file, name that file."
        )
    if not trust and not any(folder.glob("*.safetensors")):
        raise InputError(
            f"The folder {folder} has no .safetensors weights, and other weight files are pickles, which can run "
            "code. Save the weights as safetensors or, if you trust the folder, pass --trust (trust=True)."
        )
    if "architecture" in json.loads((folder / "config.json").read_bytes()):
        return "timm", f"local-dir:{folder.resolve()}"
    return "transformers", str(folder)


def load_timm(name: str) -> Adapted:
    """A pretrained timm model, by architecture (`resnet18.a1_in1k`) or by repository (`owner/name`)."""
    timm = require("timm")
    if ":" not in name and "/" in name:
        name = f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model called {name!r}. {suggest(name, timm.list_pretrained())}")
    body = timm.create_model(name, pretrained=True)
    for module in body.modules():
        # Fused attention has no second derivative, and attacks on gradients need one.
        if getattr(module, "fused_attn", False):
            module.fused_attn = False
    config = timm.data.resolve_model_data_config(body)
    return _assemble(
        body,
        timm.data.create_transform(**config),
        channels=config["input_size"][0],
        class_names=_timm_classes(timm, body),
        task="classification" if body.num_classes else "regression",
    )


def _timm_classes(timm: Any, body: Any) -> list[str] | None:
    if names := body.pretrained_cfg.get("label_names"):
        descriptions = body.pretrained_cfg.get("label_descriptions") or {}
        return [descriptions.get(name, name) for name in names]
    if subset := timm.data.infer_imagenet_subset(body):
        info = timm.data.ImageNetInfo(subset)
        return [info.index_to_description(index) for index in range(info.num_classes())]
    return None


@dataclass(frozen=True)
class _Processor:
    processor: Any

    def __call__(self, image: Image.Image) -> Tensor:
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0].float()


def load_transformers(name: str, *, trust: bool) -> Adapted:
    """A classifier of images. A backbone without a head gives its pooled features."""
    library = require("transformers")
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    kind = (config.architectures or [type(config).__name__])[0]
    classifier = "ForImageClassification" in kind
    if not classifier and not (kind.endswith("Model") and hasattr(config, "num_channels")):
        raise InputError(f"{name} is a {kind}; expected an image classifier. Wrap it in a module that returns logits.")
    # Fused attention has no second derivative.
    maker = library.AutoModelForImageClassification if classifier else library.AutoModel
    body = load_weighted(maker, name, trust=trust, attn_implementation="eager")
    return _assemble(
        body,
        _Processor(library.AutoImageProcessor.from_pretrained(name, trust_remote_code=trust)),
        channels=getattr(config, "num_channels", 3),
        class_names=[config.id2label[index] for index in range(config.num_labels)] if classifier else None,
        task=PROBLEMS.get(config.problem_type, "classification") if classifier else "regression",
        features=not classifier,
    )


def load_weighted(maker: Any, name: str, *, trust: bool, **options: Any) -> nn.Module:
    safe = {"trust_remote_code": trust, "use_safetensors": None if trust else True}
    body, loading = maker.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **safe, **options)
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name} has no weights for {', '.join(missing[:4])}, which would be random. Save it whole.")
    return body


def _assemble(
    body: nn.Module,
    preprocess: Preprocess,
    *,
    channels: int,
    class_names: list[str] | None,
    task: Kind,
    features: bool = False,
) -> Adapted:
    prepare, pixels = split_preprocessing(preprocess, channels=channels)
    folded = Normalised(body, prepare.scale, prepare.shift, flip=prepare.flip, features=features)
    model = Adapted(folded, task=task, class_names=class_names, input_shape=pixels.shape, prepare=prepare).eval()
    with torch.no_grad():
        # A processor that does not fit its model fails here, under the model's name, and not in the audit.
        model(pixels[None])
    return model
