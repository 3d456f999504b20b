"""Make a forward/backward pair into a function that autograd differentiates with that backward."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.extend import Box

from refnn.core.arrays import Array, Arrays, real_array
from refnn.core.bridge import call_pair


def differentiable(
    forward: Callable[..., tuple[Array, Any]], backward: Callable[[Any, Array], Any]
) -> Callable[..., Array]:
    """The function `f(*arrays, **constants) = y`, whose derivatives come from `backward`.

    `forward(*arrays, **constants)` returns `(y, saved)`. `backward(saved, dy)` returns a gradient
    for each array: a tuple, or just the gradient if there is one array. Second derivatives and
    forward mode work when autograd can trace both functions.
    """

    def function(*arrays: Array, **constants: Any) -> Array:
        if traced := [name for name, value in constants.items() if isinstance(value, Box)]:
            raise TypeError(
                f"autograd is differentiating the keyword {traced[0]}; expected a constant. "
                "Pass it by position, and return its gradient from backward."
            )

        def run(values: Arrays) -> tuple[Array, Any]:
            result = forward(*values.values(), **constants)
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError(f"forward returned a {type(result).__name__}; expected (y, saved)")
            return real_array(result[0], "the output of forward"), result[1]

        def pull(saved: Any, dy: Array, wanted: Sequence[str]) -> Arrays:
            return _checked(backward(saved, dy), arrays, wanted)

        return call_pair(run, pull, {str(n): array for n, array in enumerate(arrays)})

    return function


def _checked(grads: Any, arrays: Sequence[Array], wanted: Sequence[str]) -> Arrays:
    """Autograd would broadcast a misshapen gradient without a word."""
    grads = grads if isinstance(grads, tuple | list) else (grads,)
    if len(grads) != len(arrays):
        raise ValueError(
            f"backward returned {len(grads)} gradients; expected {len(arrays)}, one for each "
            "positional argument. Pass arguments that have no gradient by keyword."
        )
    for n in map(int, wanted):
        shape = None if grads[n] is None else np.shape(grads[n])
        if shape != np.shape(arrays[n]):
            raise ValueError(
                f"backward returned a gradient of shape {shape} for argument {n}; "
                f"expected {np.shape(arrays[n])}"
            )
    return {name: grads[int(name)] for name in wanted}
