"""Keep whatever lies at padded positions away from all other results.

Masking hides a padded key, but the padded token still runs through the layer as a query. If that
gives NaN, a weight's gradient sums NaN · 0 over tokens and is lost. Such tokens are swapped for a
harmless one.
"""

from collections.abc import Callable

import numpy as np

from refnn.execution.extremes import BLOCKING
from refnn.execution.tracing import Array, Arrays, constant, replace
from refnn.kernels.attention import LEARNED

PADDING = "src_key_padding_mask"


def forward_past_padding(
    forward: Callable[[Arrays], Array], arrays: Arrays
) -> tuple[Array, Array | None]:
    """Run `forward`. Also returns which tokens were swapped, whose gradient is zero, or None."""
    mask = arrays.get(PADDING, arrays.get(LEARNED + PADDING))
    if mask is None:
        return forward(arrays), None
    x, padded = arrays["x"], constant(mask)[:, 0, 0] <= BLOCKING

    def broken(tokens: Array) -> Array:
        return padded & ~np.isfinite(constant(tokens)).all(-1)

    def run(swapped: Array) -> tuple[Array, Array | None]:
        if not swapped.any():
            return forward(arrays), None
        harmless = np.linspace(-1, 1, x.shape[-1])  # not constant, as ε may be 0
        return forward({**arrays, "x": replace(x, swapped, harmless)}), swapped

    not_finite = broken(x)
    result = run(not_finite)
    overflowed = broken(result[0])
    return run(not_finite | overflowed) if overflowed.any() else result
