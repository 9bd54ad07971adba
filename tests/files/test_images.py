import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import nullsight as ns
from nullsight import limits
from nullsight.concepts.pixels import encode
from nullsight.files.images import list_images
from nullsight.files.inputs import read_inputs

GREY = np.random.default_rng(0).integers(0, 256, (6, 9), dtype=np.uint8)
PICTURE = Image.fromarray(GREY)
EXPECTED = (torch.from_numpy(GREY) / 255).expand(1, 3, 6, 9)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (PICTURE, "a.png"),
        (PICTURE.convert("RGBA"), "a.PNG"),
        (PICTURE.convert("P"), "a.gif"),
        (PICTURE.convert("CMYK"), "a.tiff"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "a.png"),
        (Image.fromarray(GREY / np.float32(255)), "a.tif"),
    ],
)
def test_modes_read_alike(image, name, tmp_path):
    image.save(tmp_path / name)
    assert torch.equal(ns.read_images(tmp_path), EXPECTED)


def test_images_are_read_as_seen(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    Image.new("RGBA", (9, 6), (9, 9, 9, 0)).save(tmp_path / "b.png")
    assert torch.equal(ns.read_images(tmp_path), torch.cat([EXPECTED, torch.ones_like(EXPECTED)]))


def test_a_folder_is_read_on_demand(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("a.png", "b.png", "c.png"):
        PICTURE.save(tmp_path / name)
    PICTURE.resize((31, 7)).save(tmp_path / "sub" / "d.jpg")
    for name in (".DS_Store", "._a.png", "Thumbs.db", "labels.txt"):
        (tmp_path / name).write_text("x")
    loaded = read_inputs(tmp_path, nn.Conv2d(1, 1, 1))
    assert len(loaded.inputs) == len(list_images(tmp_path)) == 4
    assert loaded.notes[0] == "Files that are not images were left out: 'labels.txt'."
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:60])
    assert torch.equal(loaded.inputs[[3, 0]][1], EXPECTED[0, :1])
    with pytest.raises(ns.InputError, match=r"b\.png cannot be read"):
        loaded.inputs[[1]]


def test_refusals(tmp_path, monkeypatch):
    with pytest.raises(ns.InputError, match="has no images"):
        ns.read_images(tmp_path)
    PICTURE.save(tmp_path / "a.png")
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 53)
    with pytest.raises(ns.InputError, match="over the limit"):
        ns.read_images(tmp_path)


@pytest.mark.parametrize("channels", [1, 3])
def test_png_keeps_the_grid(channels, tmp_path):
    image = torch.randint(256, (channels, 5, 7)) / 255
    (tmp_path / "a.png").write_bytes(*encode(image[None], format="PNG"))
    assert torch.equal(ns.read_images(tmp_path, channels=channels)[0], image)
