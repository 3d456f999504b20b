"""Walk, compare and copy a tree of modules, whose parts sit in fields, tuples and dicts."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from types import FunctionType, NoneType
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from autograd.tracer import getval, isbox
from numpy.dtypes import Float32DType, Float64DType

from refnn.core.arrays import Array, Arrays, is_float, read_only

births = itertools.count()
_put = object.__setattr__
_SIMPLE = {bool, int, float, str, NoneType, frozenset, FunctionType, Float32DType, Float64DType}


class Node:
    """A value made of its fields, in `vars`, and of its own parameters."""

    __slots__ = ("__dict__", "__weakref__", "_birth", "_fits", "_given", "_own", "_plans")
    _own: Any  # the parameters by name, apart from those of its parts
    _birth: int  # tells the modules that a call makes from those that were there before it
    _fits: Any  # the last input shape that the parameters were checked against
    _given: Any  # what `__post_init__` started from
    _plans: dict[Any, Any]  # what calls have worked out from its options and parameters
    _frozen: frozenset[str]
    _declared: ClassVar[tuple[Any, ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        node = object.__new__(cls)
        _put(node, "_own", {})
        _put(node, "_birth", next(births))
        _put(node, "_fits", None)
        _put(node, "_given", None)
        _put(node, "_plans", {})
        return node

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and equal(self.__getstate__()[:2], _state(other)[:2])

    def __hash__(self) -> int:
        return hash(type(self))

    def __getstate__(self) -> tuple[Any, ...]:
        return {"_frozen": self._frozen, **vars(self)}, dict(self._own), self._given

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(sealed(state[0]))  # pickling and deep copying make arrays writable
        self._own.update(sealed(state[1]))
        _put(self, "_given", state[2])

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        # Otherwise `autograd.misc.flatten(module)` silently gives an array of one object.
        name = type(self).__name__
        raise TypeError(f"a {name} is not an array; use its parameters(), or refnn.flatten")

    @property
    def _arrays(self) -> Arrays:
        """Its own parameters, for their shapes and dtypes: reading these traces nothing."""
        return getattr(self._own, "plain", self._own)

    def _declaration(self, name: str) -> Any:
        return next(declared for declared in self._declared if declared.covers(name))

    def _trainable(self) -> list[str]:
        """The names of its own parameters that are not frozen."""
        if not (marks := self._frozen):
            return list(self._own)
        return [name for name in self._own if not any(fnmatchcase(name, m) for m in marks)]

    def _check_options(self) -> None:
        """Refuse bad options. Unlike `__post_init__`, this runs only in the constructor."""

    def _needs(self, keyword: str) -> bool:
        """Whether a call without this keyword of a stack's would give another result."""
        code = inspect.unwrap(type(self).__call__).__code__
        return keyword in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    def _shape_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What of a call its parameters' shapes depend on: the first argument's shape, or None."""
        x = args[0] if args else next(iter(kwargs.values()), None)
        if type(x) is np.ndarray:
            return x.shape
        if isinstance(x, (list, float, int)):
            with contextlib.suppress(ValueError, TypeError):
                x = array if (array := np.asarray(x)).dtype != object else None
        return getattr(x, "shape", None)

    def _input_shape(self, parameters: Arrays) -> Any:
        """The shape of an input that these parameters are for, if they tell."""


Root = TypeVar("Root", bound=Node)
_state: Callable[[Any], tuple[Any, ...]] = Node.__getstate__


def _entries(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else enumerate(value)


def _like(container: Any, entries: dict[Any, Any]) -> Any:
    if isinstance(container, dict):
        return entries
    return getattr(container, "_make", tuple)(entries.values())  # a NamedTuple stays one


def members(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What a tuple or a dict holds at any depth, by dotted name."""
    for key, entry in _entries(value):
        if isinstance(entry, (tuple, dict)):
            yield from members(entry, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", entry


def parts(module: Node) -> dict[str, Any]:
    """The modules directly inside this one."""
    if _SIMPLE.issuperset(map(type, vars(module).values())):
        return {}
    nested = {k: v for k, v in vars(module).items() if type(v) not in _SIMPLE}
    return {path: entry for path, entry in members(nested) if isinstance(entry, Node)}


def holds_modules(value: Any) -> bool:
    return any(isinstance(entry, Node) for _, entry in members((value,)))


def walk(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each module, after the prefix of its parameters' names."""
    yield prefix, module
    for path, part in parts(module).items():
        yield from walk(part, f"{prefix}{path}.")


def copied(module: Root, own: Any, new_parts: Mapping[str, Any]) -> Root:
    """One module with other parameters of its own, of the same shapes, and other parts."""

    def replaced(value: Any, path: str) -> Any:
        if not isinstance(value, (tuple, dict)):
            return new_parts.get(path[:-1], value)
        return _like(value, {k: replaced(entry, f"{path}{k}.") for k, entry in _entries(value)})

    copy = Node.__new__(module.__class__)  # unlike `type`, this sees through autograd's box
    vars(copy).update(replaced(vars(module), "") if new_parts else vars(module))
    _put(copy, "_own", own)
    _put(copy, "_fits", module._fits)
    _put(copy, "_given", module._given)
    return copy


def rebuilt(
    model: Root,
    own: Callable[[str, Any], Arrays] = lambda _, part: dict(part._own),
    frozen: Callable[[str, Any], frozenset[str]] | None = None,
) -> Root:
    """A copy of the tree, with `own(prefix, part)` for the parameters of each part."""
    first_copies: dict[int, Any] = {}

    def copy_of(module: Any, at: str) -> Any:
        inside = {path: copy_of(part, f"{at}{path}.") for path, part in parts(module).items()}
        copy = copied(module, own(at, module), inside)
        if [x.shape for x in copy._own.values()] != [x.shape for x in module._own.values()]:
            _put(copy, "_fits", None)
        if frozen:
            vars(copy)["_frozen"] = frozen(at, module)
        refresh(copy)
        # One layer in two places stays one, so that `require_no_twins` still sees it.
        twin = first_copies.setdefault(id(module), copy) if module._own else copy
        same = twin is not copy and not any(map(isbox, copy._own.values())) and twin == copy
        return twin if same else copy

    return copy_of(model, "")


def require_no_twins(model: Node) -> None:
    places: dict[int, str] = {}
    for at, part in walk(model):
        if part._trainable() and (first := places.setdefault(id(part), at)) != at:
            raise ValueError(
                f"{first[:-1]} and {at[:-1]} are one layer in two places, which an update would "
                "untie. To share its weights, hold it in one field of a Module and call it twice. "
                "For two layers that start alike, place copy.copy(layer) the second time."
            )


def repeatable(post_init: Callable[..., None]) -> Callable[..., None]:
    """Let `__post_init__` note what it starts from, so that `refresh` can run it again."""

    @functools.wraps(post_init)
    def __post_init__(module: Node, *args: Any) -> None:
        if module._given is None:
            options = {name: v for name, v in sealed(vars(module)).items() if not holds_modules(v)}
            _put(module, "_given", (options, args))
        post_init(module, *args)

    return __post_init__


def refresh(module: Any) -> None:
    """Bring what `__post_init__` computed up to date with the parameters of a new copy."""
    if module._given is None:
        return
    options, args = module._given

    def computed() -> dict[str, Any]:
        scratch = copied(module, dict(module._own), {})
        held = {name: value for name, value in vars(module).items() if holds_modules(value)}
        vars(scratch).clear()
        vars(scratch).update(options | held)
        scratch.__post_init__(*args)
        return {n: v for n, v in sealed(vars(scratch)).items() if not holds_modules(v)}

    # What differs between two runs is random, and must not be drawn again.
    first, second = computed(), computed()
    vars(module).update({n: v for n, v in first.items() if callable(v) or equal(v, second.get(n))})


def sealed(value: Any) -> Any:
    """A field's value, out of reach of whoever passed it: lists become tuples, arrays copies."""
    if isinstance(value, (list, tuple, dict)):
        entries = {key: sealed(entry) for key, entry in _entries(value)}
        if dotted := [k for k in entries if "." in str(k) and holds_modules(entries[k])]:
            raise ValueError(
                f"a module is under the key {dotted[0]!r}; expected a key without a dot, "
                "as dots separate the parts of a parameter's name"
            )
        return _like(value, entries)
    return read_only(value.copy()) if isinstance(value, np.ndarray) else value


def equal(a: Any, b: Any) -> bool:
    a, b = getval(a), getval(b)
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=is_float(a.dtype))
    if isinstance(a, functools.partial):
        return equal((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
    if isinstance(a, (tuple, dict)):
        a, b = dict(_entries(a)), dict(_entries(b))
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    return bool(a == b)
