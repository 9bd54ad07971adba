"""Numbers as people write them: decimal commas, grouped thousands, currency signs and marks for missing values."""

import re
import unicodedata
from typing import Any

import pandas as pd

_MISSING = frozenset(
    {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "\\n"}
)
_CURRENCY = "[$€£¥₹]"
# In order: Excel's two ways to force text, currency, accountants' negatives, and spaces between thousands.
_TIDYING = (
    ('^="(.*)"$', r"\1"),
    ("^'", ""),
    (f"{_CURRENCY} ?| ?{_CURRENCY}", ""),
    ("^[−–]", "-"),
    (r"^\(([\d.,]+)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
    (r"[ '’](\d{3})", r"\1"),
)


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:[{group}][0-9]{{2}})*[{group}][0-9]{{3}})+)"
    return re.compile(rf"[+-]?(?:(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?|[iI]nf(?:inity)?)")


# What a number looks like, for each decimal mark.
_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_missing(cell: Any) -> bool:
    """Whether a cell is empty, or holds a usual mark for a missing number."""
    return cell.strip().lower() in _MISSING if isinstance(cell, str) else bool(pd.isna(cell))


def readings(cell: Any) -> dict[str, float]:
    """A cell's value under each decimal mark that makes it a number: none for text, and both for 12 or 1.234."""
    if not isinstance(cell, str):
        return dict.fromkeys(_PATTERNS, float(cell)) if pd.api.types.is_number(cell) and not pd.isna(cell) else {}
    if not re.fullmatch(r"-?[0-9.,]+", cell):
        # Wide digits and narrow spaces become plain ones, but a superscript is no digit.
        cell = cell.strip() if re.search("[²³¹⁰-⁹]", cell) else unicodedata.normalize("NFKC", cell).strip()
        for pattern, replacement in _TIDYING:
            cell = re.sub(pattern, replacement, cell)
    return {
        mark: float(cell.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(cell)
    }


def is_word(cell: Any) -> bool:
    """Whether a cell holds something that is neither a number nor a mark for a missing one."""
    return not is_missing(cell) and not readings(cell)
