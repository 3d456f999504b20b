"""An array type on which NumPy's operations round as a backend's would.

The kernels, and a user's own function, run on it unchanged. An operation is modelled, or refused.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import VSpace
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace

from refnn.conformance.judging.rounding import Rounding, Systematic
from refnn.core.arrays import Array
from refnn.execution.tracing import Watched, is_traced

ROUNDING: ContextVar[Systematic] = ContextVar("rounding")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT = _names(
    "maximum minimum fmax fmin negative positive absolute fabs sign floor ceil rint trunc "
    "clip copysign conjugate"
)
# Functions that only move or choose values; that NumPy builds from ufuncs; and sums of products.
_MOVING = _names("""
    append array_split atleast_1d atleast_2d atleast_3d block broadcast_arrays broadcast_to choose
    clip column_stack compress concatenate copy copyto delete diag diagonal dstack empty_like
    expand_dims flip fliplr flipud full_like hsplit hstack insert matrix_transpose median moveaxis
    nan_to_num ones_like pad partition put_along_axis ravel real repeat reshape roll rollaxis select
    sliding_window_view sort split squeeze stack swapaxes take take_along_axis tile transpose tril
    triu unstack vsplit vstack where zeros_like
""")
_COMPOSITE = _names("""
    amax amin around astype average cumprod cumsum diff kron matmul max mean min nanmax nanmean
    nanmin nansum prod ptp round std sum trace var vecdot
""")
_PRODUCTS = _names("convolve correlate dot einsum inner outer tensordot vdot")


class NotModelled(TypeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"the reference uses {name}, whose rounding refnn does not model, so no tolerance can "
            "be derived; expected real arithmetic, reductions, products and indexing"
        )


class Noisy(Watched):
    terms: float = 0  # it is a product of this many terms, with nothing but addends since
    addends = 0
    is_peak = False  # it is a maximum
    shift: Array | None = None  # it is x − max(x), or the exponential of that

    def __array_finalize__(self, source: Any) -> None:
        if getattr(source, "terms", 0):
            self.terms, self.addends = source.terms, source.addends

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self.__array_finalize__(value)  # a buffer of products may get its bias later

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        rounding, name, kinds = ROUNDING.get(), ufunc.__name__, set(map(type, inputs))
        if not kinds <= _UNTRACED and any(map(is_traced, inputs)):
            return NotImplemented  # autograd unwraps its own values first
        is_constant, target = Noisy not in kinds, None
        operands = [_operand(x, rounding, is_constant) for x in inputs]
        if options:
            (target,) = options.pop("out", (None,))
            if np.dtype(options.get("dtype") or int).kind == "f":
                del options["dtype"]  # a sum in float32 is what the noise stands for
            options = {key: plain(value) for key, value in options.items()}
        if name == "matmul" and np.ndim(operands[0]) > 1 < np.ndim(operands[1]):
            operands = [rounding.operand(x) for x in operands]
        if target is not None and options.get("where", True) is not True and method == "__call__":
            options["out"] = plain(target).copy()
        y = getattr(ufunc, method)(*operands, **options)
        if method == "at":
            if name == "add" and isinstance(inputs[0], Noisy):
                _round_scattered(rounding, *operands)
            return None
        if isinstance(y, tuple) or (y := np.asarray(y)).dtype.kind == "c":
            raise NotModelled(f"numpy.{name}")
        if (is_float := y.dtype.char == "d") and not _is_exact(rounding, name, operands):
            y = _rounded(rounding, ufunc, method, inputs, operands, options, y)
            y = rounding.rounded(y, is_constant)
        if target is not None:
            plain(target)[...] = y
        elif is_float or (is_constant and y.dtype.kind == "i"):
            target = y.view(Constant if is_constant else Noisy)
        if not isinstance(target, Noisy):
            return y if target is None else target
        _remember(target, name, method, inputs)
        return target

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if not all(issubclass(kind, np.ndarray) for kind in types):
            return NotImplemented
        if name in _COMPOSITE:
            return super().__array_function__(function, types, args, kwargs)
        if name in _REWRITTEN:
            return _REWRITTEN[name](*args, **kwargs)
        if name in _PRODUCTS and "out" not in kwargs:
            return _product(functools.partial(function, **kwargs), args)
        result = function(*plain(args), **{key: plain(x) for key, x in kwargs.items()})
        if name in _MOVING:
            is_data = name.endswith("_like") or Noisy in types
            if is_data and sys._getframe(1).f_code.co_name == "concatenate_args":
                return noisy(result, _Joined)

            return noisy(result, Noisy if is_data else Constant)
        parts = result if isinstance(result, tuple | list) else [result]
        if any(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc" for x in parts):
            raise NotModelled(f"{function.__module__}.{name}")
        return result

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        """A cast to float32 means "no less than float32" in a reference, which stays float64."""
        dtype = np.dtype(dtype)
        is_float = dtype.kind in "fV"
        converted = plain(self).astype(np.float64 if is_float else dtype, *args, **kwargs)
        return converted.view(type(self)) if is_float else converted

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return np.dot(self, other)


class Constant(Noisy):
    """An array that depends on no input, such as a table of angles."""


_UNTRACED = {Noisy, np.ndarray, float, int}


class _Joined(Noisy):
    """For autograd's `concatenate`, which asks for a plain view of its result."""

    def view(self, *_: Any) -> Any:  # type: ignore[override]
        return np.ndarray.view(self, Noisy)


