"""Keep whatever lies at padded positions away from all other results.

Masking hides a padded key, but the padded token still runs through the layer as a query. If that
gives NaN, a weight's gradient sums NaN · 0 over tokens and is lost. Such tokens are swapped for a
harmless one.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from refnn.kernels.traceable import Array, Arrays, constant, replace

Saved = TypeVar("Saved")


def padded_keys(arrays: Arrays) -> Array:
    """(B, T), True where the padding mask is −∞."""
    return constant(arrays["src_key_padding_mask"])[:, 0, 0] == -np.inf


def forward_past_padding(
    forward: Callable[[Arrays], tuple[Array, Saved]], arrays: Arrays
) -> tuple[Array, Saved, Array | None]:
    """Run `forward`. Also returns which tokens were swapped, whose gradient is zero, or None."""
    if "src_key_padding_mask" not in arrays:
        return *forward(arrays), None
    x = arrays["x"]
    # No finite float16 is lower, so this takes in the `finfo.min` of every dtype.
    padded = constant(arrays["src_key_padding_mask"])[:, 0, 0] <= np.finfo(np.float16).min

    def broken(tokens: Array) -> Array:
        return padded & ~np.isfinite(constant(tokens)).all(-1)

    def run(swapped: Array) -> tuple[Array, Saved, Array | None]:
        if not swapped.any():
            return *forward(arrays), None
        harmless = np.linspace(-1, 1, x.shape[-1])  # not constant, as ε may be 0
        return *forward({**arrays, "x": replace(x, swapped, harmless)}), swapped

    not_finite = broken(x)
    result = run(not_finite)
    overflowed = broken(result[0])
    return run(not_finite | overflowed) if overflowed.any() else result
