"""Reading folders of images as people have them."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from nullsight import limits
from nullsight.core.sources import OnDemand
from nullsight.errors import InputError

Size = int | Sequence[int]

# Pillow also opens formats that start other programs, such as EPS, whatever the file is called.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".avif",
    ".jp2",
}
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
# ImageNet's size, for a folder in which no size has a majority.
_USUAL_SIZE = (224, 224)


def list_files(folder: str | Path) -> tuple[list[Path], list[Path]]:
    """The images under a folder and the other files there, in name order, without hidden and system files."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}. Check the path.")
    files = sorted(_walk(folder, frozenset()))
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    others = [path for path in files if path.suffix.lower() not in SUFFIXES]
    if not images:
        contents = f"only {len(others)} other files, such as {others[0].name}" if others else "it is empty"
        raise InputError(f"The folder {folder} has no images ({contents}). Put JPEG or PNG files in it.")
    return images, others


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    # Data sets are often assembled from links, so links are followed, though not in circles.
    if folder.resolve() in above:
        return
    for path in folder.iterdir():
        if not path.name.startswith(".") and path.name.lower() not in _SYSTEM_FILES:
            yield from _walk(path, above | {folder.resolve()}) if path.is_dir() else [path]


def list_images(folder: str | Path) -> list[Path]:
    """The images in a folder and its subfolders, in name order."""
    return list_files(folder)[0]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    limits.check_file(path, limits.DATA_BYTES)
    too_large = InputError(f"The image {path} is over the limit of {limits.IMAGE_PIXELS:,} pixels. Scale it down.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"The image {path} cannot be read ({error}). Replace or remove it.") from error


def _as_seen(path: Path) -> Image.Image:
    """The image as a viewer shows it: upright, 8-bit RGB, on white where it is transparent."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            # Pillow's own conversion clips these at 255, which turns a 16-bit image white.
            values = np.asarray(image) / (1 if image.mode == "F" else 65535)
            if not in_unit_range(values):
                raise InputError(f"The image {path} has pixels on an unknown scale. Save it with 8 or 16 bits.")
            image = Image.fromarray((values * 255).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def common_size(paths: Sequence[Path]) -> tuple[int, int]:
    """The (height, width) that most of the images have, or else 224 × 224. Only headers are read."""
    sizes: Counter[tuple[int, int]] = Counter()
    for path in paths[:: len(paths) // 256 + 1]:
        with _opened(path) as image:
            turned = image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
            sizes[image.size if turned else (image.height, image.width)] += 1
    size, count = sizes.most_common(1)[0]
    return size if 2 * count > sizes.total() else _USUAL_SIZE


def read_images(
    folder_or_paths: str | Path | Iterable[str | Path],
    *,
    prepare: Callable[[Image.Image], Tensor] | None = None,
    size: Size | None = None,
    channels: int = 3,
) -> Tensor:
    """[images, channels, height, width] in [0, 1], on the grid of 1/255.

    `prepare` is a model's own resizing, and overrides the rest. Without it, images are scaled and cropped about their
    centre to `size`: a side, (height, width), a model's (channels, height, width), or by default `common_size`.
    """
    if isinstance(folder_or_paths, str | Path):
        paths = [Path(folder_or_paths)] if Path(folder_or_paths).is_file() else list_images(folder_or_paths)
    else:
        paths = [Path(path) for path in folder_or_paths]
    if not paths:
        raise InputError("The list of images is empty. Pass at least one.")
    if prepare is None:
        shape = (size, size) if isinstance(size, int) else tuple(size or common_size(paths))
        prepare = _ScaleAndCrop(*(channels, *shape)[-3:])
    first = prepare(_as_seen(paths[0]))
    batch = first.new_empty(len(paths), *first.shape)
    for index, path in enumerate(paths):
        pixels = prepare(_as_seen(path)) if index else first
        if pixels.shape != first.shape:
            raise InputError(
                f"The model's preprocessing makes {path} {tuple(pixels.shape)} but {paths[0]} {tuple(first.shape)}. "
                "Crop the images to one shape."
            )
        batch[index] = pixels
    return batch


@dataclass(frozen=True)
class _ScaleAndCrop:
    channels: int
    height: int
    width: int

    def __call__(self, image: Image.Image) -> Tensor:
        if self.channels not in (1, 3):
            raise InputError(f"The model takes {self.channels} channels first; images have 1 or 3. Pass a .npy file.")
        image = ImageOps.fit(image.convert("L") if self.channels == 1 else image, (self.width, self.height))
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


@dataclass(frozen=True)
class ImageFiles(OnDemand):
    """Images that are read only when indexed: `files[[0, 7]]` is a batch of two, and `files[0]` is one image."""

    paths: tuple[Path, ...]
    prepare: Callable[[Image.Image], Tensor] | None = None
    size: Size | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray | Tensor) -> Tensor:
        picked = np.arange(len(self))[index.numpy() if isinstance(index, Tensor) else index]
        batch = read_images(
            [self.paths[position] for position in np.ravel(picked)], prepare=self.prepare, size=self.size
        )
        return batch if np.ndim(picked) else batch[0]

    def content(self, index: int) -> bytes:
        return self.paths[index].read_bytes()


def in_unit_range(values: Tensor | np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def to_levels(pictures: Tensor) -> Tensor:
    """[0, 1] -> 8-bit grey levels, on the CPU."""
    return (pictures.detach().float() * 255).round().clamp(0, 255).to("cpu", torch.uint8)