class _NoisyBox(ArrayBox):
    """With this, autograd differentiates a function that is written with plain NumPy."""

    __slots__ = ()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        home = anp.linalg if function.__module__.startswith("numpy.linalg") else anp
        found = getattr(home, function.__name__, None)
        if found is None or found is function:
            raise NotModelled(f"{function.__module__}.{function.__name__} under autograd")
        return found(*args, **kwargs)


for _kind in (Noisy, Constant):
    _NoisyBox.register(_kind)
    VSpace.register(_kind, ArrayVSpace)
VSpace.register(_NoisyBox, lambda box: ArrayVSpace(box._value))


def plain(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(plain, x))
    return x.view(np.ndarray) if isinstance(x, Noisy) else x


def noisy(x: Any, kind: type[Noisy] = Noisy) -> Any:
    if type(x) in (tuple, list):
        return type(x)(noisy(each, kind) for each in x)
    is_float = isinstance(x, np.ndarray | np.generic) and x.dtype == np.float64
    return np.asanyarray(x).view(kind) if is_float else x


def _operand(x: Any, rounding: Systematic, is_constant: bool) -> Any:
    if type(x) is Noisy:
        return x.view(np.ndarray)
    if rounding.constants is None or not isinstance(x, np.ndarray) or x.dtype.kind != "f":
        return plain(x)
    if type(x) is np.ndarray:
        rounding.constants.append(float(np.nan_to_num(x, posinf=0, neginf=0).sum()))
    x = plain(x).astype(np.float64)
    return x if is_constant or (x == 1).all() else rounding.rounded(x)  # a backend stores a table


def _is_exact(rounding: Systematic, name: str, operands: Any) -> bool:
    if name == "multiply":  # by a gate
        return any(getattr(x, "dtype", None) == np.bool_ for x in operands)
    if name == "add" and rounding.constants is not None and len(operands) == 2:
        # Autograd broadcasts a maximum by adding zeros, and then looks for where it came from.
        return not all(map(np.any, operands))
    return name in _EXACT


