"""Real spherical harmonics, by a recurrence in Cartesian coordinates.

With no angles there is no singularity at the poles, and with no factorials nothing overflows.
"""

import math
import warnings

import autograd.numpy as anp
import numpy as np
from numpy.typing import ArrayLike

from refnn.execution.tracing import Array, cast, constant
from refnn.irreps._arrays import to_float64
from refnn.irreps.layout import checked_max_degree, orders_of

# Order m starts from about sin(t)**m and has grown to matter by degree m / sin(t). That start can
# be below 1e-308 once the degree nears 308 e ln(10), which is 1928.
_LAST_DEGREE_WITHOUT_UNDERFLOW = 1800


def spherical_harmonics(v: ArrayLike, max_degree: int) -> Array:
    """Return the harmonics of the direction of `v`: (..., 3) -> (..., (max_degree+1)**2).

    For polar angle t and azimuth p, with m > 0 and no Condon-Shortley phase in P,

        Y[l, +m] = sqrt(2 (l-m)! / (l+m)!) P[l, m](cos t) cos(m p)
        Y[l, -m] = sqrt(2 (l-m)! / (l+m)!) P[l, m](cos t) sin(m p)
        Y[l,  0] = P[l, 0](cos t)

    Each degree is a unit vector (Racah normalisation) in the order m = +l, -l, ..., +1, -1, 0, so
    degree 1 is v / |v|. The zero vector has no direction: there the value (1, 0, 0, ...) and the
    derivatives are those of the polynomials |v|**l Y[l, m].
    """
    max_degree = checked_max_degree(max_degree)
    v, dtype = to_float64(v, "v")
    if v.shape[-1:] != (3,):
        raise ValueError(f"v must have shape (..., 3), got {v.shape}")
    if max_degree > _LAST_DEGREE_WITHOUT_UNDERFLOW:
        warnings.warn(
            f"max_degree is {max_degree}, but beyond degree {_LAST_DEGREE_WITHOUT_UNDERFLOW} "
            "underflow makes the harmonics inaccurate for some directions",
            RuntimeWarning,
            stacklevel=2,
        )

    unit = _direction(v)  # (..., 3)
    x, y, z = unit[..., 0:1], unit[..., 1:2], unit[..., 2:3]  # (..., 1) each
    radius_squared = x * x + y * y + z * z  # 1, but 0 for the zero vector
    by_degree = [1 + 0 * z, unit]  # 0 * z keeps degree 0 in autograd's trace
    for degree in range(2, max_degree + 1):
        previous, before = by_degree[-1], by_degree[-2]
        outer = _outer_orders(degree, x, y, previous)  # (..., 2)
        inner = _inner_orders(degree, z, radius_squared, previous, before)  # (..., 2l - 1)
        by_degree.append(anp.concatenate([outer, inner], axis=-1))  # (..., 2l + 1)
    return cast(anp.concatenate(by_degree[: max_degree + 1], axis=-1), dtype)


def _direction(v: Array) -> Array:
    """Return v / |v|, or v itself where it is zero."""
    # Scaling first keeps the squares in range. The direction does not depend on the scale, so
    # holding it constant changes no derivative.
    scale = np.abs(constant(v)).max(axis=-1, keepdims=True)  # (..., 1)
    is_zero = scale == 0
    scaled = v / np.where(is_zero, 1.0, scale)
    length_squared = anp.sum(scaled * scaled, axis=-1, keepdims=True)
    unit: Array = scaled / anp.sqrt(length_squared * ~is_zero + is_zero)
    return unit


def _outer_orders(degree: int, x: Array, y: Array, previous: Array) -> Array:
    """Return orders +l and -l, for l >= 2, from those of degree l - 1.

    Y[l, l] + i Y[l, -l] = sqrt((2l - 1) / 2l) (x + i y) (Y[l-1, l-1] + i Y[l-1, 1-l])
    """
    cosine, sine = previous[..., 0:1], previous[..., 1:2]
    product: Array = anp.concatenate([x * cosine - y * sine, x * sine + y * cosine], axis=-1)
    return math.sqrt((2 * degree - 1) / (2 * degree)) * product


def _inner_orders(
    degree: int, z: Array, radius_squared: Array, previous: Array, before: Array
) -> Array:
    """Return the orders |m| < l from degrees l - 1 (`previous`) and l - 2 (`before`).

    sqrt(l**2 - m**2) Y[l, m] = (2l - 1) z Y[l-1, m] - sqrt((l-1)**2 - m**2) r**2 Y[l-2, m]
    """
    m = np.array(orders_of(degree - 1))  # (2l - 1,)
    missing = np.zeros((*before.shape[:-1], 2))  # degree l - 2 has no orders +-(l - 1)
    before = anp.concatenate([missing, before], axis=-1)  # (..., 2l - 1)
    from_previous = (2 * degree - 1) * z * previous
    from_before = np.sqrt((degree - 1) ** 2 - m**2) * radius_squared * before
    inner: Array = (from_previous - from_before) / np.sqrt(degree**2 - m**2)
    return inner
