"""How far the raw outputs may move from those of the clean row."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special


@dataclass(frozen=True, eq=False)
class OutputBounds:
    """The moves d, [outputs], with `normals` @ d ≤ `limits`.

    Under a softmax the allowed set is curved, and those sides only enclose it. Then the probabilities
    softmax(`slope` · (`raw` + d)) must also stay within `tolerance` of the clean ones.
    """

    normals: np.ndarray
    limits: np.ndarray
    raw: np.ndarray | None = None
    slope: float = 1.0
    tolerance: float = np.inf

    @classmethod
    def between(cls, low: np.ndarray, high: np.ndarray) -> OutputBounds:
        """Each output moves by at least `low` and at most `high`, which may be infinite."""
        axes, limits = np.eye(len(low)), np.concatenate([high, -low])
        return cls(np.vstack([axes, -axes])[np.isfinite(limits)], limits[np.isfinite(limits)])

    @classmethod
    def ranked(cls, raw: np.ndarray, winner: int) -> OutputBounds:
        """No output passes the `winner`."""
        axes = np.eye(len(raw))
        normals = np.delete(axes - axes[winner], winner, 0)
        return cls(normals, -normals @ raw)

    @classmethod
    def near_softmax(cls, raw: np.ndarray, slope: float, tolerance: float) -> OutputBounds:
        """Each class's odds against the likeliest are bounded, and so is its log-probability, which is concave."""
        logs, axes = special.log_softmax(slope * raw), np.eye(len(raw))
        with np.errstate(divide="ignore"):
            rise, fall = np.log(np.exp(logs) + tolerance) - logs, logs - np.log((np.exp(logs) - tolerance).clip(0))
        top, others = raw.argmax(), np.arange(len(raw)) != raw.argmax()
        normals = np.vstack([(axes - axes[top])[others], (axes[top] - axes)[others], np.exp(logs) - axes])
        limits = np.concatenate([(rise + fall[top])[others], (fall + rise[top])[others], fall])
        return cls(slope * normals[np.isfinite(limits)], limits[np.isfinite(limits)], raw, slope, tolerance)

    def __and__(self, other: OutputBounds) -> OutputBounds:
        """Only the first of the two may be curved. Of equal sides, the nearer stays."""
        sides = [
            (*normal, limit)
            for bounds in (self, other)
            for normal, limit in zip(bounds.normals.tolist(), bounds.limits.tolist(), strict=True)
        ]
        nearest = {side[:-1]: side for side in sorted(sides, reverse=True)}
        kept = np.reshape(sorted(nearest.values()), (-1, self.normals.shape[1] + 1))
        return replace(self, normals=kept[:, :-1], limits=kept[:, -1])

    def widened(self, error: float) -> OutputBounds:
        """Bounds that admit every move that is within `error` of these, in each output."""
        # A softmax moves by at most half as much as its inputs do.
        tolerance = self.tolerance + self.slope * error / 2
        return replace(self, limits=self.limits + error * abs(self.normals).sum(1), tolerance=tolerance)

    def holds(self, move: np.ndarray) -> bool:
        if not (self.normals @ move <= self.limits).all():
            return False
        if self.raw is None:
            return True
        before, after = (special.softmax(self.slope * raw) for raw in (self.raw, self.raw + move))
        return bool(abs(after - before).max() <= self.tolerance)
