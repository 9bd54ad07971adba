"""What a model's outputs mean, and how they become its decision."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from nullsight.core.models import links
from nullsight.errors import InputError

Kind = Literal["classification", "multi-label", "regression"]
Output = Literal["logit", "probability"]


@dataclass(frozen=True)
class Task:
    """`kind` is None where neither the model nor the user says what the `outputs` are; each is then held as it is.

    With a `cutoff`, the decision is whether the probability of the second class, or of each label, reaches it.
    Without one, it is whether that logit or score is above the `boundary`.
    """

    outputs: int
    kind: Kind | None = None
    link: links.Link = "softmax"
    class_names: tuple[str, ...] | None = None
    cutoff: float | None = None
    boundary: float = 0.0

    def __post_init__(self) -> None:
        if self.class_names and len(self.class_names) not in (self.outputs, self.classes):
            raise InputError(f"There are {len(self.class_names)} class names, but the model has {self.classes}.")
        if self.cutoff is None:
            return
        if self.regressor or self.link in links.SCORES_ONLY:
            raise InputError("A cut-off is a probability, and this model gives none. Leave it out.")
        if self.outputs > 2 and self.kind != "multi-label":
            raise InputError(f"A cut-off decides between two classes, but the model has {self.outputs}.")

    @property
    def regressor(self) -> bool:
        return self.kind == "regression"

    @property
    def classes(self) -> int:
        """How many targets there are: a classifier's lone logit speaks for two."""
        return max(self.outputs, 1 if self.regressor else 2)

    @property
    def threshold(self) -> float:
        """The log-odds from which the second class, or a label, is given."""
        return self.boundary if self.cutoff is None else math.log(self.cutoff / (1 - self.cutoff))

    def classifying(self) -> Self:
        """This task once the user has spoken of its classes or probabilities, which says that it has some."""
        return replace(self, kind=self.kind or "classification")

    def probabilities(self, logits: Tensor) -> Tensor:
        """Shaped like the logits: one logit gives the probability of class 1."""
        if self.regressor:
            raise InputError(
                "Probabilities were asked for, but the model is a regressor. Use its output ('logit', 'logits'), or "
                "state that it classifies with ns.adapt(model, task='classification')."
            )
        if self.link == "unknown":
            raise InputError(
                "Probabilities were asked for, but this model does not get its own from a softmax or from sigmoids, so "
                "they cannot be followed. Use its decision function (output='logit', keep='logits')."
            )
        return links.probabilities(logits, self.link)

    def labels(self, logits: Tensor) -> Tensor:
        """The predicted class of each row, at the cut-off; the likeliest of several labels; 0 for a regressor."""
        if self.regressor:
            return logits.new_zeros(len(logits), dtype=torch.long)
        if self.outputs == 1 or (self.cutoff is not None and self.kind != "multi-label"):
            return self._given(logits)[:, -1].long()
        return logits.argmax(1)

    def gives(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Whether each row gets its one of `classes`: as the predicted class, or as one of its labels."""
        classes = classes.to(logits.device)
        if self.kind == "multi-label" and self.outputs > 1:
            return self._given(logits).gather(1, classes[:, None])[:, 0]
        return self.labels(logits) == classes

    def towards(self, classes: Tensor) -> Tensor:
        """−1 for a class that a low output favours, as class 0 of a one-logit model; otherwise 1."""
        return 2 * classes - 1 if self.outputs == 1 and not self.regressor else torch.ones_like(classes)

    def decisions(self, logits: Tensor) -> Tensor:
        """All that the model decides of each row, [rows, decisions]."""
        if self.kind == "multi-label":
            return self._given(logits)
        labels = self.labels(logits)[:, None]
        # Outputs of an unknown kind may be one class's logits or several labels', so both readings must stand.
        return torch.cat([labels, logits > 0], 1) if self.kind is None else labels

    def pick(self, logits: Tensor, target: Tensor, output: Output = "logit") -> Tensor:
        """The explained number of each row. A model with one output explains that output, whatever the class."""
        values = self.probabilities(logits) if output == "probability" else logits
        return values[:, 0] if values.shape[1] == 1 else values.gather(1, target[:, None])[:, 0]

    def _given(self, logits: Tensor) -> Tensor:
        if self.cutoff is None:
            return logits > (0.5 if self.link == "identity" else self.boundary)
        # A probability that is the cut-off itself must survive the passage through its logit.
        return self.probabilities(logits.double()) >= self.cutoff - 1e-12
