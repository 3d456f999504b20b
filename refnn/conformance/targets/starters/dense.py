"""A backend for `refnn check`. Put your port in place of refnn's layer."""

import numpy as np

import refnn
from refnn.conformance import Case


def dense_forward(case: Case) -> np.ndarray:
    """case.x is (..., parities, (max_degree + 1)², features), and case.params has e3x's names.

    To check gradients, add dense_backward(case, dy), which returns (dx, grads).
    """
    return refnn.IrrepDense(**vars(case.config)).with_parameters(case.params)(case.x)
