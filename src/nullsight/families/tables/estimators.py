"""What a fitted estimator says of its columns, categories, classes and cut-off.

Steps are recognised by class name, which spares importing most of scikit-learn.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.task import Kind
from nullsight.errors import InputError
from nullsight.families.tables.pipelines import (
    ENCODERS,
    THRESHOLDED,
    branches,
    flatten,
    imputed_columns,
    inner_steps,
    sklearn_name,
)

IMPUTERS = ("SimpleImputer", "KNNImputer", "IterativeImputer")

# For each column between two steps: which of the user's columns it still is, or None once it has been changed.
Origins = Sequence[int | None]


def readers(steps: Sequence[Any], origins: Origins) -> Iterator[tuple[Any, Origins]]:
    """Each step that reads some of the user's columns as they are, but for imputing, and which columns those are."""
    for step in steps:
        name = sklearn_name(step)
        if name in ("ColumnTransformer", "FeatureUnion"):
            for _, transformer, columns in branches(step):
                yield from readers(flatten(transformer), [origins[column] for column in columns])
            return
        yield step, origins
        if name in IMPUTERS:
            kept = [origins[column] for column in imputed_columns(step, len(origins))]
            origins = [*kept, *[None] * len(getattr(step.indicator_, "features_", ()))]
        elif name and hasattr(step, "get_support"):
            origins = [origins[column] for column in step.get_support(indices=True)]
        else:
            for inner in _members(step) if name else ():
                yield from readers(flatten(inner), origins)
            return


def describe_estimator(estimator: Any) -> Adapted:
    """Columns that a first ColumnTransformer drops by name are not among the inputs."""
    steps = flatten(estimator) or [estimator]
    first, final = steps[0], steps[-1]
    _check_fitted(final)
    columns = getattr(first, "feature_names_in_", None)
    columns = None if columns is None else np.asarray(columns, object).tolist()
    width = getattr(first, "n_features_in_", None) if columns is None else len(columns)
    levels = _known_levels(steps, width) if width else {}
    used = list(range(width or 0))
    if columns is not None and sklearn_name(first) == "ColumnTransformer":
        used = sorted({column for *_, chosen in branches(first) for column in chosen})
    names = [f"x{column}" for column in used] if columns is None and levels else columns
    task = _task(final)
    classes = getattr(final, "classes_", None) if task == "classification" else None
    return Adapted(
        None,
        original=estimator,
        task=task,
        link=None if task == "regression" or hasattr(estimator, "predict_proba") else "margins",
        **own_threshold(estimator),
        class_names=classes,
        feature_names=None if names is None else [names[column] for column in used],
        columns=(range(width) if width else None) if columns is None else columns,
        categories={names[column]: categories for column, categories in sorted(levels.items())}
        if names is not None
        else {},
        input_shape=[len(used)] if width else None,
    ).eval()


