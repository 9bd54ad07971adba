"""Refitting the leaves, judged by a fresh attack on rows that neither the model nor the repair has seen."""

import lightgbm
import pandas as pd
import xgboost
from sklearn.model_selection import train_test_split

import nullsight as ns
from benchmarks.harness import cpu_timed, data_folder, table

ATTACKED = 100


def _tables():
    def read(name):
        frame = pd.read_csv(data_folder() / "tables" / f"{name}.csv", skipinitialspace=True)
        return frame.astype({column: "category" for column in frame if frame[column].dtype.kind == "O"})

    taiwan, adult, german, housing = map(read, ("taiwan_credit", "adult", "german_credit", "california_housing"))
    return {
        "Taiwan credit": (taiwan.drop(columns=["ID", "default"]), taiwan["default"]),
        "Adult": (adult.drop(columns="income"), adult["income"] == ">50K"),
        "Made-up loans": ns.make_loans(20_000, seed=7),
        "German credit": (german.drop(columns="risk"), german["risk"] == 2),
        "California housing": (housing.drop(columns="median_house_value"), housing["median_house_value"] > 200_000),
    }


def _repaired(name, frame, labels):
    train, test, known, truth = train_test_split(frame, labels.astype(int), test_size=0.3, random_state=0)
    size = {"n_estimators": 150, "max_depth": 4, "learning_rate": 0.08}
    model = (
        lightgbm.LGBMClassifier(**size, verbose=-1)
        if name == "Adult"
        else xgboost.XGBClassifier(**size, enable_categorical=True)
    )
    model.fit(train, known)
    goal = ns.ReasonCodes(4)
    repair, seconds = cpu_timed(lambda: ns.attempt_repair(model, train, "tree-shap", goal=goal, rows=ATTACKED))
    line = {"table": name, "CPU s": seconds, "strength": repair.strength, "refusal": repair.refusal}
    if repair.model is None:
        return line
    options = {"reference": train, "goal": goal, "rows": ATTACKED, "scopes": ["any"], "progress": False}
    both = ns.compare({"before": model, "after": repair.model}, test, labels=truth, **options).frame()
    both["faults"] = both["spill-over"] + both["wrong-way"]
    line |= {name: "{:.0%} → {:.0%}".format(*both[name]) for name in ("faults", "forged")}
    return line | {"AUC": "{:.4f} → {:.4f}".format(*both["AUC"]), "letters changed": repair.letters_changed}


def main():
    table(
        f"Repairing trees: up to {ATTACKED} unseen letters",
        (_repaired(name, *data) for name, data in _tables().items()),
    )
