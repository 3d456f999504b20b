"""The step for an activation that is given by name or as a function."""

from collections.abc import Callable

import numpy as np
from autograd import make_vjp

from refnn.execution.tracing import Array, cast, constant, is_traced
from refnn.kernels.activations import ACTIVATIONS
from refnn.kernels.steps import Step


def activation_step(activation: str | Callable[[Array], Array]) -> Step:
    """The step for a name, or for a function, whose backward pass autograd then derives."""
    if isinstance(activation, str):
        return ACTIVATIONS[activation]

    def forward(x: Array) -> tuple[Array, Callable[[Array], Array]]:
        try:
            pullback, y = make_vjp(activation)(x)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"activation failed under autograd ({error}); write it with autograd.numpy"
            ) from error
        if np.shape(y) != x.shape:
            raise ValueError(f"activation returned shape {np.shape(y)}; expected {x.shape}")
        if (dtype := np.asarray(constant(y)).dtype).kind in "cO":  # as from plain np.where
            raise TypeError(f"activation returned {dtype}; expected floats, from autograd.numpy")
        if is_traced(y) and not is_traced(x):
            raise TypeError(
                "activation uses a value that autograd is differentiating; expected a function "
                "of its input alone. Build a layer with a learned activation from refnn's parts."
            )
        return cast(y, x.dtype) * 1, pullback  # a copy, as the pullback may hold y

    return Step(forward, lambda pullback, dy: cast(pullback(dy), dy.dtype))
