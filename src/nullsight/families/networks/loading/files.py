"""Opening a network by its name on a hub, or from a folder or an exported file."""

from pathlib import Path

from torch import nn

from nullsight.errors import require
from nullsight.files.factory import require_trust
from nullsight.files.models import archive_members


def load_network(spec: str, trust: bool) -> nn.Module | None:
    from nullsight.families.networks.loading import exported, hub

    if (located := hub.locate(spec, trust=trust)) is not None:
        library, name = located
        return hub.load_timm(name) if library == "timm" else hub.load_transformers(name, trust=trust)
    members = archive_members(path := Path(spec).expanduser())
    if "constants.pkl" in members:
        require_trust(path, "a TorchScript file", trust)
        return exported.load_script(path)
    if members & {"archive_format", "serialized_exported_program.json"}:
        require_trust(path, "a torch.export archive", trust)
        return exported.load_program(path)
    if path.suffix.lower() != ".onnx" or members:
        return None
    for module in ("onnx", "onnxruntime", "onnx2pytorch"):
        require(module)
    from nullsight.families.networks.onnx.conversion import load_onnx

    return load_onnx(path)
