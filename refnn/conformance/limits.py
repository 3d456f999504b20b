"""A backend's declared limits, and how a recipe is moved inside them."""

import difflib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refnn.conformance.case import Case
from refnn.conformance.formats import DTYPES
from refnn.conformance.recipe import (
    CHOICES,
    MASK_KINDS,
    SIMPLEST,
    SIZES,
    Recipe,
    expected_for,
    is_valid,
)

# What a backend is taken to support when it does not say: the specs' own options.
_DEFAULTS: dict[str, Sequence[Any]] = {
    **CHOICES,
    "dtype": DTYPES,
    "activation": ("relu", "gelu"),
    "norm_scale": (False,),
    "is_causal": (False, True),
    "src_mask": tuple(kind for kind in MASK_KINDS if kind != "causal"),
    "src_key_padding_mask": ("none", "bool"),
}
# The limits of a backend that has refnn's additions to the specs too.
WIDEST = {
    "activation": CHOICES["activation"],
    "norm_scale": CHOICES["norm_scale"],
    "src_key_padding_mask": CHOICES["padding"],
}
_NAMED_CHOICES = {
    "dtype": DTYPES,
    "is_causal": (False, True),
    "src_mask": _DEFAULTS["src_mask"],
    "src_key_padding_mask": CHOICES["padding"],
}
NAMES = tuple(
    name
    for name in (*_NAMED_CHOICES, "d_model", *SIMPLEST["encoder"], *SIMPLEST["dense"])
    if name not in ("mask", "padding")
)
_MOST_HEADS = 256


