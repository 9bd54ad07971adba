"""The parts of a scikit-learn pipeline.

Steps are recognised by class name, which spares importing most of scikit-learn.
"""

from collections.abc import Sequence
from typing import Any

ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
THRESHOLDED = ("TunedThresholdClassifierCV", "FixedThresholdClassifier")


def sklearn_name(step: Any) -> str:
    """The name of one of scikit-learn's own classes, and else empty: other libraries use the same names."""
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else ""


def is_estimator(subject: Any) -> bool:
    """Whether it predicts through scikit-learn's methods, whichever library it is from."""
    predicts = hasattr(subject, "predict") or hasattr(subject, "predict_proba")
    return hasattr(subject, "get_params") or (predicts and not callable(subject))


def inner_steps(step: Any) -> list[Any] | None:
    """What a pipeline, a search, a threshold or a frozen estimator runs; None for any other step."""
    if sklearn_name(step) in ("FrozenEstimator", *THRESHOLDED):
        return [vars(step).get("estimator_", step.estimator)]
    if hasattr(step, "best_estimator_"):
        return [step.best_estimator_]
    return [part for _, part in step.steps] if hasattr(step, "named_steps") else None


def flatten(step: Any) -> list[Any]:
    """The steps that really run, from inside pipelines, searches, thresholds and frozen estimators."""
    if step is None or isinstance(step, str) or hasattr(step, "fit_resample"):
        return []
    if (inner := inner_steps(step)) is not None:
        return [leaf for part in inner for leaf in flatten(part)]
    return [] if sklearn_name(step) == "FunctionTransformer" and step.func is None else [step]


def branches(step: Any) -> list[tuple[str, Any, list[int]]]:
    """The name, transformer and input columns of each branch of a ColumnTransformer or FeatureUnion."""
    if sklearn_name(step) == "FeatureUnion":
        parts = [(name, branch, list(range(step.n_features_in_))) for name, branch in step.transformer_list]
    else:
        parts = [(name, branch, step._transformer_to_input_indices[name]) for name, branch, _ in step.transformers_]
    return [(name, branch, columns) for name, branch, columns in parts if branch != "drop" and len(columns)]


def imputed_columns(step: Any, count: int) -> list[int]:
    """Which of its `count` columns an imputer keeps: it drops those that were empty."""
    names = list(getattr(step, "feature_names_in_", [f"x{column}" for column in range(count)]))
    return [names.index(name) for name in step.get_feature_names_out(names) if name in names]


def transform(steps: Sequence[Any], table: Any) -> Any:
    """What the estimator after these steps is given."""
    for step in steps:
        table = step.transform(table)
    return table
