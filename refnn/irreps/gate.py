"""An equivariant nonlinearity: scale each feature by a function of its invariant component."""

from collections.abc import Callable

from numpy.typing import ArrayLike

from refnn.execution.tracing import Array, cast, logistic
from refnn.irreps._arrays import to_float64
from refnn.irreps.layout import layout_of


def sigmoid(x: ArrayLike) -> Array:
    """Return 1 / (1 + exp(-x)). It and its derivatives are accurate in both tails."""
    x, dtype = to_float64(x, "x")
    return cast(logistic(x), dtype)


def gate(x: ArrayLike, function: Callable[[Array], ArrayLike] = sigmoid) -> Array:
    """Return y[..., p, n, f] = function(x[..., 0, 0, f]) x[..., p, n, f].

    The "0+" component is unchanged by rotation and inversion, so the gate commutes with both.
    `function` maps a float64 array of shape (..., 1, 1, F) to one of the same shape. It is the
    factor, and not the activation: the scalars s become function(s) s. So the default gives SiLU,
    `gate(x, lambda s: s > 0)` gives e3x's `relu`, and `gate(x, relu)` would square them.
    """
    x, dtype = to_float64(x, "x")
    layout_of(x.shape)
    if not callable(function):
        raise TypeError(f"function must be callable, such as sigmoid, got {function!r}")
    scalars = 1 * x[..., :1, :1, :]  # a copy, in case the function works in place
    factors, _ = to_float64(function(scalars), "the result of function")
    if factors.shape != scalars.shape:
        raise ValueError(
            f"function must keep the shape of its argument, {scalars.shape}, got {factors.shape}"
        )
    return cast(factors * x, dtype)
