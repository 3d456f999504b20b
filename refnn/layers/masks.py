"""Check a caller's masks, and turn them into additive ones that broadcast against the scores."""

import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from refnn.core.arrays import Array, Arrays, real_array
from refnn.execution.tracing import cast, constant, is_traced, replace
from refnn.kernels.attention import LEARNED


def additive_masks(
    scores_shape: tuple[int, int, int],
    dtype: np.dtype[Any],
    is_causal: bool,
    src_mask: ArrayLike | None,
    src_key_padding_mask: ArrayLike | None,
) -> Arrays:
    """Each mask with axes (batch, head, query, key), of size 1 where it does not vary."""
    batch, nhead, length = scores_shape
    masks = {}
    if is_causal and src_mask is not None:
        raise ValueError(
            "src_mask was given to a layer with is_causal=True, which builds its own mask; "
            "pass no src_mask, or set is_causal=False and put the causal pattern into it"
        )
    if is_causal:
        masks["causal_mask"] = _causal(length, dtype)
    if src_mask is not None:
        mask = real_array(src_mask, "src_mask")
        if mask.shape not in ((length, length), (batch * nhead, length, length)):
            raise ValueError(
                f"src_mask has shape {mask.shape}; expected (sequence, sequence) = "
                f"{(length, length)} or (batch * nhead, sequence, sequence) = "
                f"{(batch * nhead, length, length)}"
            )
        leading = (1, 1) if mask.ndim == 2 else (batch, nhead)
        masks["src_mask"] = additive(mask, "src_mask", dtype).reshape(*leading, length, length)
    if src_key_padding_mask is not None:
        name = "src_key_padding_mask"
        mask = real_array(src_key_padding_mask, name)
        if mask.shape != (batch, length):
            raise ValueError(
                f"{name} has shape {mask.shape}; expected (batch, sequence) = {(batch, length)}"
            )
        masks[name] = additive(mask, name, dtype).reshape(batch, 1, 1, length)
    return named(masks)


def named(masks: Arrays) -> Arrays:
    """The masks under the names that tell the kernel whose gradient is needed."""
    return {LEARNED + name if is_traced(mask) else name: mask for name, mask in masks.items()}


def band(queries: int, keys: int, first: Any, last: Any, dtype: np.dtype[Any]) -> Array:
    """Query i sees the keys from i + first to i + last; each is a number, or one for each sequence.

    Every row is a window on one line, so the mask takes linear memory.
    """
    distance = np.arange(-queries, keys + 1)  # key − query
    seen = (np.reshape(first, (-1, 1)) <= distance) & (distance <= np.reshape(last, (-1, 1)))
    lines = np.array([-np.inf, 0], dtype).take(seen)
    return sliding_window_view(lines, keys, axis=1)[:, None, queries:0:-1]


@functools.lru_cache(maxsize=16)
def _causal(length: int, dtype: np.dtype[Any]) -> Array:
    return band(length, length, -length, 0, dtype)


def additive(mask: Array, name: str, dtype: np.dtype[Any]) -> Array:
    if mask.dtype.kind == "b":
        return np.array([0, -np.inf], dtype).take(mask)
    if mask.dtype.kind in "iu":
        raise TypeError(
            f"{name} has dtype {mask.dtype}; expected a boolean or a float mask. True means "
            "blocked here, so a tokenizer's attention mask, where 1 means keep, needs `mask == 0`"
        )
    with np.errstate(over="ignore"):
        added = cast(mask, dtype)
    if not (peak := constant(added).max(initial=0)) < np.inf:
        raise ValueError(f"{name} holds {peak} in {dtype}; expected finite numbers or -inf")
    if mask.dtype.itemsize > dtype.itemsize:  # float64's finfo.min must not turn into −∞
        overflowed = np.isinf(constant(added)) & np.isfinite(constant(mask))
        added = replace(added, overflowed, np.finfo(dtype).min)
    return added
