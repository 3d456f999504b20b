"""Array operations whose plain NumPy spelling is slow, or wrong under autograd.

Second derivatives come from autograd tracing the kernels, so all that a kernel does must trace.
Operators, ufuncs, indexing and `reshape` do. The rest is here, each with its derivative.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import autograd.numpy as anp
import numpy as np
from autograd.extend import Box, def_linear, defjvp, defvjp, notrace_primitive, primitive
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
Index: TypeAlias = Any
einsum = anp.einsum  # its gradient is right only where no axis broadcasts


class Watched(np.ndarray):
    """The base of arrays that see each operation, as the kit's noise does. Layers keep the type."""


def as_array(x: Any) -> Array:
    return x if isinstance(x, Watched) else np.asarray(x)


def empty(shape: tuple[int, ...], like: Array) -> Array:
    """An array to fill, with the dtype of `like`, and watched if that is."""
    array = np.empty(shape, like.dtype)
    return array.view(type(like)) if isinstance(like, Watched) else array


def zeros(shape: tuple[int, ...], like: Array) -> Array:
    array = np.zeros(shape, like.dtype)
    return array.view(type(like)) if isinstance(like, Watched) else array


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
    return x.reshape(-1 if x.size else math.prod(x.shape[:-1]), x.shape[-1])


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
    if isinstance(a, Box) or isinstance(b, Box):
        return row_sum(a * b)
    return np.vecdot(a, b)[..., None]


def matmul_by_block(x: Array, matrices: Sequence[tuple[Index, Array]]) -> Array:
    """`x[at] @ matrix` at each index of the first two axes: (p, m, n, i) -> (p, m, n, j)."""
    shape = (*x.shape[:3], (first := matrices[0][1]).shape[1])
    if first.size > 2048 and shape[2] < len(first):  # then the rows are cheaper to move
        y = empty(shape, x)
        for at, matrix in matrices:
            rows = x[at]
            y = put(y, at, (as_rows(rows) @ matrix).reshape(len(rows), *shape[2:]))
        return y
    stack = empty((*shape[:2], *first.shape), x)
    for at, matrix in matrices:
        stack = put(stack, at, matrix)
    if type(x) is not np.ndarray or type(stack) is not np.ndarray:
        return x @ stack
    return np.matmul(x, stack, np.empty_like(x, shape=shape))  # in x's order, which saves a copy


def outer_sum(a: Array, b: Array) -> Array:
    """The sum of the rows' outer products: (m, n, i), (m, n, j) -> (i, j)."""
    if a.shape[1] < a.shape[2] or len(a) == 1:  # then joining the rows moves less than m results do
        return as_rows(a).T @ as_rows(b)
    return (a.swapaxes(1, 2) @ b).sum(0)


def unit_of_extreme_rows(x: Array, std: Array, eps: float) -> Array | None:
    """A power of two near each row's size where std² is out of range, and 1 elsewhere; or None."""
    std = np.asarray(constant(std))
    least = 1e-150 if std.itemsize == 8 else 1e-15
    if std.max(initial=0) < np.inf and (eps > least**2 or std.min(initial=1) > least):
        return None
    size = np.abs(np.asarray(constant(x))).max(-1, keepdims=True)
    is_extreme = (std <= least) | (~(std < np.inf) & (size > 1 / least))
    return np.ldexp(np.ones_like(std), np.where(is_extreme, np.frexp(size)[1] - 1, 0))


def needed_shift(scores: Array) -> Array | None:
    """The maximum of each row whose exponentials could overflow or vanish, and else 0; or None."""
    x = constant(scores)
    is_plain = x.size and not isinstance(x, Watched)  # the kit's noise stands for shifting backends
    if is_plain and x.max() < 60 and x[..., 0].min() > -20:  # quicker than each row's maximum
        return None
    peak = x.max(-1, keepdims=True, initial=np.finfo(x.dtype).min)  # finite, to avoid −∞ − (−∞)
    if not is_plain:
        return peak
    is_needed = ~((peak < 60) & (peak > -20))  # by row, so that no row changes a bit of another
    return np.where(is_needed, peak, 0) if is_needed.any() else None


def put(target: Array, index: Index, part: Any) -> Array:
    """`target[index] = part`, for a `target` that the caller owns. Use the result."""
    if isinstance(target, Box) or isinstance(part, Box):
        return replace(target, index) + _among_zeros(part, index, target.shape)
    target[index] = part
    return target


def accumulate(target: Array, index: Index, part: Array) -> Array:
    """`target[index] += part`, for a `target` that the caller owns. Use the result."""
    if isinstance(target, Box) or isinstance(part, Box):
        return put(target, index, target[index] + part)
    target[index] += part
    return target


