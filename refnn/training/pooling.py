"""Pool tokens into their sequence, and pairs or atoms into what they belong to."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array, is_float, real_array
from refnn.execution.extremes import BLOCKING
from refnn.execution.tracing import add_rows, cast, constant, replace
from refnn.training.indices import checked_indices


def masked_mean(x: ArrayLike, src_key_padding_mask: ArrayLike | None = None) -> Array:
    """The mean of `x` (batch, sequence, ...) over the tokens that are not padded.

    The mask is the encoder's: (batch, sequence), and True or −∞ at padding. Padded tokens may hold
    anything, and a sequence of padding alone gives zeros.
    """
    x, name = real_array(x, "x"), "src_key_padding_mask"
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}; expected (batch, sequence, ...)")
    given = np.zeros(x.shape[:2], bool) if src_key_padding_mask is None else src_key_padding_mask
    mask = constant(real_array(given, name))
    if mask.shape != x.shape[:2]:
        raise ValueError(
            f"{name} has shape {mask.shape}; expected (batch, sequence) = {x.shape[:2]}"
        )
    if mask.dtype != bool and not (is_float(mask.dtype) and (mask <= 0).all()):
        raise TypeError(
            f"{name} holds {mask.dtype} values that are not 0 or -inf; expected True at padding, "
            "so a tokenizer's attention mask, where 1 means keep, needs `mask == 0`"
        )
    padded = mask if mask.dtype == bool else mask <= BLOCKING
    dtype = x.dtype if is_float(x.dtype) else np.dtype(np.float64)
    working = np.promote_types(dtype, np.float32)
    counts = np.maximum((~padded).sum(1), 1).astype(working).reshape(-1, *[1] * (x.ndim - 2))
    return cast(replace(cast(x, working), padded).sum(1) / counts, dtype)


def segment_sum(x: ArrayLike, segments: ArrayLike, count: int) -> Array:
    """Row s of the result is the sum of the rows x[n] with segments[n] = s, for s below `count`."""
    x = real_array(x, "x")
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 0:
        raise ValueError(f"count is {count!r}; expected the number of segments, an integer")
    segments = checked_indices(segments, "segments", count)
    if segments.shape != x.shape[:1] or not x.ndim:
        raise ValueError(
            f"segments has shape {segments.shape}; expected one integer for each row of x, which "
            f"has shape {x.shape}"
        )
    return add_rows(x if is_float(x.dtype) else cast(x, np.float64), segments, int(count))
