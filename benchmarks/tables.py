"""The four public tables, and a pipeline that takes any of them."""

from functools import cache

import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.harness import data_folder

LABELS = {
    "german_credit": "risk",
    "adult": "income",
    "taiwan_credit": "default",
    "california_housing": "median_house_value",
}


@cache
def public_table(name):
    """Shuffled features, with blanks as NaN, and the label: 0 or 1, or a house's value."""
    table = pd.read_csv(data_folder() / "tables" / f"{name}.csv", skipinitialspace=True, na_values="?")
    table = table.drop(columns="ID", errors="ignore").sample(frac=1, random_state=0)
    label = table.pop(LABELS[name])
    return table, label if label.nunique() > 2 else (label == label.max()).astype(int)


def mixed_pipeline(table, *steps):
    numbers = list(table.select_dtypes("number"))
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    parts = [
        ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        ("categories", encoder, [name for name in table if name not in numbers]),
    ]
    return make_pipeline(ColumnTransformer(parts), *steps)
