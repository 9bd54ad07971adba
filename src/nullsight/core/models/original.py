"""The user's own object, called on rows in the user's own form."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.schema import Schema
from nullsight.errors import InputError


@dataclass(frozen=True, eq=False)
class Original:
    """`respond` gives what `subject` answers of a table: probabilities, or else scores or a regressor's values.

    `decide` gives its own predicted classes, if it has a way to. Both take what `schema` decodes.
    """

    subject: Any
    schema: Schema
    respond: Callable[[Any], Any]
    decide: Callable[[Any], Any] | None = None

    def answers(self, x: Tensor) -> Tensor:
        """[rows, answers], in float64."""
        return self.read(self.schema.decode(x), x).to(x.device)

    def read(self, rows: Any, x: Tensor | None = None) -> Tensor:
        """The answers for rows in the user's own form, which encode as `x`."""
        answers, count = self._call(self.respond, rows, x), rows.shape[0] if x is None else len(x)
        if isinstance(answers, list) and answers and np.ndim(answers[0]) == 2:
            # One matrix a label, as scikit-learn gives them.
            if any(matrix.shape[1] != 2 for matrix in answers):
                raise InputError("The model predicts several targets with more than two classes. Audit one at a time.")
            answers = np.column_stack([matrix[:, 1] for matrix in answers])
        try:
            values = np.array(answers.detach().cpu() if isinstance(answers, Tensor) else answers, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The model returns labels or text ({error}); expected probabilities or scores."
            ) from error
        if values.shape[:1] != (count,):
            raise InputError(f"The model returns shape {values.shape} for {count} rows; expected one answer a row.")
        return torch.from_numpy(values).reshape(count, -1)

    def decisions(self, x: Tensor) -> np.ndarray | None:
        """[rows, decisions]."""
        return None if self.decide is None else self.decided(self.schema.decode(x), x)

    def decided(self, rows: Any, x: Tensor) -> np.ndarray:
        """The decisions for rows in the user's own form, which encode as `x`."""
        assert self.decide is not None
        return np.asarray(self._call(self.decide, rows, x)).reshape(len(x), -1)

    def _call(self, function: Callable[[Any], Any], rows: Any, x: Tensor | None) -> Any:
        try:
            # A search calls it thousands of times, and would repeat each warning as often.
            with warnings.catch_warnings(action="ignore"):
                return function(rows)
        except Exception as error:
            # A user's code may raise anything.
            odd = {} if x is None else {"a missing": x.isnan(), "an infinite": x.isinf()}
            causes = "".join(
                f" They have {kind} value in {self.schema.locate(cells)}." for kind, cells in odd.items() if cells.any()
            )
            raise InputError(
                f"The model failed on the rows ({type(error).__name__}: {str(error)[:400]}).{causes}"
            ) from error


def state_digest(*parts: Any) -> bytes | None:
    """A hash of all that these objects hold. None if one holds what cannot be pickled, such as an open file."""
    import cloudpickle

    digest = hashlib.sha256()
    try:
        cloudpickle.dump(parts, SimpleNamespace(write=digest.update))
    except Exception:
        # Pickling runs each library's own code, which has its own exceptions.
        return None
    return digest.digest()
