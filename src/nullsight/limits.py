"""The largest files that nullsight opens. Each limit is checked before the content is read."""

import zipfile
from pathlib import Path

from nullsight.errors import InputError

MODEL_BYTES = 8 * 2**30
DATA_BYTES = 2 * 2**30
IMAGE_PIXELS = 64_000_000
COLUMNS = 10_000
TEXT_CHARACTERS = 50_000
# Nodes times the outputs of a leaf: ten times a forest of 100 unpruned trees on 20,000 rows, which takes 100 MB.
TREE_VALUES = 12_000_000


def check_file(path: Path, limit: int) -> None:
    """Refuse a path that is missing, is no ordinary file, is empty or is over `limit` bytes."""
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Save or copy it again.")
    check_size(path, path.stat().st_size, limit)


def check_size(path: Path, size: int, limit: int) -> None:
    """Refuse a file whose content, packed or unpacked, is over `limit` bytes."""
    if size > limit:
        raise InputError(
            f"{path} holds {size / 2**30:.1f} GiB; the limit is {limit / 2**30:g} GiB. Pass a smaller file, such as a "
            "sample of the rows, or load it yourself and call ns.audit."
        )


def check_archive(path: Path, limit: int) -> list[str]:
    """Refuse a zip archive that unpacks to over `limit` bytes, and give its members' names."""
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()), limit)
        return archive.namelist()


def check_trees(values: int) -> None:
    """Refuse an ensemble that is too large, by its nodes times the outputs of a leaf."""
    if values > TREE_VALUES:
        raise InputError(
            f"The model's trees hold {values:,} values (nodes times the outputs of a leaf); the limit is "
            f"{TREE_VALUES:,}. Audit a model with fewer or shallower trees."
        )


def check_columns(path: Path, count: int) -> None:
    """Refuse a table that is too wide."""
    if count > COLUMNS:
        raise InputError(
            f"{path} has {count:,} columns; the limit is {COLUMNS:,}. Put one input in each row, or save a .npy file."
        )
