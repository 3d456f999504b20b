"""Which points are near each other, and smooth features of their distance."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from refnn.execution.tracing import Array, cast, constant, replace
from refnn.irreps._arrays import to_float64


def neighbor_pairs(
    positions: ArrayLike, cutoff: float, segments: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Return the indices (i, j) of all pairs of different points at most `cutoff` apart.

    `positions` is (points, 3). Each pair comes in both orders, sorted by i and then j. `segments`
    gives each point the integer of its molecule, and only points with the same one are paired.
    """
    from scipy.spatial import KDTree  # SciPy takes longer to import than all the rest

    points, cutoff = constant(to_float64(positions, "positions")[0]), _checked_cutoff(cutoff)
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(
            f"positions must have shape (points, 3), got {points.shape}; for several molecules, "
            "join their points and pass segments"
        )
    if not np.isfinite(points).all():
        raise ValueError("positions must be finite, got NaN or infinite entries")
    if segments is not None:
        segments = np.asarray(segments)
        if segments.shape != (len(points),) or (segments.dtype.kind not in "iu" and len(points)):
            raise ValueError(
                f"segments must be {len(points)} integers, one for each point, got "
                f"{segments.dtype}{list(segments.shape)}"
            )
        # Molecules lie apart along a fourth axis.
        ranks = np.unique(segments, return_inverse=True)[1]
        points = np.column_stack([points, 2 * cutoff * ranks])
    pairs = KDTree(points).query_pairs(cutoff, output_type="ndarray")  # (pairs, 2), each once
    codes = np.sort(pairs * len(points) + pairs[:, ::-1], axis=None)
    return np.divmod(codes, max(len(points), 1))


def radial_basis(distance: ArrayLike, count: int, cutoff: float) -> Array:
    """Return `count` bumps over the distances up to `cutoff`: (...) -> (..., count).

    With u = distance / cutoff, bump k is exp(−(count u − k)²) exp(−u² / (1 − u²)). The second
    factor and all its derivatives reach 0 at the cutoff, so forces do not jump as a pair leaves.
    """
    distance, dtype = to_float64(distance, "distance")
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise ValueError(f"count must be an integer of at least 1, got {count!r}")
    u = distance[..., None] / _checked_cutoff(cutoff)  # (..., 1)
    is_outside = np.abs(np.asarray(constant(u))) >= 1
    u = replace(u, is_outside)  # where the formula would divide by zero or overflow
    bumps = np.exp(-((int(count) * u - np.arange(count)) ** 2) - u * u / (1 - u * u))
    return cast(bumps * ~is_outside, dtype)


def _checked_cutoff(cutoff: object) -> float:
    if isinstance(cutoff, bool) or not isinstance(cutoff, Real) or not 0 < float(cutoff) < math.inf:
        raise ValueError(f"cutoff must be a finite number above 0, got {cutoff!r}")
    return float(cutoff)
