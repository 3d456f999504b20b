"""Make a hand-written backward pass the VJP of its forward pass."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import autograd
import numpy as np
from autograd.extend import Box, defjvp, defjvp_argnums, defvjp, defvjp_argnums, primitive, vspace
from autograd.tracer import getval, isbox

from refnn.core.arrays import Array, Arrays, real_array
from refnn.core.bridge import Leaves, Traced, only, register_array

Forward = Callable[[Arrays], tuple[Array, Any]]
Backward = Callable[[Any, Array, Sequence[str]], Arrays]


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

        return call_pair(run, pull, {str(n): array for n, array in enumerate(arrays)}, {})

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


def call_pair(
    forward: Forward, backward: Backward, inputs: Arrays, parameters: Mapping[str, Array]
) -> Array:
    """`forward(inputs | parameters)[0]`, differentiated with `backward(saved, dy, wanted)`.

    `backward` returns at least the gradients that `wanted` names. For second derivatives autograd
    traces both functions, with the first input and `dy` traced, so that updating a value derived
    from them in place is safe.
    """
    if isinstance(parameters, Traced) and not any(map(isbox, parameters.plain.values())):
        call = _Call(forward, backward, list(inputs), parameters.plain)
        return _run(call, *inputs.values(), parameters.whole)
    arrays = {**inputs, **parameters}
    return _run(_Call(forward, backward, list(arrays), {}), *arrays.values())


@dataclass
class _Call:
    forward: Forward
    backward: Backward
    names: list[str]
    parameters: Arrays  # if there are any, one more value holds them all
    saved: Any = None

    def arrays(self, values: Sequence[Any]) -> Arrays:
        is_traced = self.parameters and isbox(values[-1])
        own = Traced(values[-1], self.parameters) if is_traced else self.parameters
        return {**dict(zip(self.names, values, strict=False)), **own}


@primitive
def _run(call: _Call, *values: Any) -> Array:
    y, call.saved = call.forward(call.arrays(values))
    if isinstance(y, np.ndarray) and y.dtype.kind == "V":
        register_array(y.dtype.type)  # autograd does not know bfloat16 scalars, such as y.sum()
    return y


def _pullback(argnums: Sequence[int], y: Array, args: Any, kwargs: Any) -> Callable[[Array], Any]:
    call, first, *others = args
    inputs = [call.names[argnum - 1] for argnum in argnums if argnum <= len(call.names)]
    parameters = (
        [n for n in call.parameters if n in getval(args[-1])]
        if argnums[-1] > len(call.names)
        else []
    )
    outer = next(filter(isbox, args), None)

    def pullback(dy: Array) -> list[Any]:
        saved = call.saved
        if outer is not None:
            # To an outer derivative the saved values are constants, which is silently wrong.
            dy, values = _traced_like(dy, outer), (_traced_like(first, outer), *others)
            _, saved = call.forward(call.arrays(values))
        grads = call.backward(saved, dy, inputs + parameters)
        together = [_together({name: grads[name] for name in parameters})] if parameters else []
        return [grads[name] for name in inputs] + together

    return pullback


def _together(grads: Arrays) -> Any:
    if not any(map(isbox, grads.values())):
        return Leaves(grads)
    singles = (only(gradient, name, [gradient]) for name, gradient in grads.items())
    return functools.reduce(vspace(Leaves()).add, singles)


def _pushforward(argnums: Sequence[int], tangents: Any, y: Array, *call: Any) -> Array:
    """Forward mode: the backward pass is linear in dy, and this is its transpose."""
    pullback = _pullback(argnums, y, *call)
    transposed, _ = autograd.make_vjp(lambda dy: autograd.list(pullback(dy)))(vspace(y).zeros())
    return transposed(list(tangents))


@primitive
def _traced_like(x: Array, traced: Any) -> Array:
    return x


defvjp_argnums(_run, _pullback)
defjvp_argnums(_run, _pushforward)
defvjp(_traced_like, lambda *_: lambda g: g, None)
defjvp(_traced_like, lambda g, *_: g, None)
