"""Fitted scikit-learn models as float64 modules that return logits."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import is_classifier, is_regressor
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.encoder import Encoder, Slots
from nullsight.core.models.links import find_link
from nullsight.core.schema import Schema
from nullsight.errors import InputError
from nullsight.families.networks.twins.blocks import Apply, Standardise, dense, linear
from nullsight.families.networks.twins.steps import Wire, as_input, as_numbers, convert, convert_numeric
from nullsight.families.tables.agreement import check_agreement, probe_rows
from nullsight.families.tables.estimators import describe_estimator
from nullsight.families.tables.pipelines import flatten, sklearn_name

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid, "identity": nn.Identity}
# A model fitted on float32 data rounds some of its own constants to float32.
_TOLERANCE = 1e-5


def with_twin(described: Adapted, schema: Schema | None = None) -> Adapted:
    """The estimator with a copy of it as its body, checked against it; an `InputError` says why there can be none.

    The copy takes the columns, categories and blanks of `schema`, or else complete rows of known categories. A binary
    classifier has one logit.
    """
    estimator = described.original
    *steps, final = flatten(estimator) or [estimator]
    head = nn.Sequential(*_convert_final(final))
    if described.columns is None:
        raise InputError("The pipeline does not say which columns it takes.")
    wires, places, slots = _wires(described, schema)
    encoder = None if all(slot == Slots() for slot in slots) else Encoder(slots)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            modules, ends = convert(steps, wires)
            modules += as_numbers(ends)
            twin = described.changed(body=nn.Sequential(*modules, *head), encoder=encoder).eval()
            x, inputs = _probes([*steps, final][0], wires)
            _check_outputs(twin, final if not steps else estimator, x[:, places], inputs, final)
            # Rows far from the data saturate a classifier's probabilities, so each half is compared alone as well.
            _check_features([encoder or nn.Identity(), *modules], steps, x[:, places], inputs)
            x = _unsaturated(head, final)
            _check_outputs(head, final, x, inputs := as_input(final, list(x.numpy().T)), final)
            if is_classifier(final):
                own = final.predict_proba(inputs) if hasattr(final, "predict_proba") else None
                twin.link = find_link(head(x), own, _TOLERANCE)
    except (ValueError, TypeError) as error:
        raise InputError(str(error)) from error
    return twin


def _wires(described: Adapted, schema: Schema | None) -> tuple[list[Wire], list[int], list[Slots]]:
    """A wire for each column that the estimator takes; the places among them of the twin's inputs; and their slots."""
    columns = [str(column) for column in described.columns or ()]
    read = described.feature_names or columns
    names = list(read if schema is None or schema.names is None else schema.names)
    places = list(range(len(columns))) if len(names) == len(columns) else [columns.index(name) for name in names]
    wires, slots = [Wire(ignored=True)] * len(columns), []
    for column, (name, place) in enumerate(zip(names, places, strict=True)):
        levels = described.categories.get(name, ()) if schema is None else schema.levels.get(column, ())
        blank = schema is not None and column in schema.blanks
        slots.append(Slots(len(levels), blank, len(read) < len(columns) and name not in read))
        if not slots[-1].ignored:
            values = [*levels, *[getattr(schema, "markers", {}).get(column, np.nan)] * blank]
            text = any(isinstance(value, str) or value is None for value in values)
            wires[place] = Wire(np.array(values, object if text else None)) if levels else Wire(blank=blank)
    return wires, places, slots


