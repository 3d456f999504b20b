"""A case: everything that a backend needs to compute one result."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from refnn.conformance.cases.formats import Format, format_of
from refnn.core.arrays import Array, Arrays, is_float
from refnn.execution.extremes import BLOCKING

if TYPE_CHECKING:
    from refnn.conformance.targets.target import Target


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Case:
    """Inputs, parameters and options. Every value is exact in `dtype`.

    After `dtype` and `config`, the arguments are the target's inputs, `params`, its optional
    inputs, `dy` and `seed`: `Case("float32", config, x, params)`. Each input is an attribute, as
    `case.x`.

    `dy` is the output's gradient, for a backward pass. `seed` feeds the random choices that a
    property makes about the case, and the judge's noise. `products` is what the backend declared.
    """

    dtype: str
    config: Any
    inputs: dict[str, Any]
    params: Arrays
    dy: Any
    seed: int
    products: str | None

    def __init__(self, dtype: str, config: Any, *values: Any, **named: Any) -> None:
        target = config.target
        order = (*target.inputs, "params", *target.optional, "dy", "seed")
        named |= zip(order, values, strict=False)
        inputs = dict.fromkeys(target.optional) | named.pop("inputs", {})
        inputs |= {
            name: named.pop(name) for name in (*target.inputs, *target.optional) if name in named
        }
        fields: dict[str, Any] = {"params": {}, "dy": None, "seed": 0, "products": None}
        if odd := (named.keys() - fields.keys()) | (target.inputs.keys() - inputs.keys()):
            raise TypeError(
                f"a case of {target.name} takes {', '.join(order)}; check {sorted(odd)}"
            )
        vars(self).update(fields | named, dtype=dtype, config=config, inputs=inputs)

    def __getattr__(self, name: str) -> Any:
        if name not in (inputs := vars(self).get("inputs", {})):
            raise AttributeError(f"this case has no {name!r}; its inputs are {', '.join(inputs)}")
        return inputs[name]

    @property
    def target(self) -> "Target":
        return self.config.target

    @property
    def layer(self) -> str:
        """The target's name."""
        return self.target.name

    @property
    def format(self) -> Format:
        return format_of(self.dtype)

    @property
    def first(self) -> Array:
        """The first input, such as x or q."""
        return self.inputs[next(iter(self.target.inputs))]

    @property
    def masks(self) -> Arrays:
        """The optional inputs that are present."""
        return {n: x for n in self.target.optional if (x := self.inputs[n]) is not None}

    @property
    def arrays(self) -> Arrays:
        """Every array, under the name that it has in a case file."""
        named = {n: self.inputs[n] for n in self.target.inputs}
        named |= {f"params.{name}": value for name, value in self.params.items()} | self.masks
        return named if self.dy is None else named | {"dy": self.dy}

    def but(self, **changes: Any) -> Self:
        """A copy with some fields, inputs, options or arrays (as in `arrays`) replaced."""
        copy = object.__new__(type(self))
        fields = vars(copy)
        fields.update(vars(self))
        for name, value in changes.items():
            if name in self.inputs:
                fields["inputs"] = fields["inputs"] | {name: value}
            elif name.startswith("params."):
                fields["params"] = fields["params"] | {name.removeprefix("params."): value}
            elif name in fields:
                fields[name] = value
            else:
                fields["config"] = dataclasses.replace(fields["config"], **{name: value})
        return copy

    def mapped(self, function: Callable[[Array], Array]) -> Self:
        """A copy with `function` applied to every array."""
        return self.but(**{name: function(array) for name, array in self.arrays.items()})

    def floats_mapped(self, function: Callable[[Array], Array]) -> Self:
        return self.mapped(lambda array: function(array) if is_float(array.dtype) else array)

    def __repr__(self) -> str:
        shown = {name: x for name, x in self.inputs.items() if x is not None}
        arrays = ", ".join(f"{name}={a.dtype}{list(a.shape)}" for name, a in shown.items())
        return f"Case({self.dtype}, {self.config}, {arrays}, seed={self.seed})"


def gradient_name(array: str) -> str:
    """What the gradient of an array of a case is called: "dx" or "grads.weight"."""
    return "grads" + array.removeprefix("params") if array.startswith("params.") else "d" + array


def blocks(mask: Array) -> Array:
    """Where a boolean or float mask blocks."""
    return mask if mask.dtype == bool else mask <= BLOCKING


def additive(mask: Array, dtype: Any) -> Array:
    """A boolean or float mask as a float one."""
    return (np.where(mask, -np.inf, 0) if mask.dtype == bool else mask).astype(dtype)


def causal_mask(length: int) -> Array:
    return np.triu(np.ones((length, length), bool), 1)
