"""Families are imported only when they are needed, and text, graphs and trees can each be left out."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys

from sklearn.neighbors import KNeighborsClassifier

import nullsight as ns
from nullsight import registry

table, defaulted = ns.make_loans(60)
table = table[["income", "loan", "age"]]
model = KNeighborsClassifier().fit(table, defaulted)
ns.Occlusion()(model, table)
assert not [name for name in sys.modules if name.startswith(("nullsight.families.text", "nullsight.families.graphs"))]

for name in ("text", "graphs", "trees"):
    del registry.FAMILIES[name]
    sys.modules[f"nullsight.families.{name}"] = None
report = ns.audit(model, table, explainers="occlusion", rows=4, sweep=False, progress=False)
report.save("report")
assert ns.verify("report", model, inputs=table)
"""


@pytest.mark.slow
def test_a_table_is_audited_without_the_other_families(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
