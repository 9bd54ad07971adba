"""Numbers as people write them: decimal commas, grouped thousands, currency signs and marks for missing values."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

MISSING = frozenset(
    {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "\\n"}
)
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_CURRENCY = "[$€£¥₹]"
# In order: Excel's two ways to force text, currency, accountants' negatives, and spaces between thousands.
_TIDYING = (
    ('^="(.*)"$', r"\1"),
    ("^'", ""),
    (f"{_CURRENCY}[ \xa0]?|[ \xa0]?{_CURRENCY}", ""),
    ("^[−–]", "-"),
    (r"^\(([\d.,]+)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
    ("[ \xa0\u202f\u2009'’](\\d{3})", r"\1"),
)


def _pattern(mark: str, group: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:[{group}][0-9]{{2}})*[{group}][0-9]{{3}})+)"
    return rf"[+-]?(?:(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?|[iI]nf(?:inity)?)"


# What a number looks like, for each decimal mark.
_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_missing(cell: Any) -> bool:
    """Whether a cell is empty, or holds a usual mark for a missing number."""
    return cell.strip().lower() in MISSING if isinstance(cell, str) else bool(pd.isna(cell))


def readings(cell: Any) -> set[str]:
    """The decimal marks under which a cell is a number: none for text, and both for 12 or 1.234."""
    if not isinstance(cell, str):
        return set(_PATTERNS) if pd.api.types.is_number(cell) and not pd.isna(cell) else set()
    cell = cell.strip().translate(_FULL_WIDTH)
    if not re.fullmatch(r"[-\d.,]*\d", cell):
        for pattern, replacement in _TIDYING:
            cell = re.sub(pattern, replacement, cell)
    return {mark for mark, pattern in _PATTERNS.items() if re.fullmatch(pattern, cell)}


def marks_shown(cells: Iterable[Any]) -> set[str]:
    """The decimal marks that some cell proves, as 0,5 and 1.234,5 prove a comma."""
    return {mark for found in map(readings, cells) if len(found) == 1 for mark in found}


def tidy(cells: pd.Series) -> pd.Series:
    """Text cells without the signs and spaces that surround a number."""
    cells = cells.astype("string").str.strip()
    if cells.str.contains("[\uff01-\uff5e]").any():
        cells = cells.str.translate(_FULL_WIDTH)
    for pattern, replacement in _TIDYING:
        cells = cells.str.replace(pattern, replacement, regex=True)
    return cells


def fits(cells: pd.Series) -> pd.DataFrame:
    """For tidy cells, and each decimal mark, whether the cell is a number."""
    return pd.DataFrame({mark: cells.str.fullmatch(pattern).astype(bool) for mark, pattern in _PATTERNS.items()})


def parse(cells: pd.Series, mark: str) -> pd.Series:
    """Tidy cells that fit `mark`, as floats."""
    return cells.str.replace("," if mark == "." else ".", "").str.replace(",", ".").astype(float)
