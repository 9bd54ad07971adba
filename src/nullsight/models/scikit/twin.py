"""Fitted scikit-learn models as float64 modules that return logits."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from nullsight.errors import InputError
from nullsight.models.adapted import Adapted
from nullsight.models.agreement import check_agreement, probe_rows
from nullsight.models.links import find_link
from nullsight.models.scikit.blocks import Apply, Standardise, dense, linear, placeholder_names
from nullsight.models.scikit.steps import Converter, as_input, branches, convert_numeric, flatten

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid, "identity": nn.Identity}
_TREE_WORDS = ("Tree", "Forest", "Boost", "XGB", "LGBM")
# A model fitted on float32 data rounds some of its own constants to float32.
_TOLERANCE = 1e-5


def refuse_trees(name: str) -> None:
    """Raise if `name` is that of a tree model's class or operator."""
    if any(word in name for word in _TREE_WORDS):
        raise InputError(
            f"The model is a tree or a tree ensemble ({name}). Its output is flat between jumps, so it has no "
            "gradients to explain or to search with. nullsight audits neural networks and linear models."
        )


def convert_estimator(estimator: Any) -> Adapted:
    """A copy of an MLP, a linear model or a pipeline that ends in one, checked against the original.

    A binary classifier has one logit. Columns that a first ColumnTransformer drops are not among the inputs.
    """
    *steps, final = flatten(estimator) or [estimator]
    head = nn.Sequential(*_convert_final(final))
    first = [*steps, final][0]
    names = getattr(first, "feature_names_in_", None)
    converter = Converter()
    if names is not None and type(first).__name__ == "ColumnTransformer":
        converter.unused = frozenset(range(len(names))).difference(*(columns for *_, columns in branches(first)))
    if not hasattr(first, "n_features_in_"):
        raise InputError(f"The pipeline starts with a {type(first).__name__}, which does not take a table of numbers.")
    everything = range(first.n_features_in_)
    # The first pass finds which columns are categories, and the layout of the second depends on that.
    converter.convert(steps, everything)
    modules, origins = converter.convert(steps, everything)
    modules += converter.as_numbers(origins)
    if names is None and converter.levels:
        names = placeholder_names(len(everything))
    used = [column for column in everything if column not in converter.unused]
    model = Adapted(
        nn.Sequential(*modules, *head),
        task="classification" if is_classifier(final) else "regression",
        feature_names=None if names is None else [names[column] for column in used],
        class_names=final.classes_ if is_classifier(final) else None,
        categories={
            name: converter.levels[i].tolist()
            for i, name in enumerate(() if names is None else names)
            if i in converter.levels
        },
        input_shape=[len(used)],
    ).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        probes = _probes(first, converter)
        _check_outputs(model, estimator, *probes)
        # Rows far from the data saturate a classifier's probabilities, so each half is compared alone as well.
        _check_features([model.encoder or nn.Identity(), *modules], steps, *probes)
        x, inputs = _probes(final, Converter())
        _check_outputs(head, final, x, inputs)
        if is_classifier(final):
            own = final.predict_proba(inputs) if hasattr(final, "predict_proba") else None
            model.link = find_link(head(x), own, _TOLERANCE)
    return model


