"""A backend for `refnn check`. Put your kernel in place of these lines."""

import numpy as np

from refnn.conformance import Case


def softmax_forward(case: Case) -> np.ndarray:
    """To check the gradient, add softmax_backward(case, dy), which returns dx."""
    x = case.x.astype(np.promote_types(case.x.dtype, "float32"))
    weights = np.exp(x - x.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(case.x.dtype)
