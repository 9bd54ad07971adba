"""Whether a class's mean gradient is the class's, or an accident of the images at hand."""

import math

from torch import Tensor

# On Inception v3, two sets of zebras disagreed on what stripes mean up to 0.12, and agreed from 0.31; on ResNet-18
# they agreed at 0.26.
LEAST_REPLICATION = 0.2


def replication(gradients: Tensor) -> float:
    """The cosine to expect between the mean gradients of two halves of these images, [images, width]; NaN for one."""
    count = len(gradients)
    if count < 2:
        return math.nan
    own = float(gradients.norm(dim=1).double().square().mean())
    # The mean inner product of two different images' gradients estimates the squared length of the true mean.
    shared = (count * float(gradients.mean(0).norm()) ** 2 - own) / (count - 1)
    return min(1.0, shared / (shared + 2 * (own - shared) / count)) if shared > 0 else 0.0
