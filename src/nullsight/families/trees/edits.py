"""The edits that an ensemble of trees cannot see: those after which a row reaches the same leaf of every tree."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nullsight.core.edits import Narrowed
from nullsight.families.trees.ensemble import Ensemble

# Shares of a random edit that are tried in turn. A row's leaves are seldom more than a hundredth of its budget wide.
_SHARES = (1.0, 2**-2, 2**-4, 2**-7, 2**-11)


@dataclass(frozen=True, eq=False)
class SameLeaves(Narrowed):
    """The output is the same bit for bit, yet TreeSHAP moves, since it also reads the leaves that a row misses."""

    trees: Ensemble

    def describe(self) -> list[str]:
        return ["The model cannot see an edit after which the row still reaches the same leaf in every tree."]

    def contains(self, x: Tensor, changed: Tensor) -> Tensor:
        return self.inner.contains(x, changed) & self._unseen(x, changed)

    def sample(self, x: Tensor, draws: Tensor) -> Tensor:
        edited, wish = x.clone(), self.inner.sample(x, draws)
        for share in reversed(_SHARES):
            shorter = self.inner.toward(x, wish, share)
            edited = shorter.where(self._unseen(x, shorter)[:, None], edited)
        return edited

    def without(self, frozen: Tensor) -> Self:
        return replace(self, inner=self.inner.without(frozen))

    def _unseen(self, x: Tensor, changed: Tensor) -> Tensor:
        from nullsight.families.trees.walking import leaves

        before, after = (leaves(self.trees, rows.detach().double().cpu().numpy()) for rows in (x, changed))
        return torch.from_numpy((before == after).all(1)).to(x.device)