def _rounded(
    rounding: Systematic,
    ufunc: Any,
    method: str,
    inputs: Any,
    operands: Any,
    options: Any,
    y: Array,
) -> Array:
    """`y` with the errors that come before its last rounding."""
    name, first = ufunc.__name__, operands[0]
    if name in ("matmul", "vecdot"):
        a, b = operands
        # A sum over tokens multiplies by a vector of ones, from the left.
        role = "row" if name == "vecdot" or b.ndim == 1 else "tokens" if a.ndim == 1 else "product"
        return rounding.summed(y, a.shape[-1], lambda: ufunc(a * a, b * b, **options), role)
    if not isinstance(rounding, Rounding) or not y.size:
        return y
    if method == "reduce" and name == "add":
        role = "tokens" if first.ndim > 1 and 0 in np.atleast_1d(options.get("axis", 0)) else "row"
        return rounding.summed(
            y, first.size // y.size, lambda: np.add.reduce(first * first, **options), role
        )
    if method == "accumulate" and name == "add":
        return y + np.cumsum(
            rounding.jitter(0.42 * rounding.wide.unit * y, y.shape), options.get("axis", 0)
        )
    if method not in ("__call__", "outer"):
        count = first.size / y.size if method == "reduce" else y.shape[options.get("axis", 0)]
        return y + rounding.jitter(rounding.wide.unit * count**0.5 * y, y.shape)
    if name == "add":
        for product, other in (inputs, inputs[::-1]):
            if getattr(product, "terms", 0):
                y = rounding.started_at(y, plain(other), product.terms)
                # Autocast adds a bias or a mask in the product's format.
                return (
                    y if product.addends or rounding.narrow is rounding.grid else rounding.narrow(y)
                )
    elif name in ("ndtr", "erf"):
        # Backends take Φ as (1 + erf) / 2, with an erf that is good to a few last places.
        erf = y if name == "erf" else rounding.rounded(2 * y - 1)
        size = erf if name == "erf" else 1  # a polynomial for Φ has an absolute error
        erf = erf + rounding.jitter(2 * rounding.wide.unit * size, y.shape)
        return erf if name == "erf" else (1 + erf) / 2
    elif name == "divide" and (shift := getattr(inputs[0], "shift", None)) is not None:
        return rounding.weighted(y, shift) if y.ndim == shift.ndim > 0 else y
    return y


def _round_scattered(rounding: Systematic, total: Array, index: Any, terms: Any) -> None:
    """Give the sums that `np.add.at` has left in `total` their errors."""
    counts, squares = np.zeros(total.shape), np.zeros(total.shape)
    np.add.at(counts, index, 1.0)
    np.add.at(squares, index, np.square(terms))
    sums = rounding.summed(total, counts.max(initial=1), lambda: squares, "tokens")
    np.copyto(total, rounding.rounded(sums), where=counts > 0)


def _remember(y: Noisy, name: str, method: str, inputs: Any) -> None:
    """Note how `y` came about, where a backend may fuse that with what follows."""
    terms, addends, shift = 0.0, 0, None
    if name == "matmul" and y.ndim > 1:
        terms = inputs[0].shape[-1] if min(map(np.ndim, inputs)) > 1 else 0
    elif name == "add" and method == "__call__":
        product = inputs[getattr(inputs[1], "terms", 0) > getattr(inputs[0], "terms", 0)]
        if getattr(product, "addends", 2) < 2:  # a bias and a residual
            terms, addends = product.terms, product.addends + 1
    elif name == "subtract" and method == "__call__" and getattr(inputs[1], "is_peak", False):
        shift = plain(inputs[1])
    elif name == "exp":
        shift = inputs[0].shift
    y.terms, y.addends, y.shift = terms, addends, shift
    y.is_peak = name == "maximum" and method == "reduce"


def _product(function: Callable[..., Any], args: Any) -> Any:
    """A function that is linear in each of its arrays."""
    rounding = ROUNDING.get()
    args = [_operand(x, rounding, False) for x in args]

    def of(change: Callable[[Array], Array]) -> Array:
        is_operand = (isinstance(x, np.ndarray) and x.dtype.kind == "f" for x in args)
        return np.asarray(
            function(*(change(x) if it else x for x, it in zip(args, is_operand, strict=True)))
        )

    y, count = of(rounding.operand), float(of(np.ones_like).max(initial=1))
    result = noisy(rounding.rounded(rounding.summed(y, count, lambda: of(np.square), "product")))
    result.terms = count
    return result


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = isinstance(axis, int) or x.ndim == 1
    if ord in (None, "fro") or (is_vector and ord == 2):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if not is_vector or not ord >= 1:
        raise NotModelled(f"numpy.linalg.norm with ord={ord}")
    if ord == np.inf:
        return np.abs(x).max(axis, keepdims=keepdims)
    return (np.abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def _cross(a: Any, b: Any, axis: int = -1) -> Any:
    def turned(x: Any, steps: int) -> Any:
        return np.roll(x, -steps, axis)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


_REWRITTEN: dict[str, Callable[..., Any]] = {"norm": _norm, "cross": _cross}
