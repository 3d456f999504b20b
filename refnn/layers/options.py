"""Checks of a layer's options. Each returns the value as a plain Python type.

That matters: a NumPy float64 scalar as an option would turn a float32 computation into float64.
"""

import enum
import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np

from refnn.core import tree
from refnn.core.arrays import is_float
from refnn.core.module import Module
from refnn.core.parameter import missing
from refnn.kernels.activations import ACTIVATIONS


def check(module: object, **checks: Callable[[str, Any], Any]) -> None:
    """Replace each named field of a module under construction by its checked value."""
    vars(module).update({name: valid(name, vars(module)[name]) for name, valid in checks.items()})


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} is {value!r}; expected an integer of at least 1")
    return int(value)


def optional_degree(name: str, value: Any) -> int | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Integral) or value < 0
    ):
        raise ValueError(f"{name} is {value!r}; expected an integer of at least 0, or None")
    return None if value is None else int(value)


def non_negative(name: str, value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, float | Real)
        or not 0 <= float(value) < math.inf
    ):
        raise ValueError(f"{name} is {value!r}; expected a finite number of at least 0")
    return float(value)


def probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} is {value!r}; expected a number from 0 to 1")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def initializer(name: str, value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"{name} is {value!r}; expected a function of (rng, shape, dtype)")
    return value


def optional_initializer(name: str, value: Any) -> Any:
    return None if value is None else initializer(name, value)


_PRECISIONS = {
    **dict.fromkeys(("default", "fastest", "bfloat16"), "default"),
    **dict.fromkeys(("high", "bfloat16_3x", "tensorfloat32"), "high"),
    **dict.fromkeys(("highest", "float32"), "highest"),
}


def precision(name: str, value: Any) -> str | None:
    """A `jax.lax.Precision`, any of its names, or a pair of them, of which the higher counts."""
    if isinstance(value, tuple) and len(value) == 2:
        return max(precision(name, each) or "default" for each in value)  # sorted by the alphabet
    word = value.name.lower() if isinstance(value, enum.Enum) else value
    if not (word is None or (isinstance(word, str) and word in _PRECISIONS)):
        names = ", ".join(map(repr, _PRECISIONS))
        raise ValueError(f"{name} is {value!r}; expected None, a jax.lax.Precision, or {names}")
    return word and _PRECISIONS[word]


def activation(name: str, value: Any) -> Any:
    if isinstance(value, Module) and any(p._own or missing(p) for _, p in tree.walk(value)):
        raise ValueError(f"{name} is a module with parameters; expected a plain function")
    is_function = callable(value) and not isinstance(value, type)
    if not is_function and not (isinstance(value, str) and value in ACTIVATIONS):
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"{name} is {value!r}; expected {names} or a function")
    return value


def float_dtype(name: str, value: Any) -> np.dtype[Any]:
    if isinstance(value, str) and value == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the name)
    try:
        dtype = None if value is None else np.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or not is_float(dtype):
        raise ValueError(f"{name} is {value!r}; expected float64, float32, float16 or bfloat16")
    return dtype


def optional_float_dtype(name: str, value: Any) -> np.dtype[Any] | None:
    return None if value is None else float_dtype(name, value)
