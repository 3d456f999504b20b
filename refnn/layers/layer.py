"""What the built-in layers share: parameters, dtypes, and one kernel behind three ways to call."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from refnn.core import inference, tree
from refnn.core.arrays import (
    Array,
    Arrays,
    Seed,
    Shape,
    checked_dy,
    checked_shape,
    generator,
    is_float,
    is_shape,
    real_array,
)
from refnn.core.bridge import call_pair
from refnn.core.inference import Specs
from refnn.core.module import Module
from refnn.core.names import mismatches, require_match
from refnn.kernels.dropout import NO_DROP, Drop
from refnn.kernels.steps import Steps, Tape
from refnn.kernels.traceable import cast, is_traced
from refnn.layers import options

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
DType = np.dtype[Any]


class Saved(NamedTuple):
    """What `forward` hands to `backward`."""

    module: "Layer"
    kernel: Any
    output_shape: tuple[int, ...]
    inputs: Arrays
    dtype: DType
    working_dtype: DType


@functools.cache
def _promoted(default: DType, *dtypes: DType) -> DType:
    floats = {dtype for dtype in dtypes if is_float(dtype)} or {default}
    if len(floats) == 1:
        return floats.pop()
    return FLOAT64 if FLOAT64 in floats else FLOAT32  # float32 holds both half types


class Layer(Module):
    """A module with a hand-written backward pass, which autograd uses too.

    A subclass gives `_output_shape`, `_parameter_specs`, `_default_steps`, `_forward` and
    `_backward`.
    """

    _: dataclasses.KW_ONLY
    dtype: Any = None
    param_dtype: Any = FLOAT32
    _weights: Arrays = dataclasses.field(default_factory=dict, repr=False)
    _has_children: ClassVar[bool] = False
    _steps: Steps | None = dataclasses.field(default=None, repr=False)  # the replaced ones

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The hand-written passes would know of neither.
        if cls._declared or ("__call__" in vars(cls) and "forward" not in vars(cls)):
            raise TypeError(
                f"{cls.__name__} adds a Parameter or a __call__ to a built-in layer; "
                "subclass refnn.Module, and hold the layer in a field"
            )

    def __post_init__(self) -> None:
        options.check(self, dtype=options.optional_float_dtype, param_dtype=options.float_dtype)
        if self._weights:  # from dataclasses.replace, whose new options must fit them
            require_match(self._weights, self._best_fit(self._weights), type(self).__name__)

    def __call__(self, x: ArrayLike) -> Array:
        return self._call(self._inputs(x))

    def forward(self, x: ArrayLike) -> tuple[Array, Saved]:
        """The output, and what `backward` needs."""
        return self._run(self._inputs(x))

    def backward(self, saved: Saved, dy: ArrayLike) -> tuple[Array, Arrays]:
        """The gradients of the input and of the parameters, given that of the output."""
        self._require_own(saved, Saved)
        dy = checked_dy(dy, saved.output_shape)
        grads = self._pull(saved, dy, ["x", *self._weights])
        dx = grads.pop("x")
        return (dx * 1 if dx is dy else dx), grads

    def init(self, x: Any, rng: Seed = None, **kwargs: Any) -> Self:
        """A new layer with fresh parameters for inputs like `x`: an array, or a shape with None."""
        inspect.signature(self.__call__).bind(x, **kwargs)  # refuses a misspelt keyword
        shape = checked_shape(x) if is_shape(x) else real_array(x, "x").shape
        return self._holding(inference.drawn(self, shape, generator(rng)))

    def output_shape(self, shape: Sequence[int | None]) -> Shape:
        """Check an input's shape, where None is an unknown size, and return the output's."""
        return self._output_shape(checked_shape(shape))

    @property
    def steps(self) -> Steps:
        """The named forward/backward pairs that the layer chains together."""
        return {**self._default_steps(), **(self._steps or {})}

    def with_steps(self, steps: Steps) -> Self:
        """A new layer with some of its steps replaced. It runs them in order, on one thread."""
        if unknown := sorted(steps.keys() - self.steps.keys()):
            raise ValueError(f"steps has {unknown}; expected names among {list(self.steps)}")
        if odd := [name for name, step in steps.items() if not hasattr(step, "backward")]:
            raise TypeError(f"step {odd[0]!r} is no Step; expected Step(forward, backward)")
        replaced = {**(self._steps or {}), **steps}
        return tree.rebuilt(self, lambda _, layer: vars(layer).update(_steps=replaced))

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_weights"][name]
        except KeyError:
            hint = "" if vars(self).get("_weights") else ", and no parameters before its init"
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}") from None

    def _output_shape(self, shape: Shape) -> Shape:
        return shape

    def _parameter_specs(self, input_shape: Any) -> Specs:
        """Each parameter's shape and initialiser."""
        return {}

    def _default_steps(self) -> Steps:
        raise NotImplementedError

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        """The kernel. `arrays` holds "x", the parameters and any masks, in the working dtype."""
        raise NotImplementedError

    def _backward(self, saved: Any, dy: Array, wanted: Collection[str]) -> Arrays:
        raise NotImplementedError

    def _inputs(self, x: ArrayLike) -> Arrays:
        x = real_array(x, "x")
        inference.require_parameters(self, x)
        self._output_shape(x.shape)
        return {"x": x, **self._weights}

    def _call(self, arrays: Arrays, drop: Drop = NO_DROP) -> Array:
        if any(map(is_traced, arrays.values())):
            return call_pair(lambda values: self._run(values, drop), self._pull, arrays)
        if inference.is_probing(self):
            shape: Any = self._output_shape(arrays["x"].shape)
            return np.zeros(shape, self._dtypes(arrays["x"])[0])
        return self._run(arrays, drop, keep=False)[0]

    def _dtypes(self, x: Array) -> tuple[DType, DType]:
        """The dtype of the result, and the dtype to compute in."""
        dtype = self.dtype
        if dtype is None:
            dtype = _promoted(self.param_dtype, x.dtype, *[w.dtype for w in self._weights.values()])
        return dtype, (FLOAT64 if dtype == FLOAT64 else FLOAT32)

    @np.errstate(all="ignore")  # as in the frameworks, NaN and ∞ just propagate
    def _run(self, arrays: Arrays, drop: Drop = NO_DROP, keep: bool = True) -> tuple[Array, Saved]:
        dtype, working = self._dtypes(arrays["x"])
        tape = Tape(self.steps, keep)
        y, saved = self._forward(tape, self._converted(arrays, dtype, working), drop)
        y = y if working is dtype else cast(y, dtype)
        y = y * 1 if y is arrays["x"] else y  # a caller may change a result in place
        return y, Saved(self, saved, y.shape, arrays, dtype, working)

    def _converted(self, arrays: Arrays, dtype: DType, working: DType) -> Arrays:
        """Round the input and the parameters to `dtype`, and hold them in `working`."""
        converted = arrays | {"x": cast(cast(arrays["x"], dtype), working)}
        for name in self._weights:
            if not arrays[name].dtype is dtype is working:
                converted[name] = cast(cast(arrays[name], dtype), working)
        return converted

    def _pull(self, saved: Saved, dy: Array, wanted: Collection[str]) -> Arrays:
        with np.errstate(all="ignore"):
            grads = self._backward(saved.kernel, cast(dy, saved.working_dtype), wanted)
            for name in wanted:
                if (dtype := saved.inputs[name].dtype) != saved.working_dtype:
                    grads[name] = cast(grads[name], dtype if is_float(dtype) else saved.dtype)
        return {name: grads[name] for name in wanted}

    def _own(self) -> Arrays:
        return self._weights

    def _set_own(self, arrays: Arrays) -> None:
        vars(self)["_weights"] = arrays

    def _is_ready(self) -> bool:
        return bool(self._weights) or not self._best_fit({})

    def _specs(self, input_shape: Any) -> Specs:
        self._holding({})._output_shape(input_shape)
        return self._parameter_specs(input_shape)

    def _expected(self, given: Arrays) -> Mapping[str, Shape | None]:
        return {name: x.shape for name, x in self._weights.items()} or self._best_fit(given)

    def _best_fit(self, given: Arrays) -> Mapping[str, Shape | None]:
        """The parameters' shapes for the input that fits `given` best."""
        fits = [
            {name: shape for name, (shape, _) in self._parameter_specs(input_shape).items()}
            for input_shape in self._possible_inputs(given)
        ]
        return min(fits, key=lambda shapes: len(mismatches(given, shapes)))

    def _possible_inputs(self, given: Arrays) -> Iterable[tuple[int, ...]]:
        sizes = dict.fromkeys(size for x in given.values() for size in x.shape if size)
        return [(size,) for size in sizes or [1]]


def checked_width(shape: Shape, expected: int | None) -> int:
    """The size of the last axis, which must be known, and equal `expected` if that is given."""
    if not shape or not shape[-1]:
        raise ValueError(f"x has shape {shape}; expected a last axis of known size, at least 1")
    if expected not in (None, shape[-1]):
        raise ValueError(
            f"x has shape {shape}, so {shape[-1]} features; the parameters are for {expected}"
        )
    return shape[-1]


def dropout_for(rate: float, training: bool, rng: Seed) -> Drop:
    if not options.flag("training", training) or rate == 0:
        return NO_DROP
    if rng is None:
        raise ValueError(
            f"rng is None, but training=True with dropout {rate} needs random numbers; "
            "pass a seed or a numpy.random.Generator"
        )
    return Drop(rate, tuple(generator(rng).integers(2**32, size=4).tolist()))
