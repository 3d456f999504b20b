"""Walk and copy a tree of modules, whose children sit in fields, tuples and dicts."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np

from refnn.core.arrays import is_float, read_only
from refnn.core.bridge import opened


class Node:
    """A value made of its fields."""

    _has_children: ClassVar[bool] = True  # False spares a search of its fields

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and _equal(vars(self), vars(other))

    def __hash__(self) -> int:
        return hash(type(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickling and deep copying make arrays writable.
        vars(self).update(frozen(state))


Root = TypeVar("Root", bound=Node)
_BRANCHES = (Node, tuple, dict)


def _entries(value: Any) -> Any:
    if isinstance(value, Node):
        return vars(value).items() if value._has_children else ()
    return value.items() if isinstance(value, dict) else enumerate(value)


def _like(container: Any, entries: dict[Any, Any]) -> Any:
    if isinstance(container, dict):
        return entries
    return getattr(container, "_make", tuple)(entries.values())  # a NamedTuple stays one


def walk(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each module, after the prefix of its parameters' names."""
    if isinstance(value, Node):
        yield prefix, value
    for key, entry in _entries(value):
        if isinstance(entry, _BRANCHES):
            yield from walk(entry, f"{prefix}{key}.")


def members(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What a field holds inside its tuples and dicts, by dotted name."""
    if isinstance(value, tuple | dict):
        for key, entry in _entries(value):
            yield from members(entry, f"{name}.{key}")
    else:
        yield name, value


def rebuilt(value: Root, edit: Callable[[str, Any], object], prefix: str = "") -> Root:
    """A copy of the tree, in which `edit(prefix, module)` has changed each new module."""
    entries = {
        key: rebuilt(entry, edit, f"{prefix}{key}.") if isinstance(entry, _BRANCHES) else entry  # type: ignore[type-var]
        for key, entry in _entries(value)
    }
    if not isinstance(value, Node):
        return _like(value, entries)
    copy = object.__new__(type(value))
    vars(copy).update(vars(value) | entries)
    edit(prefix, copy)
    return copy


def frozen(value: Any) -> Any:
    """A field's value, out of reach of whoever passed it: lists become tuples, arrays copies."""
    if isinstance(value, dict):
        for key in value:
            if "." in str(key) and any(walk([value[key]])):
                raise ValueError(
                    f"a module is under the key {key!r}; expected a key without a dot, "
                    "as dots separate the parts of a parameter's name"
                )
    if isinstance(value, list | tuple | dict):
        return _like(value, {key: frozen(entry) for key, entry in _entries(value)})
    return read_only(value.copy()) if isinstance(value, np.ndarray) else opened(value)


def _equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=is_float(a.dtype))
    if isinstance(a, tuple | dict):
        a, b = dict(_entries(a)), dict(_entries(b))
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return bool(a == b)
