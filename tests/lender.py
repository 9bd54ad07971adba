"""A small table of applicants, with blanks, categories and whole numbers, and models of it."""

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS = ["income", "debt", "age", "years"]


def applicants(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "income": rng.normal(50, 12, rows),
            "job": rng.choice(["clerk", "cook", "nurse"], rows).astype(object),
            "debt": rng.normal(20, 6, rows),
            "age": rng.integers(20, 70, rows),
            "home": pd.Categorical(rng.choice(["own", "rent"], rows)),
            "years": rng.normal(8, 3, rows),
            "note": [f"file {row}" for row in range(rows)],
        },
        index=[f"A{row}" for row in range(rows)],
    )
    risk = (table.debt - 20) / 6 - (table.income - 50) / 12 - (table.years - 8) / 4 - (table.age - 45) / 20
    declined = (risk + (table.job == "cook") + rng.normal(0, 0.7, rows) > 0.5).astype(int)
    table.loc[rng.random(rows) < 0.15, "debt"] = np.nan
    table.loc[rng.random(rows) < 0.1, "job"] = np.nan
    return table, declined


def pipeline(final, *middle):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    words = make_pipeline(SimpleImputer(strategy="constant", fill_value="?"), OneHotEncoder(handle_unknown="ignore"))
    steps = ColumnTransformer([("numbers", numbers, NUMBERS), ("words", words, ["job", "home"])], sparse_threshold=0)
    return make_pipeline(steps, *middle, final)


def changes(before, after):
    """Which cells differ, with two blanks the same."""
    return ~((before.astype(object) == after.astype(object)) | (before.isna() & after.isna()))
