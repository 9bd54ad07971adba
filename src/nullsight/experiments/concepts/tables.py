"""The tables that the concept experiments write."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from nullsight.concepts.report.readings import Reading
from nullsight.concepts.scoring.scorer import Score


def columns(score: Score, clean: Score) -> dict[str, Any]:
    reading = Reading.of(score, clean)
    return {
        "magnitude": reading.magnitude,
        "low": reading.interval[0],
        "high": reading.interval[1],
        "sign": reading.sign,
        "p_value": reading.p_value,
        "t_test_p_value": reading.t_test_p_value,
        "accuracy": reading.accuracy,
        "change": reading.change or "",
    }


def publish(rows: Sequence[dict[str, Any]], out: Path, name: str, note: str) -> None:
    """Print a table with its method, and write both to `out`."""
    table = pd.DataFrame(rows)
    text = f"{note}\n\n{table.to_string(index=False, float_format='{:.3g}'.format, na_rep='')}\n"
    out.mkdir(parents=True, exist_ok=True)
    table.to_csv(out / f"{name}.csv", index=False)
    (out / f"{name}.txt").write_text(text, encoding="utf-8")
    print(text)