class Limits:
    """For each option or size, the values that a backend supports: a list, a range or one value."""

    def __init__(self, declared: Mapping[str, Any] | None = None) -> None:
        if not isinstance(declared, Mapping | None):
            raise ValueError(f"limits is a {type(declared).__name__}; expected a dict")
        checked = {name: _checked(name, values) for name, values in (declared or {}).items()}
        self.declared = dict(sorted(checked.items()))  # so that their order changes no case
        allowed = _DEFAULTS | self.declared
        causal = ["causal"] * (True in allowed["is_causal"] and "none" in allowed["src_mask"])
        explicit = list(allowed["src_mask"]) * (False in allowed["is_causal"])
        allowed["mask"] = [kind for kind in MASK_KINDS if kind in causal + explicit]
        allowed["padding"] = allowed["src_key_padding_mask"]
        self.allowed = allowed
        if not allowed["mask"]:
            raise ValueError('limits has is_causal True only, which needs "none" in src_mask')
        if "d_model" in allowed and not self._head_splits(1, 1):
            raise ValueError("limits has no nhead and head_dim whose product is in d_model")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Limits) and self.declared == other.declared

    def __hash__(self) -> int:
        return hash(frozenset(self.declared))

    def allows(self, axis: str, value: Any) -> bool:
        return axis not in self.allowed or value in self.allowed[axis]

    def admits(self, case: Case) -> bool:
        return all(self.allows(axis, value) for axis, value in axes_of(case).items())

    def fit(self, recipe: Recipe) -> Recipe:
        """The nearest recipe inside the limits."""
        axes = {}
        for n, axis in enumerate(SIMPLEST[recipe.layer]):
            if not self.allows(axis, recipe[axis]):
                values = self.allowed[axis]
                if axis in SIZES or axis == "dropout":
                    axes[axis] = _nearest(values, recipe[axis])
                else:
                    rng = np.random.default_rng([recipe.seed, n])
                    axes[axis] = values[int(rng.integers(len(values)))]
        recipe = recipe.but(**axes)
        if recipe.layer == "encoder" and not self.allows("d_model", recipe["d_model"]):
            nhead, head_dim = self._head_splits(recipe["nhead"], recipe["head_dim"])[0]
            recipe = recipe.but(nhead=nhead, head_dim=head_dim)
        return recipe

    def _head_splits(self, nhead: int, head_dim: int) -> list[tuple[int, int]]:
        """Allowed (nhead, head_dim) whose product is an allowed width, the nearest first."""
        widths = self.allowed["d_model"]
        near = {*widths[:64], _nearest(widths, nhead * head_dim)}
        splits = [
            (n, width // n)
            for width, n in itertools.product(sorted(near), range(1, _MOST_HEADS + 1))
            if width % n == 0 and self.allows("nhead", n) and self.allows("head_dim", width // n)
        ]
        return sorted(
            splits,
            key=lambda s: (
                2 * abs(math.log(s[0] * s[1] / nhead / head_dim)) + abs(math.log(s[0] / nhead))
            ),
        )

    def summary(self) -> dict[str, Any]:
        """The declared limits that exclude something, as JSON can hold them."""
        return {
            name: {"min": v[0], "max": v[-1], "step": v.step} if isinstance(v, range) else list(v)
            for name, v in self.declared.items()
            if name not in _DEFAULTS or not all(value in v for value in _DEFAULTS[name])
        }


def axes_of(case: Case) -> dict[str, Any]:
    """A case's sizes and options, under the names that limits use."""
    shape, options = case.x.shape, dict(vars(case.config))
    if case.layer == "dense":
        *leading, parities, components, width = shape
        axes = {
            "parities": parities,
            "max_degree": math.isqrt(components) - 1,
            "in_features": width,
        }
        points = {"points": leading[0]} if leading else {}
        return options | axes | points | {"leading_axes": len(leading)}
    axes = dict(zip(("batch", "length", "d_model"), shape, strict=True))
    options |= axes | {"head_dim": shape[2] // case.config.nhead}
    options |= {"src_mask": "none", "src_key_padding_mask": "none"}
    for name, mask in case.masks.items():
        kind = "bool" if mask.dtype == bool else "float"
        options[name] = f"{kind}_{mask.ndim}d" if name == "src_mask" else kind
    steps = np.diff(case.padded().astype(int))
    if steps.any():
        options["padding_layout"] = (
            "right" if steps.min() >= 0 else "left" if steps.max() <= 0 else "holes"
        )
    return options


def _nearest(values: Sequence[Any], wish: float) -> Any:
    """The allowed value nearest to `wish`, but 0 only if nothing else is allowed."""
    if isinstance(values, range):
        position = min(max(round((wish - values.start) / values.step), 0), len(values) - 1)
        values = values[max(position - 1, 0) : position + 2]
    return min(values, key=lambda value: (value == 0 and wish != 0, abs(value - wish)))


def _checked(name: str, values: Any) -> Sequence[Any]:
    if name not in NAMES:
        close = difflib.get_close_matches(str(name), NAMES, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"expected {', '.join(NAMES)}"
        raise ValueError(f"limits has the key {name!r}; {hint}")
    if isinstance(values, Mapping):  # how JSON spells a range
        bounds = {"min": 1, "step": 1, **values}
        if (
            bounds.keys() != {"min", "max", "step"}
            or not all(
                type(bound) is int and name not in _NAMED_CHOICES and 0 <= bound < 2**31
                for bound in bounds.values()
            )
            or not bounds["step"]
        ):
            raise ValueError(f"limits[{name!r}] is {values}; expected integers min, max and step")
        values = range(bounds["min"], bounds["max"] + 1, bounds["step"])
    if isinstance(values, range):
        values = values[:: 1 if values.step > 0 else -1]
        to_check = [*values[:1], *values[-1:]]
    else:
        listed = (
            values if isinstance(values, list | tuple | set | frozenset | np.ndarray) else [values]
        )
        plain = [
            v.item() if isinstance(v, np.generic) else "none" if v is None else v for v in listed
        ]
        to_check = values = plain
    if not to_check:
        raise ValueError(f"limits[{name!r}] is empty; expected at least one value")
    for value in to_check:
        choices = _NAMED_CHOICES.get(name)
        if not (value in choices if choices else is_valid(name, value)):
            expected = "one of " + ", ".join(map(repr, choices)) if choices else expected_for(name)
            raise ValueError(f"limits[{name!r}] has {value!r}; expected {expected}")
    return values if isinstance(values, range) else sorted(set(values))
