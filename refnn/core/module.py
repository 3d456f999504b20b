"""Module: a model is an immutable tree of options and arrays."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, dataclass_transform

import autograd
from numpy.typing import ArrayLike

from refnn.core import classes, display, inference, tree
from refnn.core.arrays import (
    Array,
    Arrays,
    Seed,
    Shape,
    checked_dy,
    copy_as,
    own_parameter,
    real_array,
)
from refnn.core.names import below, flattened, grouped, require_match
from refnn.core.parameter import expected_shapes, frozen_marks


class _Saved(NamedTuple):
    module: "Module"
    pullback: Callable[[Array], Any]
    x: Array
    y: Array


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Module(tree.Node):
    """The base of layers and models. A subclass is a frozen dataclass with a `__call__`.

    Its fields hold options, `Parameter`s, and other modules, which may sit in tuples and dicts.
    `autograd.grad(loss)(model)` returns a module of the same shape that holds the gradients.
    """

    # A field, so that `dataclasses.replace` keeps it.
    _frozen: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True, repr=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        classes.prepare(cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no __call__")

    def parameters(self) -> Arrays:
        """All parameters as a flat dict of read-only arrays, under dotted names."""
        return {at + name: x for at, part in tree.walk(self) for name, x in part._own.items()}

    def init(self, x: Any, rng: Seed = None, **kwargs: Any) -> Self:
        """The module with its missing parameters drawn, for inputs like `x`. None is replaced.

        `x` is an array, or a shape with None where unknown. Other keywords go to `__call__`.
        """
        return inference.initialized(self, x, rng, kwargs)

    def reset(self) -> Self:
        """The module without the parameters that `init` can draw."""

        def undrawn(_: str, part: Module) -> Arrays:
            return {n: x for n, x in part._own.items() if not part._declaration(n).is_drawn}

        return tree.rebuilt(self, undrawn)

    def with_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """The module with copies of these arrays, given flat or nested. Works before `init`."""
        given = {name: own_parameter(value, name) for name, value in flattened(parameters)}
        if len(parameters) == 1 and "params" not in vars(self):
            given = below("params.", given) or given  # Flax's outer level
        return self._filled(given)

    def updated(self, parameters: Mapping[str, Any]) -> Self:
        """The module with some parameters replaced, each in the dtype that it had."""
        own = self.parameters()
        given = {n: own_parameter(x, n, own.get(n)) for n, x in flattened(parameters)}
        require_match(own | given, {n: x.shape for n, x in own.items()}, type(self).__name__)
        return self._holding(own | given)

    def map(self, function: Callable[..., ArrayLike], *others: "Module") -> Self:
        """Apply `function` to each parameter, beside the same parameter of each of `others`.

        With `others` this is an update, and each parameter keeps its dtype.
        """
        if not all(isinstance(other, Module) for other in others):
            raise TypeError("map takes modules after the function; with_parameters takes a dict")
        own, theirs = self.parameters(), [other.parameters() for other in others]
        if not others:  # once for each array, so that a layer in two places stays one layer
            distinct = {id(x): (name, x) for name, x in own.items()}
            results = {key: own_parameter(function(x), n) for key, (n, x) in distinct.items()}
            return self._holding({name: results[id(x)] for name, x in own.items()})
        tree.require_no_twins(self)
        for arrays in theirs:
            require_match(arrays, {n: x.shape for n, x in own.items()}, type(self).__name__)
        return self._holding(
            {n: own_parameter(function(x, *(t[n] for t in theirs)), n, x) for n, x in own.items()}
        )

    def frozen(self, *patterns: str) -> Self:
        """The module with the parameters that match, such as "layers.0.*", held constant.

        Their gradient is zero, and no optimiser moves them. With no pattern, all are frozen.
        """
        marks = frozen_marks(self, patterns)
        return tree.rebuilt(self, frozen=lambda at, part: part._frozen | marks[at])

    def unfrozen(self, *patterns: str) -> Self:
        """The inverse of `frozen`."""
        marks = frozen_marks(self, patterns)
        return tree.rebuilt(self, frozen=lambda at, part: part._frozen - marks[at])

    def output_shape(self, shape: Sequence[int | None]) -> Shape:
        """The output's shape for an input of this shape, where None is an unknown size."""
        return inference.output_shape(self, shape)

    def forward(self, x: ArrayLike, *args: Any, **kwargs: Any) -> tuple[Array, Any]:
        """The output, and what `backward` needs."""
        x = real_array(x, "x")
        argnums = (0,) if x.dtype.kind in "biu" else (0, 1)  # indices have no gradient
        call = autograd.make_vjp(lambda model, x: model(x, *args, **kwargs), argnums)
        pullback, y = call(self, x)
        return y * 1, _Saved(self, pullback, x, y)  # a copy, as the trace may hold y

    def backward(self, saved: Any, dy: ArrayLike) -> tuple[Any, Arrays]:
        """The gradients of the input (None for indices) and of the parameters."""
        self._require_saved(saved, _Saved)
        y = real_array(saved.y, "the output")
        grads, *dx = saved.pullback(copy_as(checked_dy(dy, y.shape), y.dtype))
        # Many of autograd's own VJPs turn float32 into float64.
        return (copy_as(dx[0], saved.x.dtype) if dx else None), grads.parameters()

    __repr__ = display.as_text
    _repr_html_ = display.as_html

    def _require_saved(self, saved: Any, kind: type[Any]) -> None:
        if not isinstance(saved, kind):
            got = type(saved).__name__
            raise TypeError(f"saved is a {got}; expected the second result of forward")
        if saved.module is not self and saved.module != self:
            raise ValueError("saved is from another module; expected this one's, from forward")

    def _filled(self, given: Arrays) -> Self:
        """The module with these arrays, which it need not copy, if they fit."""
        parts = dict(tree.walk(self))
        own, expected = grouped(given, parts), {}
        for at, part in parts.items():
            shapes = {name: x.shape for name, x in part._arrays.items()}
            shapes = expected_shapes(part, own[at], part._arrays) | shapes
            expected.update({at + name: shape for name, shape in shapes.items()})
        require_match(given, expected, type(self).__name__)
        return self._holding({name: given[name] for name in expected})

    def _holding(self, arrays: Arrays) -> Self:
        """The module with these arrays, which are known to fit and which nobody will change."""
        own = grouped(arrays, dict(tree.walk(self)))
        return tree.rebuilt(self, lambda at, _: own[at])
