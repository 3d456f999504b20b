"""Module and Parameter: a model is an immutable tree of options and arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import autograd
import numpy as np
from numpy.typing import ArrayLike

from refnn.core import display, inference, tree
from refnn.core.arrays import (
    Array,
    Arrays,
    Seed,
    Shape,
    checked_dy,
    copy_as,
    is_shape,
    own_parameter,
    real_array,
)
from refnn.core.bridge import register_module
from refnn.core.inference import Initializer, Specs
from refnn.core.names import below, flattened, require_match


def Parameter(shape: Any = None, init: Initializer | None = None) -> Any:
    """Declare a field of a `Module` as a trainable array.

    Pass the constructor an array (None omits it), or give `shape` and `init` for `Module.init`.
    `shape` is a tuple, or a function of the module and its input's shape. `init` is called as
    `init(rng, shape, dtype)`, with the module's `param_dtype` if it has one, else float32.
    """
    if (shape is None) != (init is None):
        raise TypeError("Parameter takes both shape and init, or neither")
    if not (shape is None or callable(shape) or (is_shape(shape) and None not in shape)):
        raise TypeError(f"shape is {shape!r}; expected a tuple of sizes, or a function")
    default: Any = dataclasses.MISSING if shape is None else None
    return dataclasses.field(default=default, metadata={Parameter: (shape, init)})


def _as_parameter(default: Any) -> Any:
    """`weight: Parameter` declares a parameter as `weight: Array = Parameter()` does."""
    if isinstance(default, dataclasses.Field):
        return default
    return dataclasses.field(default=default, metadata=Parameter().metadata)


class _Saved(NamedTuple):
    module: "Module"
    pullback: Callable[[Array], Any]
    x: Array
    y: Array


@dataclass_transform(frozen_default=True)
class Module(tree.Node):
    """The base of layers and models. A subclass is a frozen dataclass with a `__call__`.

    Its fields hold options, `Parameter`s, and other modules, which may sit in tuples and dicts.
    `autograd.grad(loss)(model)` returns a module of the same shape that holds the gradients.
    """

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in vars(cls).items():
            if isinstance(member, functools.cached_property):  # it would outlive the parameters
                raise TypeError(f"{name} is a cached_property; a module needs a plain property")
        for name, annotation in inspect.get_annotations(cls).items():
            if annotation in (Parameter, "Parameter", "refnn.Parameter"):
                setattr(cls, name, _as_parameter(vars(cls).get(name, dataclasses.MISSING)))
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))
        cls._declared = {f.name: f.metadata[Parameter] for f in fields if Parameter in f.metadata}
        construct, call = cls.__init__, cls.__call__

        @functools.wraps(construct)
        def construct_and_freeze(self: Module, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            vars(self).update({name: tree.frozen(value) for name, value in vars(self).items()})
            vars(self).update({n: own_parameter(vars(self)[n], n) for n in Module._own(self)})
            if own := Module._own(self):
                fixed = {n: s for n, (s, _) in self._declared.items() if not callable(s)}
                require_match(own, {name: fixed.get(name) for name in own}, cls.__name__)

        @functools.wraps(call)
        def call_when_ready(self: Module, *args: Any, **kwargs: Any) -> Any:
            inference.require_parameters(self, *[*args, *kwargs.values()][:1])
            return call(self, *args, **kwargs)

        cls.__init__ = construct_and_freeze
        if cls._declared:
            cls.__call__ = call_when_ready
        register_module(cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no __call__")

    def parameters(self) -> Arrays:
        """All parameters as a flat dict of read-only arrays, under dotted names."""
        return {at + name: x for at, part in tree.walk(self) for name, x in part._own().items()}

    def with_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """A new module with copies of these arrays, given flat or nested. Works before `init`."""
        given = {name: own_parameter(value, name) for name, value in flattened(parameters)}
        if len(parameters) == 1 and "params" not in vars(self):
            given = below("params.", given) or given  # Flax's outer level
        expected = {
            at + name: shape
            for at, part in tree.walk(self)
            for name, shape in part._expected(below(at, given)).items()
        }
        require_match(given, expected, type(self).__name__)
        return self._holding({name: given[name] for name in expected})

    def map(self, function: Callable[..., ArrayLike], *others: "Module") -> Self:
        """Apply `function` to each parameter, beside the same parameter of each of `others`."""
        if not all(isinstance(other, Module) for other in others):
            raise TypeError("map takes modules after the function; with_parameters takes a dict")
        own, theirs = self.parameters(), [other.parameters() for other in others]
        for arrays in theirs:
            require_match(arrays, {n: x.shape for n, x in own.items()}, type(self).__name__)
        return self._holding(
            {n: own_parameter(function(x, *(t[n] for t in theirs)), n) for n, x in own.items()}
        )

    def init(self, x: Any, rng: Seed = None, **kwargs: Any) -> Self:
        """A new module with parameters for inputs like `x`: an array, or a shape with None.

        Parts that have parameters keep them, so a new head can join a trained body. If no part
        lacks any, all are drawn again. Other keywords go to `__call__`.
        """
        return inference.initialized(self, x, rng, kwargs)

    def output_shape(self, shape: Sequence[int | None]) -> Shape:
        """The output's shape for an input of this shape, where None is an unknown size."""
        return inference.output_shape(self, shape)

    def forward(self, x: ArrayLike, *args: Any, **kwargs: Any) -> tuple[Array, Any]:
        """The output, and what `backward` needs."""
        x = real_array(x, "x")
        argnums = (0,) if x.dtype.kind in "biu" else (0, 1)  # indices have no gradient
        pullback, y = autograd.make_vjp(lambda model, x: model(x, *args, **kwargs), argnums)(
            self, x
        )
        # The trace may hold y, which a caller may change in place.
        return y.copy() if isinstance(y, np.ndarray) else y, _Saved(self, pullback, x, y)

    def backward(self, saved: Any, dy: ArrayLike) -> tuple[Any, Arrays]:
        """The gradients of the input (None for indices) and of the parameters."""
        self._require_own(saved, _Saved)
        y = real_array(saved.y, "the output")
        grads, *dx = saved.pullback(copy_as(checked_dy(dy, y.shape), y.dtype))
        # Many of autograd's own VJPs turn float32 into float64.
        return (copy_as(dx[0], saved.x.dtype) if dx else None), grads.parameters()

    def _require_own(self, saved: Any, kind: type[Any]) -> None:
        if not isinstance(saved, kind):
            got = type(saved).__name__
            raise TypeError(f"saved is a {got}; expected the second result of forward")
        if saved.module is not self and saved.module != self:
            raise ValueError(
                "saved is from another module; expected the result of this one's forward"
            )

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        # Otherwise `autograd.misc.flatten(module)` silently gives an array of one object.
        raise TypeError(f"a {type(self).__name__} is not an array; use its parameters()")

    __repr__ = display.as_text
    _repr_html_ = display.as_html

    def _holding(self, arrays: Arrays) -> Self:
        """`with_parameters`, for arrays that are known to fit and that nobody will change."""
        return tree.rebuilt(self, lambda at, part: part._set_own(below(at, arrays)))

    # What a module holds itself, apart from its children. `Layer` overrides these.

    _declared: ClassVar[dict[str, Any]] = {}  # each Parameter's shape and initialiser

    def _own(self) -> Arrays:
        return {name: vars(self)[name] for name in self._declared if vars(self)[name] is not None}

    def _set_own(self, arrays: Arrays) -> None:
        vars(self).update({name: arrays[name] for name in self._declared if name in arrays})

    def _is_ready(self) -> bool:
        return all(vars(self)[n] is not None for n, (_, init) in self._declared.items() if init)

    def _has_fixed_shapes(self) -> bool:
        return bool(self._declared) and not any(callable(s) for s, _ in self._declared.values())

    def _specs(self, input_shape: Any) -> Specs:
        return {
            name: (shape(self, input_shape) if callable(shape) else shape, init)
            for name, (shape, init) in self._declared.items()
            if init is not None
        }

    def _expected(self, given: Arrays) -> Mapping[str, Shape | None]:
        declared = {
            name: None if callable(shape) else shape
            for name, (shape, init) in self._declared.items()
            if init or name in given
        }
        return declared | {name: array.shape for name, array in self._own().items()}
