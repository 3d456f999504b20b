"""Make a module a value that autograd can differentiate with respect to.

A traced module opens one level at a time. Its own parameters are then one traced value, and each
of its parts is a traced module in turn.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from autograd.extend import Box, VSpace, def_linear, defvjp, primitive, vspace
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import getval, isbox

from refnn.core import tree
from refnn.core.arrays import Array, Arrays, read_only
from refnn.execution.tracing import as_array

# Python looks these up on the class, past `__getattr__`.
_OPERATORS = ("call", "getitem", "len", "iter", "contains", "repr", "add", "sub", "mul", "matmul")


def register_module(cls: type) -> None:
    """Autograd looks a value up by its exact type, so every subclass needs this."""

    def forwarding(name: str) -> Callable[..., Any]:
        return lambda box, /, *args, **kwargs: getattr(box._open(), name)(*args, **kwargs)

    methods = {n: forwarding(n) for n in map("__{}__".format, _OPERATORS) if n in dir(cls)}
    box: Any = type(cls.__name__, (_ModuleBox,), {"__slots__": (), **methods})
    box.register(cls)
    VSpace.register(cls, _ModuleSpace)


def register_array(cls: type) -> None:
    """Let autograd trace a subclass of `ndarray`."""
    ArrayBox.register(cls)
    VSpace.register(cls, ArrayVSpace)


class Leaves(dict[str, Any]):
    """A module's trainable parameters and its parts, by name. A missing name means zeros.

    With autograd's own dict, taking each of n entries would cost time in proportion to n.
    """


class Traced(Mapping[str, Array]):
    """A traced module's own parameters. A layer takes them `whole`; others come out as needed."""

    def __init__(self, whole: Any, plain: Arrays) -> None:
        self.whole, self.plain = whole, plain
        self._taken: Arrays = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._taken:
            array, is_frozen = self.plain[name], name not in getval(self.whole)
            self._taken[name] = array if is_frozen else _take(self.whole, name, [array])
        return self._taken[name]

    def __contains__(self, name: object) -> bool:
        return name in self.plain

    def __iter__(self) -> Iterator[str]:
        return iter(self.plain)

    def __len__(self) -> int:
        return len(self.plain)


class _ModuleBox(Box):
    __slots__ = ("_opened",)

    def __init__(self, value: Any, trace: int, node: Any) -> None:
        super().__init__(value, trace, node)
        self._opened = None

    def _open(self) -> Any:
        if self._opened is None:
            module = getval(self)
            leaves = _unpack(self, module)
            inside = {path: _take(leaves, path, [p]) for path, p in tree.parts(module).items()}
            own = Traced(leaves, dict(module._own)) if module._trainable() else module._own
            self._opened = tree.copied(module, own, inside)
            object.__setattr__(self._opened, "_birth", module._birth)
            object.__setattr__(self._opened, "_plans", module._plans)
            tree.refresh(self._opened)
        return self._opened

    # With these two, `isinstance` and `dataclasses.replace` see the module.
    __class__ = property(lambda self: type(getval(self)))
    __dataclass_fields__ = property(lambda self: getval(self).__dataclass_fields__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._open(), name)


class _ModuleSpace(VSpace):
    """Modules of one structure are a vector space: each operation acts on every parameter."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def space(self) -> Any:
        return vspace(self.module.parameters())

    @property
    def size(self) -> int:
        return self.space.size

    @property
    def shape(self) -> Any:
        raise TypeError(
            "jacobian and hessian need an array, not a module. Write "
            "vector, unflatten = refnn.flatten(model), and differentiate f(unflatten(vector))."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ModuleSpace) and self.space == other.space

    def zeros(self) -> Any:
        zeros = _pack({}, self.module)
        zeros._plans["is zero"] = True  # autograd often adds a gradient to it
        return zeros

    def randn(self) -> Any:
        return self.module.updated(self.space.randn())

    def standard_basis(self) -> Iterator[Any]:
        return map(self.module.updated, self.space.standard_basis())

    def _add(self, x: Any, y: Any) -> Any:
        if "is zero" in x._plans:
            return y
        leaves = (_unpack(each, self.module) for each in (x, y))
        return _pack(_LeavesSpace(None)._mut_add(*leaves), self.module)

    _mut_add = _add  # parameters are read-only

    def _scalar_mul(self, x: Any, a: float) -> Any:
        return x.map(lambda array: array * a)

    def _inner_prod(self, x: Any, y: Any) -> Any:
        return self.space.inner_prod(x.parameters(), y.parameters())


class _LeavesSpace(VSpace):
    def zeros(self) -> Leaves:
        return Leaves()

    def _add(self, x: Leaves, y: Leaves) -> Leaves:
        return self._mut_add(Leaves(x), y)

    def _mut_add(self, x: Leaves, y: Leaves) -> Leaves:
        x.update({name: vspace(g).add(x[name], g) if name in x else g for name, g in y.items()})
        return x


Box.register(Leaves)
_LeavesSpace.register(Leaves)


def _zeros(like: Any) -> Any:
    if isinstance(like, tree.Node):
        return _pack({}, getval(like))
    zeros = np.zeros(like.shape, like.dtype)
    zeros.setflags(write=False)
    return zeros


@primitive
def _unpack(module: Any, like: Any) -> Leaves:
    return Leaves({name: module._own[name] for name in like._trainable()}, **tree.parts(module))


@primitive
def _pack(leaves: Any, like: Any) -> Any:
    def leaf(name: str, old: Any) -> Any:
        if (new := leaves.get(name)) is None:
            return _zeros(old)
        if isbox(new) or isinstance(new, tree.Node):
            return new
        # Many of autograd's own VJPs turn float32 into float64.
        return read_only(as_array(new).astype(old.dtype, copy=False))

    own = {name: leaf(name, old) for name, old in like._own.items()}
    return tree.copied(like, own, {path: leaf(path, p) for path, p in tree.parts(like).items()})


# `like` holds one entry, in a list so that autograd does not see it.
@primitive
def _take(leaves: Any, name: str, like: list[Any]) -> Any:
    return leaves[name] if name in leaves else _zeros(like[0])


@primitive
def only(entry: Any, name: str, like: list[Any]) -> Leaves:
    return Leaves({name: entry})


defvjp(_unpack, lambda _, module, like: lambda g: _pack(g, like))
defvjp(_pack, lambda _, leaves, like: lambda g: _unpack(g, like))
defvjp(_take, lambda _, leaves, name, like: lambda g: only(g, name, like))
defvjp(only, lambda _, entry, name, like: lambda g: _take(g, name, like))
for _linear in (_unpack, _pack, _take, only):
    def_linear(_linear)
