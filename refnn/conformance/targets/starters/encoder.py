"""A backend for `refnn check`. Put your port in place of refnn's layer."""

import numpy as np

import refnn
from refnn.conformance import Case

# What the port supports. A key that is left out has every usual value.
limits = {"activation": ["relu", "gelu"], "norm_first": [False, True]}


def encoder_forward(case: Case) -> np.ndarray:
    """case.x is (batch, sequence, d_model), and case.params has the names of PyTorch's layer.

    To check gradients, add encoder_backward(case, dy), which returns (dx, grads).
    """
    layer = refnn.TransformerEncoderLayer(**vars(case.config)).with_parameters(case.params)
    return layer(case.x, case.src_mask, case.src_key_padding_mask)
