"""Made-up loan applications, so that the manual's examples need no download."""

import numpy as np
import pandas as pd


def make_loans(rows: int = 5000, *, seed: int = 0) -> tuple[pd.DataFrame, pd.Series]:
    """A table of made-up applicants, and whether each defaulted (about a fifth did). It describes no real people.

    It has whole numbers, a column of categories (`home`) and one with blanks (`years_employed`).
    """
    rng = np.random.default_rng(seed)
    age = rng.integers(21, 71, rows)
    income = rng.lognormal(10.7, 0.4, rows)
    table = pd.DataFrame(
        {
            "income": income.round().astype(int),
            "loan": (income * rng.lognormal(-1.2, 0.5, rows)).round().astype(int),
            "debt_ratio": rng.beta(3, 7, rows).round(3),
            "card_use": rng.beta(2, 3, rows).round(3),
            "late_payments": rng.poisson(0.7, rows),
            "inquiries": rng.poisson(1.2, rows),
            "years_employed": ((age - 18) * rng.beta(1.5, 4, rows)).round(1),
            "age": age,
            "home": pd.Categorical(rng.choice(["mortgage", "own", "rent"], rows, p=[0.4, 0.2, 0.4])),
        },
        index=[f"A{row:04}" for row in range(rows)],
    )
    log_odds = (
        1.5 * table["loan"] / table["income"]
        - 0.8 * np.log(table["income"] / 45_000)
        + 3.5 * table["debt_ratio"]
        + 2.5 * table["card_use"]
        + 0.8 * table["late_payments"]
        + 0.35 * table["inquiries"]
        - 0.06 * table["years_employed"]
        + 0.7 * (table["home"] == "rent")
        - 5.2
    )
    defaulted = (log_odds + rng.logistic(size=rows) > 0).astype(int).rename("defaulted")
    table.loc[rng.random(rows) < 0.05, "years_employed"] = np.nan
    return table, defaulted
