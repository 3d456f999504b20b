"""Array operations whose plain NumPy spelling is slow, or wrong under autograd.

Second derivatives come from autograd tracing the kernels, so all that a kernel does must trace.
Operators, ufuncs, indexing and `reshape` do. The rest is here, each with its derivative.
"""

import functools
import math
from typing import Any, TypeAlias

import numpy as np
from autograd.extend import Box, def_linear, defjvp, defvjp, notrace_primitive, primitive
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
Index: TypeAlias = Any


def is_traced(x: object) -> bool:
    """Whether autograd is differentiating with respect to `x`."""
    return isinstance(x, Box)


def constant(x: Array) -> Array:
    """The value of `x`, with no gradient flowing through it."""
    return _untraced(x) if isinstance(x, Box) else x


_untraced = notrace_primitive(lambda x: x)


@functools.lru_cache(maxsize=32)
def _filled(value: int, size: Any, dtype: DTypeLike) -> Array:
    return np.full(size, value, dtype)


def as_rows(x: Array) -> Array:
    """Flatten the leading axes: (..., n) -> (rows, n)."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


# A product with ones is several times faster than `sum` along a short axis.
def row_sum(x: Array) -> Array:
    """Sum over the last axis: (..., n) -> (..., 1)."""
    return (as_rows(x) @ _filled(1, x.shape[-1], x.dtype)).reshape(*x.shape[:-1], 1)


def token_sum(x: Array) -> Array:
    """Sum over the leading axes: (..., n) -> (n,)."""
    rows = as_rows(x)
    return _filled(1, len(rows), x.dtype) @ rows


def row_dot(a: Array, b: Array) -> Array:
    """Dot product over the last axis: (..., n), (..., n) -> (..., 1)."""
    if is_traced(a) or is_traced(b):
        return row_sum(a * b)
    return np.vecdot(a, b)[..., None]


def put(target: Array, index: Index, part: Array) -> Array:
    """`target[index] = part`, for a `target` that the caller owns. Use the result."""
    if is_traced(target) or is_traced(part):
        return replace(target, index) + _among_zeros(part, index, target.shape)
    target[index] = part
    return target


def put_product(target: Array, index: Index, a: Array, b: Array) -> Array:
    """`put(target, index, a @ b)`, without the copy."""
    if is_traced(target) or is_traced(a) or is_traced(b):
        return put(target, index, a @ b)
    np.matmul(a, b, out=target[index])
    return target


def accumulate(target: Array, index: Index, part: Array) -> Array:
    """`target[index] += part`, for a `target` that the caller owns. Use the result."""
    if is_traced(target) or is_traced(part):
        return put(target, index, target[index] + part)
    target[index] += part
    return target


@primitive
def _among_zeros(part: Array, index: Index, shape: tuple[int, ...]) -> Array:
    return put(np.zeros(shape, part.dtype), index, part)


def cast(x: Array, dtype: DTypeLike) -> Array:
    """`x` as a C-ordered array of `dtype`. Its gradient keeps the dtype of `x`."""
    return _cast(x, dtype) if isinstance(x, Box) else np.asarray(x, dtype, order="C")


_cast = primitive(cast)


@primitive
def replace(x: Array, where: Index, value: Array | float = 0.0) -> Array:
    """A copy of `x` with `x[where] = value`. Unlike a product with zero, this removes NaN."""
    x = x.copy()
    x[where] = value
    return x


@primitive
def positive_part(x: Array) -> Array:
    """max(x, 0), with slope 0 at 0 where autograd's `maximum` has 0.5."""
    return np.maximum(x, _filled(0, x.shape[-1:], x.dtype))  # a scalar 0 is not vectorised


@primitive
def normal_cdf(x: Array) -> Array:
    """Φ(x), accurate in the negative tail, where 1 + erf cancels."""
    from scipy.special import ndtr  # SciPy takes longer to import than all the rest

    return ndtr(x)


def normal_pdf(x: Array) -> Array:
    """φ(x) = Φ'(x)."""
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


defvjp(_among_zeros, lambda _, part, index, shape: lambda g: g[index])
def_linear(_among_zeros)
defvjp(_cast, lambda _, x, dtype: lambda g: cast(g, np.asarray(constant(x)).dtype))
def_linear(_cast)
defvjp(replace, lambda _, x, where, value=0.0: lambda g: replace(g, where))
defjvp(replace, lambda g, _, x, where, value=0.0: replace(g, where))
defvjp(positive_part, lambda _, x: lambda g: g * (x > 0))
defjvp(positive_part, lambda g, _, x: g * (x > 0))
defvjp(normal_cdf, lambda _, x: lambda g: g * normal_pdf(x))
defjvp(normal_cdf, lambda g, _, x: g * normal_pdf(x))
