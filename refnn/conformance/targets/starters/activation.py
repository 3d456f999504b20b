"""A backend for `refnn check`. Put your kernel in place of these lines."""

import numpy as np

from refnn.conformance import Case

# The values of case.config.activation to check: "relu", "gelu", "gelu_tanh" or "silu".
limits = {"activation": ["gelu_tanh"]}


def activation_forward(case: Case) -> np.ndarray:
    """To check the gradient, add activation_backward(case, dy), which returns dx."""
    x = case.x.astype(np.promote_types(case.x.dtype, "float32"))
    y = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return y.astype(case.x.dtype)