def scaler_statistics(estimator: Any, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The centre and spread that each of the user's columns had in training, where a scaler remembers; else zeros."""
    steps = flatten(estimator)
    width = max(width, getattr(steps[0], "n_features_in_", 0))
    centre, spread = np.zeros(width), np.zeros(width)
    for step, origins in readers(steps, range(width)):
        match sklearn_name(step):
            case "StandardScaler" if step.var_ is not None:
                moments = step.mean_, np.sqrt(step.var_)
            case "RobustScaler" if step.center_ is not None and step.scale_ is not None:
                moments = step.center_, step.scale_ * (step.scale_ != 1)
            case "MinMaxScaler":
                # A skewed column's rows lie at one end of its range, and a long tail makes the range wide.
                moments = (step.data_min_ + step.data_max_) / 2, step.data_range_ / 5
            case _:
                continue
        for origin, middle, size in zip(origins, *moments, strict=True):
            if origin is not None:
                centre[origin], spread[origin] = middle, size
    return centre, spread


def _members(step: Any) -> list[Any]:
    """The fitted estimators that a wrapper hands its own input to."""
    if hasattr(step, "calibrated_classifiers_"):
        return [calibrated.estimator for calibrated in step.calibrated_classifiers_]
    if hasattr(step, "named_estimators_"):
        return list(step.estimators_)
    return [step.regressor_] if hasattr(step, "regressor_") else []


def _known_levels(steps: Sequence[Any], width: int) -> dict[int, list[Any]]:
    levels: dict[int, dict[Any, None]] = {}
    invented: dict[int | None, Any] = {}
    for step, origins in readers(steps, range(width)):
        if sklearn_name(step) == "SimpleImputer" and step.strategy == "constant":
            invented |= dict(zip(origins, step.statistics_, strict=True))
        for origin, values in zip(origins, step.categories_ if sklearn_name(step) in ENCODERS else (), strict=False):
            if origin is not None:
                # Neither a blank nor an imputer's word for one is a category that a row can hold.
                real = (
                    level for level in values.tolist() if level == level and level not in (None, invented.get(origin))
                )
                levels.setdefault(origin, {}).update(dict.fromkeys(real))
    return {column: list(categories) for column, categories in levels.items()}


def _check_fitted(final: Any) -> None:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    name = type(final).__name__
    if hasattr(final, "param_grid") or hasattr(final, "param_distributions"):
        raise InputError(f"The {name} holds no fitted best estimator. Fit it with refit=True.")
    if not hasattr(final, "predict") and not hasattr(final, "predict_proba"):
        raise InputError(f"The model ends in a {name}, which predicts nothing. Pass the whole pipeline.")
    # scikit-learn goes by attributes that end in an underscore, which other libraries' estimators need not have.
    fitted = final.is_fitted() if callable(getattr(final, "is_fitted", None)) else True
    try:
        if sklearn_name(final) or (hasattr(final, "__sklearn_is_fitted__") and hasattr(final, "__sklearn_tags__")):
            check_is_fitted(final)
    except NotFittedError, TypeError:
        fitted = False
    if not fitted:
        raise InputError(f"The {name} is not a fitted estimator. Call its fit method first.")


def _task(final: Any) -> Kind:
    if not any(hasattr(final, member) for member in ("classes_", "predict_proba", "decision_function")):
        return "regression"
    binarizer = getattr(final, "_label_binarizer", getattr(final, "label_binarizer_", None))
    several = isinstance(classes := getattr(final, "classes_", None), list) and np.ndim(classes[0]) > 0
    return "multi-label" if several or getattr(binarizer, "y_type_", "").startswith("multilabel") else "classification"


def own_threshold(estimator: Any) -> dict[str, Any]:
    """From which probability (`cutoff`) or score (`boundary`) a threshold classifier gives the second class."""
    while sklearn_name(estimator) not in THRESHOLDED:
        if (inner := inner_steps(estimator)) is None:
            metadata = estimator.get_metadata() if hasattr(estimator, "get_cat_feature_indices") else {}
            # CatBoost keeps a threshold of its own.
            cutoff = float(metadata.get("binclass_probability_threshold", 0.5))
            return {} if cutoff == 0.5 or len(estimator.classes_) != 2 else {"cutoff": cutoff}
        estimator = inner[-1]
    threshold: Any = getattr(estimator, "best_threshold_", getattr(estimator, "threshold", None))
    if isinstance(threshold, str):
        return {}
    # scikit-learn's scorers keep the positive label among their own arguments.
    options = getattr(getattr(estimator, "_curve_scorer", None), "_kwargs", {})
    positive = getattr(estimator, "pos_label", options.get("pos_label"))
    first = positive is not None and positive == estimator.classes_[0]
    if estimator.response_method == "decision_function" or not hasattr(estimator, "predict_proba"):
        return {"boundary": float(-threshold if first else threshold)}
    return {"cutoff": float(1 - threshold if first else threshold)}
