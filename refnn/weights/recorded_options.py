"""A module's options as text, so that a file can tell when its weights meet other options."""

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from refnn.core.module import Module
from refnn.core.names import printable
from refnn.layers.initializers import normal, uniform

# None of these can change what loaded weights compute.
_NOT_RECORDED: tuple[str, ...] = (
    "param_dtype",
    "kernel_init",
    "weight_init",
    "bias_init",
    "_frozen",
    "_local",
)
_NOT_RECORDED += ("dense_kernel_init", "dense_bias_init", "tensor_kernel_init")
_UNKNOWN = "(cannot be compared)"


def options_of(module: Module, prefix: str = "") -> dict[str, str]:
    """Each option that is not None, and each part's "class", under dotted names."""
    return dict(_described(module, prefix))


def require_same_options(
    saved: Mapping[str, str], template: Module, ignore: Collection[str], path: object
) -> None:
    own = options_of(template)
    differences, unknown = [], []
    for name in sorted(saved.keys() | own.keys()):
        if any(f".{ignored}." in f".{name}." for ignored in (*ignore, *_NOT_RECORDED)):
            continue
        there, here = saved.get(name), own.get(name)
        if there != here:
            differences.append(
                "\n  " + printable(f"{name} is {there} in the file and {here} in the template")
            )
        elif here == _UNKNOWN:
            unknown.append(name)
    if differences:
        raise ValueError(
            f"{path} was saved from a module with other options:{''.join(differences)}\n"
            "To change an option on purpose, name it in ignore=[...]."
        )
    if unknown:
        warnings.warn(
            f"{path} cannot confirm that {unknown} are as they were when it was saved. "
            "Use top-level functions for them, or name them in ignore=[...].",
            stacklevel=3,
        )


def _described(value: Any, prefix: str) -> Iterator[tuple[str, str]]:
    entries: Any
    if isinstance(value, Module):
        yield prefix + "class", type(value).__name__
        names = [field.name for field in dataclasses.fields(value)]
        entries = [(n, vars(value).get(n)) for n in names if n not in _NOT_RECORDED]
    elif isinstance(value, functools.partial):
        entries = [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    elif isinstance(value, dict):
        entries = value.items()
    elif isinstance(value, tuple | list):
        entries = enumerate(value)
    else:
        yield prefix[:-1], _as_text(value)
        return
    for key, entry in entries:
        if entry is not None:
            yield from _described(entry, f"{prefix}{key}.")


def _as_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(value.tobytes()).hexdigest()[:16]
        return f"{value.dtype}{list(value.shape)} with digest {digest}"
    if isinstance(value, normal | uniform):  # as format version 1 has them
        return _UNKNOWN
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, set | frozenset):  # its order differs from one process to the next
        return repr(sorted(map(_as_text, value)))
    if name := getattr(value, "__name__", None):
        # The name of a lambda, a closure or a bound method does not say what it computes.
        is_local = getattr(value, "__qualname__", "").endswith(f"<locals>.{name}")
        is_unnamed = name == "<lambda>" or is_local or hasattr(value, "__func__")
        return _UNKNOWN if is_unnamed else name
    return _UNKNOWN if " at 0x" in repr(value) else repr(value)
