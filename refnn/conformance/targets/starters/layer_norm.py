"""A backend for `refnn check`. Put your kernel in place of these lines."""

import numpy as np

from refnn.conformance import Case


def layer_norm_forward(case: Case) -> np.ndarray:
    """To check gradients, add layer_norm_backward(case, dy), which returns (dx, grads)."""
    x = case.x.astype(np.promote_types(case.x.dtype, "float32"))
    centred = x - x.mean(-1, keepdims=True)
    y = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + case.config.eps)
    return (y * case.params.get("weight", 1) + case.params.get("bias", 0)).astype(case.x.dtype)
