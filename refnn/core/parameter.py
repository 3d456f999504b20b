"""Parameter: declare a field of a module as a trainable array."""

import dataclasses
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refnn.core import tree
from refnn.core.arrays import Arrays, Shape, is_shape, own_parameter, real_array

Initializer: TypeAlias = Callable[["np.random.Generator", tuple[int, ...], Any], ArrayLike]


def Parameter(
    shape: Any = None,
    init: Initializer | None = None,
    *,
    init_for: Callable[[Any, Any], Initializer] | None = None,
    when: str | None = None,
    name: str | None = None,
) -> Any:
    """Declare a field of a `Module` as a trainable array.

    Pass the constructor an array (None omits it), or give `shape` and `init` for `Module.init`.

    shape: a tuple, or a function of the module and its input's shape.
    init: called as `init(rng, shape, dtype)`, with the module's `param_dtype`, else float32.
    init_for: in place of `init`, a function of the module and its input's shape that returns one.
    when: the name of an option; the parameter exists only if that is true.
    name: its name in `parameters()`, if not the field's. With a "*" in it, the field holds a dict
        of arrays whose keys take the star's place, and `shape` returns a dict of shapes.
    """
    if (shape is None) != (init is None and init_for is None):
        raise TypeError("Parameter takes both shape and init, or neither")
    if not (shape is None or callable(shape) or (is_shape(shape) and None not in shape)):
        raise TypeError(f"shape is {shape!r}; expected a tuple of sizes, or a function")
    declared = Declared(name or "", shape, init_for or (lambda *_: init), when)
    default: Any = dataclasses.MISSING if shape is None else None
    return dataclasses.field(default=default, repr=False, metadata={Declared: declared})


@dataclasses.dataclass(frozen=True)
class Declared:
    """A parameter's field. Its array lives in `module._own`, which autograd traces as one value."""

    name: str
    shape: Any = None
    init_for: Any = None
    when: str | None = None

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self
        if "*" not in self.name:
            return module._own.get(self.name)
        start, end = self.name.split("*")
        names = filter(self.covers, module._own)
        return {n.removeprefix(start).removesuffix(end): module._own[n] for n in names} or None

    def __set__(self, module: Any, value: Any) -> None:
        for name, array in self._named(value).items() if value is not None else ():
            module._own[name] = own_parameter(array, name)

    def _named(self, value: Any) -> dict[str, Any]:
        if "*" not in self.name:
            return {self.name: value}
        return {self.name.replace("*", key): entry for key, entry in value.items()}

    def covers(self, name: str) -> bool:
        return fnmatchcase(name, self.name) if "*" in self.name else name == self.name

    @property
    def is_drawn(self) -> bool:
        return self.shape is not None

    def is_needed(self, module: Any) -> bool:
        return self.is_drawn and (self.when is None or bool(getattr(module, self.when)))

    def shapes(self, module: Any, input_shape: Any) -> dict[str, Any] | None:
        """By name; None if they depend on an input that is not known."""
        try:
            shape = self.shape(module, input_shape) if callable(self.shape) else self.shape
        except (TypeError, AttributeError):
            if input_shape is not None:
                raise
            return None
        if shape is None:
            return None
        return {n: tuple(np.atleast_1d(s).tolist()) for n, s in self._named(shape).items()}


def missing(module: Any) -> list[Declared]:
    """The parameters that `init` has yet to draw."""
    return [
        declared
        for declared in module._declared
        if declared.name not in module._own
        and declared.is_needed(module)
        and not ("*" in declared.name and any(map(declared.covers, module._own)))
    ]


def expected_shapes(module: Any, given: Arrays, present: Arrays) -> dict[str, Shape | None]:
    """What a module's own parameters must be, with None for a shape that only a call can tell."""
    input_shape = module._input_shape(present or given)
    expected: dict[str, Any] = {}
    for declared in module._declared:
        found = dict.fromkeys(filter(declared.covers, given))
        if not declared.is_drawn:
            expected |= found
        elif declared.is_needed(module):
            expected |= declared.shapes(module, input_shape) or found or {declared.name: None}
    return in_order(module, expected)


def in_order(module: Any, named: dict[str, Any]) -> dict[str, Any]:
    """As the fields are declared, but with "0+.bias" beside "0+.kernel"."""
    groups: dict[str, list[str]] = {}
    for declared in module._declared:
        for name in filter(declared.covers, named):
            groups.setdefault(name.rpartition(".")[0], []).append(name)
    return {name: named[name] for names in groups.values() for name in names}


def drawn(module: Any, input_shape: Any, rng: "np.random.Generator | None") -> Arrays:
    """Those of its missing parameters whose shapes are known. Without `rng`, they are zeros."""
    dtype, arrays = getattr(module, "param_dtype", np.dtype(np.float32)), {}
    for declared in missing(module):
        for name, shape in (declared.shapes(module, input_shape) or {}).items():
            if rng is None:
                arrays[name] = np.zeros(shape, dtype)
                continue
            initializer = declared.init_for(module, input_shape)
            array = real_array(initializer(rng, shape, dtype), f"the initial {name}")
            if array.shape != shape:
                raise ValueError(
                    f"the initialiser of {name} gave shape {array.shape}; expected {shape}"
                )
            arrays[name] = own_parameter(array.astype(dtype, copy=False), name)
    return arrays


def frozen_marks(model: Any, patterns: Sequence[str]) -> dict[str, frozenset[str]]:
    """For each part, the names that match a pattern, also of those not drawn yet."""
    names = {
        at: [*part._own, *(declared.name for declared in missing(part))]
        for at, part in tree.walk(model)
    }
    every = [at + name for at in names for name in names[at]]
    chosen = set() if patterns else set(every)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern is {pattern!r}; expected strings, as in frozen('a.*', 'b')")
        if not (found := [name for name in every if name == pattern or fnmatchcase(name, pattern)]):
            is_part = any(name.startswith(pattern + ".") for name in every)
            example = pattern + ".*" if is_part else next(iter(every), "weight")
            raise ValueError(
                f"the pattern {pattern!r} matches no parameter; expected a name or a wildcard, "
                f"such as {example!r}"
            )
        chosen.update(found)
    return {at: frozenset(name for name in names[at] if at + name in chosen) for at in names}
