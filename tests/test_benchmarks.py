"""The benchmarks take hours, so only their imports are checked."""

import importlib
import pkgutil
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_benchmark_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    names = [each.name for each in pkgutil.iter_modules([ROOT / "benchmarks"]) if each.name != "__main__"]
    parts = [name for name in names if hasattr(importlib.import_module(f"benchmarks.{name}"), "main")]
    listed = (ROOT / "benchmarks" / "__main__.py").read_text()
    assert parts
    assert not [name for name in parts if f'"{name}"' not in listed]