def _convert_final(final: Any) -> list[nn.Module]:
    name = type(final).__name__
    refuse_trees(name)
    if hasattr(final, "param_grid") or hasattr(final, "param_distributions"):
        raise InputError(f"The {name} holds no fitted best estimator. Fit it with refit=True.")
    try:
        check_is_fitted(final)
    except (NotFittedError, TypeError) as error:
        raise InputError(f"The {name} is not a fitted estimator. Call its fit method first.") from error
    if is_classifier(final) and _is_multilabel(final):
        raise InputError(f"The {name} predicts several labels at once; expected one class per row. Fit one per label.")
    if name == "TransformedTargetRegressor":
        return _convert_rescaled(final)
    modules: list[nn.Module] = []
    if hasattr(final, "coefs_"):
        for weight, bias in zip(final.coefs_, final.intercepts_, strict=True):
            modules += [linear(weight.T, bias), _ACTIVATIONS[final.activation]()]
        return modules[:-1] + ([Apply(torch.exp)] if final.out_activation_ == "exp" else [])
    if name == "OneVsRestClassifier" and all(hasattr(each, "coef_") for each in final.estimators_):
        parts = final.estimators_
        return [linear(np.vstack([each.coef_ for each in parts]), np.hstack([each.intercept_ for each in parts]))]
    if hasattr(final, "coef_") and (is_classifier(final) or is_regressor(final)):
        if name in ("SVC", "NuSVC") and len(final.classes_) > 2:
            raise InputError(
                f"The {name} decides by votes between pairs of classes, so it has no logits. Use LinearSVC."
            )
        log_link = type(getattr(getattr(final, "_base_loss", None), "link", None)).__name__ == "LogLink"
        centre = [Standardise(final._x_mean, None)] if name == "PLSRegression" else []
        return [*centre, linear(final.coef_, final.intercept_), *([Apply(torch.exp)] if log_link else [])]
    raise InputError(
        f"The model ends in a {name}, which has no differentiable copy here; expected an MLPClassifier, an "
        "MLPRegressor or a linear model, alone or as the last step of a pipeline."
    )


def _is_multilabel(classifier: Any) -> bool:
    binarizer = getattr(classifier, "_label_binarizer", getattr(classifier, "label_binarizer_", None))
    return getattr(binarizer, "y_type_", "").startswith("multilabel")


def _convert_rescaled(final: Any) -> list[nn.Module]:
    undo: list[nn.Module] = []
    for module in (module for step in flatten(final.transformer_) for module in convert_numeric(step)):
        if not isinstance(module, Standardise):
            raise InputError("The TransformedTargetRegressor does more than scale its target. Audit its .regressor_.")
        undo.insert(0, Standardise(-module.centre.numpy() / module.scale.numpy(), 1 / module.scale.numpy()))
    inner = convert_estimator(final.regressor_)
    if inner.categories or inner.input_shape != (final.n_features_in_,):
        raise InputError("The TransformedTargetRegressor holds a pipeline that picks columns. Audit its .regressor_.")
    return [inner.body, *undo]


def _probes(first: Any, converter: Converter) -> tuple[Tensor, Any]:
    """The same rows twice: as the module takes them, and as the step `first` does."""
    codes = probe_rows([first.n_features_in_])
    columns: list[np.ndarray] = list(codes.T.copy())
    for column in range(len(columns)):
        if (levels := converter.levels.get(column)) is not None:
            picked = np.random.default_rng(column).permutation(max(len(codes), len(levels)))[: len(codes)] % len(levels)
            codes[:, column], columns[column] = picked, levels[picked]
    return torch.from_numpy(np.delete(codes, list(converter.unused), axis=1)), as_input(first, columns)


def _check_features(modules: Sequence[nn.Module], steps: Sequence[Any], x: Tensor, inputs: Any) -> None:
    for step in steps:
        inputs = step.transform(inputs)
    check_agreement(nn.Sequential(*modules)(x).numpy(), dense(inputs), what="the pipeline", tolerance=_TOLERANCE)


def _check_outputs(module: nn.Module, estimator: Any, x: Tensor, inputs: Any) -> None:
    out = module(x)
    if not is_classifier(estimator):
        original = estimator.predict(inputs)
    elif hasattr(estimator, "decision_function"):
        original = estimator.decision_function(inputs)
    else:
        original = estimator.predict_proba(inputs)
        out = torch.cat([-out, out], 1).sigmoid() if out.shape[1] == 1 else out.softmax(1)
    check_agreement(out.numpy(), dense(original), what=f"the {type(estimator).__name__}", tolerance=_TOLERANCE)
