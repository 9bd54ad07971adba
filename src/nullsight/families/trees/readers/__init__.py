"""One reader a library, which is imported only for a model of that library. Each has:

- `MODELS`: the classes that it reads.
- `read(model, sample) -> ParsedTrees`, where `sample` is a table that the model takes, with every level in it.
- `describe(model, frame=None) -> Description`, where the pandas `frame` settles what the model leaves open.
- `raw_outputs(model, table)`: the library's own outputs before the link.
- `predict(model, table)`: probabilities, values or margins, also from a booster, which has no `predict_proba`.
- `with_leaves(model, values)`: a copy whose leaves hold `values`, one [nodes, width] for each tree that was read.
- `contributions(model, table)`: the library's own SHAP values, [rows, outputs, features].

scikit-learn has neither boosters nor SHAP values, so its reader has no `predict` and no `contributions`.
"""

import importlib
from types import ModuleType
from typing import Any

_READERS = {"xgboost": "xgboost", "lightgbm": "lightgbm", "catboost": "catboost", "sklearn": "scikit"}


def reader_for(estimator: Any) -> ModuleType | None:
    """The reader of a tree model. A subclass that predicts in its own way has none."""
    methods = [name for name in ("predict", "predict_proba") if hasattr(type(estimator), name)]
    owners = [next(base for base in type(estimator).__mro__ if name in vars(base)) for name in methods]
    libraries = {owner.__module__.partition(".")[0] for owner in owners}
    if len(libraries) != 1 or (library := libraries.pop()) not in _READERS:
        return None
    if library == "sklearn" and not owners[0].__module__.startswith(("sklearn.ensemble", "sklearn.tree")):
        return None
    reader = importlib.import_module(f"{__name__}.{_READERS[library]}")
    return reader if isinstance(estimator, reader.MODELS) else None