def _convert_final(final: Any) -> list[nn.Module]:
    name = sklearn_name(final)
    if name == "TransformedTargetRegressor":
        return _convert_rescaled(final)
    modules: list[nn.Module] = []
    if hasattr(final, "coefs_") and hasattr(final, "out_activation_"):
        for weight, bias in zip(final.coefs_, final.intercepts_, strict=True):
            modules += [linear(weight.T, bias), _ACTIVATIONS[final.activation]()]
        return modules[:-1] + ([Apply(torch.exp)] if final.out_activation_ == "exp" else [])
    if name == "OneVsRestClassifier" and all(hasattr(part, "coef_") for part in final.estimators_):
        parts = final.estimators_
        return [linear(np.vstack([part.coef_ for part in parts]), np.hstack([part.intercept_ for part in parts]))]
    linear_model = name and (is_classifier(final) or is_regressor(final))
    if linear_model and hasattr(final, "coef_") and hasattr(final, "intercept_"):
        if name in ("SVC", "NuSVC") and len(final.classes_) > 2:
            raise InputError(f"The {name} decides by votes between pairs of classes, so it has no logits.")
        log_link = type(getattr(getattr(final, "_base_loss", None), "link", None)).__name__ == "LogLink"
        centre = [Standardise(final._x_mean, None)] if name == "PLSRegression" else []
        return [*centre, linear(final.coef_, final.intercept_), *([Apply(torch.exp)] if log_link else [])]
    raise InputError(f"The model ends in a {type(final).__name__}, which has no differentiable copy.")


def _convert_rescaled(final: Any) -> list[nn.Module]:
    undo: list[nn.Module] = []
    for module in (module for step in flatten(final.transformer_) for module in convert_numeric(step)):
        if not isinstance(module, Standardise):
            raise InputError("The TransformedTargetRegressor does more than scale its target.")
        undo.insert(0, Standardise(-module.centre.numpy() / module.scale.numpy(), 1 / module.scale.numpy()))
    inner = with_twin(describe_estimator(final.regressor_))
    if inner.body is None or inner.categories or inner.input_shape != (final.n_features_in_,):
        raise InputError("The TransformedTargetRegressor holds a pipeline that picks columns.")
    return [inner.body, *undo]


def _probes(first: Any, wires: Sequence[Wire]) -> tuple[Tensor, Any]:
    """The same rows twice: encoded, and as the step `first` takes them."""
    codes = probe_rows([len(wires)], rows=max(32, *(wire.width for wire in wires)))
    columns: list[np.ndarray] = list(codes.T.copy())
    for column, wire in enumerate(wires):
        order = np.random.default_rng(column).permutation(len(codes))
        if wire.values is not None:
            columns[column] = wire.values[order % wire.width]
            codes[:, column] = np.where(pd.isna(columns[column]), np.nan, order % wire.width)
        elif wire.blank:
            codes[order % 4 == 0, column] = columns[column][order % 4 == 0] = np.nan
    return torch.from_numpy(codes), as_input(first, columns)


def _unsaturated(head: nn.Sequential, final: Any) -> Tensor:
    """Inputs of the last step, with some on which a linear model's scores are small: only there do links differ."""
    x = torch.from_numpy(probe_rows([final.n_features_in_]))
    if len(head) > 1 or not isinstance(layer := head[0], nn.Linear):
        return x
    scores = torch.from_numpy(np.random.default_rng(0).uniform(-3, 3, (16, layer.out_features)))
    return torch.cat([x, (scores - layer.bias) @ torch.linalg.pinv(layer.weight, rtol=1e-6).T])


def _check_features(modules: Sequence[nn.Module], steps: Sequence[Any], x: Tensor, inputs: Any) -> None:
    for step in steps:
        inputs = step.transform(inputs)
    check_agreement(nn.Sequential(*modules)(x).numpy(), dense(inputs), what="the pipeline", tolerance=_TOLERANCE)


def _check_outputs(module: nn.Module, estimator: Any, x: Tensor, inputs: Any, final: Any) -> None:
    out = module(x)
    if not is_classifier(final):
        original = estimator.predict(inputs)
    elif hasattr(estimator, "decision_function"):
        original = estimator.decision_function(inputs)
    else:
        original = estimator.predict_proba(inputs)
        independent = out.shape[1] == 1 or getattr(final, "out_activation_", None) == "logistic"
        out = (torch.cat([-out, out], 1) if out.shape[1] == 1 else out).sigmoid() if independent else out.softmax(1)
    check_agreement(out.numpy(), dense(original), what=f"the {type(estimator).__name__}", tolerance=_TOLERANCE)
