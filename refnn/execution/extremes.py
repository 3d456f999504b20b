"""Attention where NaN, ∞ or overflow would make the plain formula wrong.

A weight of zero does not hide a key, as 0 · NaN is NaN, and a score that overflows to −∞ would pass
for a blocked one. Here a query gives NaN if it sees such a key or score. Every other query gives
the very bits that it would give without them.
"""

from typing import Any

import numpy as np

from refnn.execution.tracing import Array, Arrays, constant, replace
from refnn.kernels.attention import attention_forward
from refnn.kernels.dropout import Drop
from refnn.kernels.steps import Step, Steps

# A mask blocks at or below this. No finite float16 is lower, so it takes in every `finfo.min`.
BLOCKING = -65504.0


def _plain(x: Array) -> Array:
    return np.asarray(constant(x))


def _large(dtype: np.dtype[Any]) -> float:
    """Below this, a score can be added to `finfo.min` without overflow."""
    return 1e290 if dtype.itemsize == 8 else 1e30


def is_ordinary(q: Array, k: Array, v: Array) -> bool:
    """Whether no dot product of any two rows can be large: by Cauchy–Schwarz, in one pass."""
    q, k, v = map(_plain, (q, k, v))
    whole: Any = q.base  # self-attention's are one array, which is quicker to read in one piece
    is_shared = type(whole) is np.ndarray and whole is k.base is v.base
    if is_shared and whole.dtype == q.dtype and whole.size == 3 * q.size:
        squares = np.vdot(whole, whole)
    else:
        squares = sum(np.vecdot(x, x).sum() for x in (q, k, v))
    return bool(squares < _large(q.dtype))


def careful_attention(
    q: Array, k: Array, v: Array, masks: Arrays, drop: Drop, steps: Steps
) -> tuple[Array, Any]:
    bad_q, bad_k, bad_v = (np.asarray(~np.isfinite(_plain(x)).all(-1)) for x in (q, k, v))
    q, k, v = replace(q, bad_q), replace(k, bad_k), replace(v, bad_v)
    bound = np.abs(_plain(q)) @ np.abs(_plain(k)).swapaxes(-1, -2)  # of every partial sum
    spoiled = np.isinf(bound) | bad_q[..., None] | (bad_k | bad_v)[..., None, :]
    is_large = bound > _large(q.dtype)
    mask, softmax = steps["mask"], steps["softmax"]

    def mask_forward(scores: Array, masks: Arrays) -> tuple[Array, Any]:
        lost = spoiled | (is_large & ~np.isfinite(_plain(scores)))
        blocked = _plain(mask.forward(np.zeros(scores.shape, scores.dtype), masks)[0]) <= BLOCKING
        masked, saved = mask.forward(replace(scores, lost), masks)
        gone = _plain(masked) == -np.inf
        lost |= gone & is_large & ~blocked
        return replace(replace(masked, lost & blocked, -np.inf), lost & ~blocked, np.nan), saved

    def softmax_forward(scores: Array) -> tuple[Array, Any]:
        weights, saved = softmax.forward(scores)
        return weights, (saved, _plain(weights) == 0)

    def softmax_backward(saved: Any, dweights: Array) -> Array:
        # The product of dout with a huge value may overflow, even where its weight is zero.
        return softmax.backward(
            saved[0], replace(dweights, saved[1] & ~np.isfinite(_plain(dweights)))
        )

    careful = {
        "mask": Step(mask_forward, mask.backward),
        "softmax": Step(softmax_forward, softmax_backward),
    }
    return attention_forward(q, k, v, masks, drop, {**steps, **careful})