@primitive
def sliced(x: Array, index: Index) -> Array:
    """`x[index]` for slices, whose gradient autograd would scatter one element at a time."""
    return x[index]


@primitive
def _among_zeros(part: Array, index: Index, shape: tuple[int, ...]) -> Array:
    return put(zeros(shape, part), index, part)


def cast(x: Array, dtype: DTypeLike) -> Array:
    """`x` as a C-ordered array of `dtype`. Its gradient keeps the dtype of `x`."""
    if isinstance(x, Box):
        return _cast(x, dtype)
    return x if isinstance(x, Watched) and x.dtype.kind == "f" else np.asarray(x, dtype, order="C")


_cast = primitive(cast)


def _gradient_dtype(x: Array) -> np.dtype[Any]:
    dtype = np.asarray(constant(x)).dtype
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


@primitive
def add_rows(rows: Array, indices: Array, count: int) -> Array:
    """`total[indices] += rows` on `count` rows of zeros, where a repeated index adds each time."""
    # In half precision, the sum for a frequent index would soon stop growing.
    terms = cast(rows, np.promote_types(rows.dtype, np.float32))
    shape = rows.shape[indices.ndim :]
    width = math.prod(shape)
    total = zeros((count * width,), terms)
    places = indices[..., None].astype(np.intp) * width + np.arange(width)
    np.add.at(total, places.ravel(), terms.ravel())  # it is fast only in one dimension
    return cast(total.reshape(count, *shape), rows.dtype)


def summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of an array of this shape, from that of the array that it was broadcast to."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return gradient.sum(axes, keepdims=True).reshape(shape)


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
    if type(x) is np.ndarray and x.dtype == np.float32:
        cdf, flat = np.empty(x.size, x.dtype), x.ravel()
        for start in range(0, x.size, 2**16):  # in cache
            _normal_cdf_in_float32(flat[start : start + 2**16], cdf[start : start + 2**16])
        return cdf.reshape(x.shape)
    from scipy.special import ndtr  # SciPy takes longer to import than all the rest

    return ndtr(x)


# Φ(−a) exp(a² / 2) as a polynomial in t = 2.5 / (2.5 + a), from t⁸ down to t: a minimax fit of the
# relative error over 1 + a² / 2, which is how much Φ magnifies a rounding of a.
_TAIL = np.array(
    [
        *(-0.0370106487, 0.188114059, -0.348287481, 0.2226432),
        *(0.00647476613, 0.150789715, 0.157603681, 0.159672693),
    ],
    np.float32,
)


def _normal_cdf_in_float32(x: Array, out: Array) -> None:
    """SciPy's is not vectorised. This is within 2⁻²² of it, in a fifth of the time."""
    t = np.abs(x)
    t += 2.5
    np.divide(2.5, t, t)
    tail = np.multiply(t, _TAIL[0], out)
    for coefficient in _TAIL[1:]:
        tail += coefficient
        tail *= t
    np.multiply(x, -0.5, t)
    t *= x
    tail *= np.exp(t, t)  # Φ(−|x|)
    np.abs(np.subtract(x > 0, tail, out), out)


@primitive
def logistic(x: Array) -> Array:
    """1 / (1 + exp(−x)). It and its slope, s(x) s(−x), are accurate in both tails."""
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))  # neither can overflow


def normal_pdf(x: Array) -> Array:
    """φ(x) = Φ'(x)."""
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


defvjp(sliced, lambda _, x, index: lambda g: _among_zeros(g, index, x.shape))
def_linear(sliced)
defvjp(
    _among_zeros, lambda _, part, index, shape: lambda g: summed_to(sliced(g, index), part.shape)
)
def_linear(_among_zeros)
defvjp(_cast, lambda _, x, dtype: lambda g: cast(g, _gradient_dtype(x)))
def_linear(_cast)
defvjp(add_rows, lambda _, rows, indices, count: lambda g: g[indices])
def_linear(add_rows)
defvjp(replace, lambda _, x, where, value=0.0: lambda g: replace(g, where))
defjvp(replace, lambda g, _, x, where, value=0.0: replace(g, where))
defvjp(positive_part, lambda _, x: lambda g: g * (x > 0))
defjvp(positive_part, lambda g, _, x: g * (x > 0))
defvjp(normal_cdf, lambda _, x: lambda g: g * normal_pdf(x))
defjvp(normal_cdf, lambda g, _, x: g * normal_pdf(x))
defvjp(logistic, lambda s, x: lambda g: g * s * logistic(-x))
defjvp(logistic, lambda g, s, x: g * s * logistic(-x))
