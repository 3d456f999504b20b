"""A backend for `refnn check`. Put your kernel in place of refnn's layer."""

import numpy as np

import refnn
from refnn.conformance import Case


def tensor_forward(case: Case) -> np.ndarray:
    """case.x1 and case.x2 are (..., parities, (max_degree + 1)², features), with their own degrees.

    case.params["kernel"] has (parities, max_degree + 1) of x1, of x2 and of the output, and then
    the features. refnn.irreps.clebsch_gordan gives the coefficients.

    To check gradients, add tensor_backward(case, dy), which returns (dx1, dx2, grads).
    """
    return refnn.IrrepTensor(**vars(case.config)).with_parameters(case.params)(case.x1, case.x2)
