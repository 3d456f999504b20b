"""The bridge to autograd, and the only file that uses its semi-internal names.

It makes a module a value that autograd can differentiate with respect to, and it makes a
hand-written backward pass the VJP of its forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import autograd
import numpy as np
from autograd.extend import (
    Box,
    VSpace,
    def_linear,
    defjvp,
    defjvp_argnums,
    defvjp,
    defvjp_argnums,
    primitive,
    vspace,
)
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import getval, isbox

from refnn.core.arrays import Array, Arrays, read_only

Forward = Callable[[Arrays], tuple[Array, Any]]
Backward = Callable[[Any, Array, Sequence[str]], Arrays]


def register_module(cls: type) -> None:
    """Autograd looks a value up by its exact type, so every subclass needs this."""
    _ModuleBox.register(cls)
    VSpace.register(cls, _ModuleSpace)


def register_array(cls: type) -> None:
    """Let autograd trace a subclass of `ndarray`."""
    ArrayBox.register(cls)
    VSpace.register(cls, ArrayVSpace)


class _ModuleBox(Box):
    """A traced module. It stands for a real module whose parameters are traced arrays."""

    __slots__ = ("_opened",)

    def __init__(self, value: Any, trace: int, node: Any) -> None:
        super().__init__(value, trace, node)
        self._opened = None

    def _open(self) -> Any:
        if self._opened is None:
            module, leaves = getval(self), _unpack(self)
            plain = module.parameters()
            self._opened = module._holding({n: _take(leaves, n, plain) for n in plain})
        return self._opened

    # With these two, `isinstance` and `dataclasses.replace` see the module.
    __class__ = property(lambda self: type(getval(self)))
    __dataclass_fields__ = property(lambda self: getval(self).__dataclass_fields__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._open(), name)

    def __repr__(self) -> str:
        return repr(self._open())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._open()(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._open()[key]

    def __len__(self) -> int:
        return len(self._open())


def opened(value: Any) -> Any:
    """The module that a traced module stands for; any other value as it is."""
    return value._open() if isinstance(value, _ModuleBox) else value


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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ModuleSpace) and self.space == other.space

    def zeros(self) -> Any:
        return _pack({}, self.module)

    def randn(self) -> Any:
        return _pack(self.space.randn(), self.module)

    def standard_basis(self) -> Iterator[Any]:
        return (_pack(arrays, self.module) for arrays in self.space.standard_basis())

    def _add(self, x: Any, y: Any) -> Any:
        return _pack(_LeavesSpace(None)._mut_add(_unpack(x), _unpack(y)), self.module)

    _mut_add = _add  # parameters are read-only

    def _scalar_mul(self, x: Any, a: float) -> Any:
        return x.map(lambda array: array * a)

    def _inner_prod(self, x: Any, y: Any) -> Any:
        return self.space.inner_prod(x.parameters(), y.parameters())


class _Leaves(dict[str, Array]):
    """Parameters by name, where a missing name means zeros.

    With autograd's own dict, taking each of n parameters would cost time in proportion to n.
    """


class _LeavesSpace(VSpace):
    def zeros(self) -> _Leaves:
        return _Leaves()

    def _add(self, x: _Leaves, y: _Leaves) -> _Leaves:
        return self._mut_add(_Leaves(x), y)

    def _mut_add(self, x: _Leaves, y: _Leaves) -> _Leaves:
        x.update({name: x[name] + g if name in x else g for name, g in y.items()})
        return x


Box.register(_Leaves)
_LeavesSpace.register(_Leaves)


@primitive
def _unpack(module: Any) -> _Leaves:
    return _Leaves(module.parameters())


@primitive
def _pack(leaves: Arrays, like: Any) -> Any:
    arrays = {}
    for name, old in like.parameters().items():
        new = leaves[name] if name in leaves else np.zeros(old.shape, old.dtype)
        # Many of autograd's own VJPs turn float32 into float64.
        arrays[name] = new if isbox(new) else read_only(np.asarray(new, old.dtype))
    return like._holding(arrays)


@primitive
def _take(leaves: Arrays, name: str, like: Arrays) -> Array:
    return leaves[name] if name in leaves else np.zeros(like[name].shape, like[name].dtype)


@primitive
def _only(array: Array, name: str, like: Arrays) -> _Leaves:
    return _Leaves({name: array})


defvjp(_unpack, lambda _, module: lambda g: _pack(g, getval(module)))
defvjp(_pack, lambda _, leaves, like: _unpack)
defvjp(_take, lambda _, leaves, name, like: lambda g: _only(g, name, like))
defvjp(_only, lambda _, array, name, like: lambda g: _take(g, name, like))
for _linear in (_unpack, _pack, _take, _only):
    def_linear(_linear)


@dataclass
class _Call:
    forward: Forward
    backward: Backward
    names: list[str]
    saved: Any = None


def call_pair(forward: Forward, backward: Backward, arrays: Arrays) -> Array:
    """`forward(arrays)[0]`, which autograd differentiates with `backward(saved, dy, wanted)`.

    `backward` returns at least the gradients that `wanted` names. For second derivatives autograd
    traces both functions, with the first array and `dy` traced, so that updating a value derived
    from them in place is safe.
    """
    return _run(_Call(forward, backward, list(arrays)), *arrays.values())


@primitive
def _run(call: _Call, *values: Array) -> Array:
    y, call.saved = call.forward(dict(zip(call.names, values, strict=True)))
    if isinstance(y, np.ndarray) and y.dtype.kind == "V":
        register_array(y.dtype.type)  # autograd does not know bfloat16 scalars, such as y.sum()
    return y


def _pullback(argnums: Sequence[int], y: Array, args: Any, kwargs: Any) -> Callable[[Array], Any]:
    call, first, *others = args
    wanted = [call.names[argnum - 1] for argnum in argnums]
    outer = next(filter(isbox, args), None)

    def pullback(dy: Array) -> list[Array]:
        saved = call.saved
        if outer is not None:
            # To an outer derivative the saved values are constants, which is silently wrong.
            dy, values = _traced_like(dy, outer), (_traced_like(first, outer), *others)
            _, saved = call.forward(dict(zip(call.names, values, strict=True)))
        grads = call.backward(saved, dy, wanted)
        return [grads[name] for name in wanted]

    return pullback


def _pushforward(argnums: Sequence[int], tangents: Any, y: Array, *call: Any) -> Array:
    """Forward mode: the backward pass is linear in dy, and this is its transpose."""
    pullback = _pullback(argnums, y, *call)
    transposed, _ = autograd.make_vjp(lambda dy: autograd.list(pullback(dy)))(vspace(y).zeros())
    return transposed(list(tangents))


@primitive
def _traced_like(x: Array, traced: Array) -> Array:
    return x


defvjp_argnums(_run, _pullback)
defjvp_argnums(_run, _pushforward)
defvjp(_traced_like, lambda *_: lambda g: g, None)
defjvp(_traced_like, lambda g, *_: g, None)
