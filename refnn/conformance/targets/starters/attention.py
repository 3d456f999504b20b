"""A backend for `refnn check`. Put your kernel in place of `my_attention`."""

import numpy as np

from refnn.conformance import Case

# What the kernel lacks. Delete a line, and refnn checks that option too.
limits = {
    "mask": "none",  # case.mask: True blocks, and floats are added
    "key_lengths": False,  # case.key_lengths
    "window": False,  # case.config.window
    "softcap": False,  # case.config.softcap
    "align": "top_left",  # case.config.align: where the diagonal of is_causal lies
}


def my_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, is_causal: bool
) -> np.ndarray:
    """q is (batch, heads, queries, d). k and v may have fewer heads, which groups of them share."""
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = scale * q @ k.swapaxes(-1, -2)
    if is_causal:
        scores = np.where(np.tri(q.shape[2], k.shape[2]) == 1, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def attention_forward(case: Case) -> np.ndarray:
    """To check gradients, add attention_backward(case, dy), which returns (dq, dk, dv)."""
    q, k, v = (x.astype(np.promote_types(x.dtype, "float32")) for x in (case.q, case.k, case.v))
    return my_attention(q, k, v, case.config.scale, case.config.is_causal).astype(case.q.dtype)
