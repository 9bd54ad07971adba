"""Opening a model by name or from a file."""

from pathlib import Path

from torch import nn

from nullsight.errors import InputError
from nullsight.models import hub
from nullsight.models.guard import seeded


def load_model(spec: str | Path, *, weights: str | Path | None = None, trust: bool = False) -> nn.Module:
    """Open `timm:NAME`, `hf:NAME` or a folder of either. Image models take pixels in [0, 1]."""
    scheme, _, name = str(spec).partition(":")
    with seeded(0):
        if scheme == "timm":
            return hub.load_timm(name)
        if scheme == "hf":
            return hub.load_transformers(name, trust=trust)
        if Path(spec).is_dir():
            return hub.load_folder(Path(spec), trust=trust)
    raise InputError(f"The model is {str(spec)!r}; expected timm:NAME, hf:NAME or a folder.")
