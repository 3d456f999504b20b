"""The loss for classification."""

import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array, is_float, real_array
from refnn.core.pairs import differentiable
from refnn.execution.tracing import cast
from refnn.kernels.cross_entropy import cross_entropy_backward, cross_entropy_forward
from refnn.training.indices import checked_indices

_cross_entropy = differentiable(cross_entropy_forward, cross_entropy_backward)


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The mean of −log softmax(logits)[label], for logits (..., classes) and integer labels (...).

    A logit of −∞ rules its class out. To leave out padding, pass `logits[keep], labels[keep]`.
    """
    logits = real_array(logits, "logits")
    if logits.ndim == 0 or logits.size == 0:
        raise ValueError(f"logits has shape {logits.shape}; expected (..., classes), not empty")
    labels = checked_indices(labels, "labels", logits.shape[-1])
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels has shape {labels.shape}; expected {logits.shape[:-1]}, as logits has shape "
            f"{logits.shape} with the classes last"
        )
    dtype = logits.dtype if is_float(logits.dtype) else np.dtype(np.float64)
    working = cast(logits, np.promote_types(dtype, np.float32))
    with np.errstate(all="ignore"):  # as in the layers, NaN and ∞ just propagate
        return cast(_cross_entropy(working, labels=labels), dtype)
