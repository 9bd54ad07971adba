"""The parts of a scikit-learn pipeline.

Steps are recognised by class name, which spares importing most of scikit-learn.
"""

from collections.abc import Sequence
from typing import Any

ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
THRESHOLDED = ("TunedThresholdClassifierCV", "FixedThresholdClassifier")


def flatten(step: Any) -> list[Any]:
    """The steps that really run, from inside pipelines, searches, thresholds and frozen estimators."""
    if step is None or isinstance(step, str) or hasattr(step, "fit_resample"):
        return []
    if type(step).__name__ == "FrozenEstimator":
        return flatten(step.estimator)
    if type(step).__name__ in THRESHOLDED:
        return flatten(getattr(step, "estimator_", step.estimator))
    if hasattr(step, "best_estimator_"):
        return flatten(step.best_estimator_)
    if hasattr(step, "steps"):
        return [inner for _, each in step.steps for inner in flatten(each)]
    return [] if type(step).__name__ == "FunctionTransformer" and step.func is None else [step]


def branches(step: Any) -> list[tuple[str, Any, list[int]]]:
    """The name, transformer and input columns of each branch of a ColumnTransformer or FeatureUnion."""
    if type(step).__name__ == "FeatureUnion":
        found = [(name, each, list(range(step.n_features_in_))) for name, each in step.transformer_list]
    else:
        found = [(name, each, step._transformer_to_input_indices[name]) for name, each, _ in step.transformers_]
    return [(name, each, columns) for name, each, columns in found if each != "drop" and len(columns)]


def imputed_columns(step: Any, count: int) -> list[int]:
    """Which of its `count` columns an imputer keeps: it drops those that were empty."""
    names = list(getattr(step, "feature_names_in_", [f"x{column}" for column in range(count)]))
    return [names.index(name) for name in step.get_feature_names_out(names) if name in names]


def transform(steps: Sequence[Any], table: Any) -> Any:
    """What the estimator after these steps is given."""
    for step in steps:
        table = step.transform(table)
    return table
