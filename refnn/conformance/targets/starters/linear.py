"""A backend for `refnn check`. Put your kernel in place of these lines."""

import numpy as np

from refnn.conformance import Case

products = None  # or "tf32" or "bfloat16", if the kernel rounds its operands so


def linear_forward(case: Case) -> np.ndarray:
    """To check gradients, add linear_backward(case, dy), which returns (dx, grads)."""
    x = case.x.astype(np.promote_types(case.x.dtype, "float32"))
    return (x @ case.params["weight"].T + case.params.get("bias", 0)).astype(case.x.dtype)
