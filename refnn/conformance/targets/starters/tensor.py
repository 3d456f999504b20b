"""A backend for `refnn check`. Put your kernel in place of the loop."""

import itertools

import numpy as np

from refnn import irreps
from refnn.conformance import Case


def tensor_forward(case: Case) -> np.ndarray:
    """case.x1 and case.x2 are (..., parities, (max_degree + 1)², features), with their own degrees.

    To check gradients, add tensor_backward(case, dy), which returns (dx1, dx2, grads).
    """
    x1, x2 = (x.astype(np.promote_types(x.dtype, "float32")) for x in (case.x1, case.x2))
    kernel = case.params["kernel"]  # (P, max_degree + 1) of x1, of x2 and of y; then the features
    layouts = [(kernel.shape[n], kernel.shape[n + 1] - 1) for n in (0, 2, 4)]
    C = irreps.clebsch_gordan(*(degree for _, degree in layouts)).astype(x1.dtype)
    y = np.zeros((*x1.shape[:-3], kernel.shape[4], C.shape[2], x1.shape[-1]), x1.dtype)
    for a, b, c in itertools.product(*(irreps.blocks(*layout) for layout in layouts)):
        if (
            a.sign * b.sign == c.sign
            and abs(a.degree - b.degree) <= c.degree <= a.degree + b.degree
        ):
            first, second = x1[..., a.parity, a.components, :], x2[..., b.parity, b.components, :]
            block = C[a.components, b.components, c.components]
            weight = kernel[a.parity, a.degree, b.parity, b.degree, c.parity, c.degree]
            product = np.einsum("abc,...af,...bf->...cf", block, first, second)
            y[..., c.parity, c.components, :] += weight * product
    return y.astype(case.x1.dtype)
