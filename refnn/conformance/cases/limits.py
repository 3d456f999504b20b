"""A backend's declared limits, and how a recipe is moved inside them."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from refnn.conformance.cases.axes import Axis, Choice
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.formats import DTYPES
from refnn.conformance.cases.recipe import Recipe

if TYPE_CHECKING:
    from refnn.conformance.targets.target import Target

OF_EVERY_TARGET = {
    "dtype": Choice("dtype", DTYPES),
    "layout": Choice("layout", ("contiguous", "strided")),
}
_LARGEST_FACTOR = 256


class Limits:
    """For one target: the values of each size and option that a backend supports.

    `declared` holds lists and ranges. `ties` holds the sizes that must equal another.
    """

    def __init__(self, target: "Target", given: Mapping[str, Any] | None = None) -> None:
        self.target, self.given = target, given or {}
        self.keys = OF_EVERY_TARGET | target.limit_keys
        own = self.given.get(target.name) if _is_section(self.given.get(target.name)) else {}
        shared = {name: v for name, v in self.given.items() if not _is_section(v)}
        self.declared: dict[str, Sequence[Any]] = {}
        self.ties: dict[str, str] = {}
        for name, values in sorted(
            (shared | dict(own or {})).items()
        ):  # their order changes no case
            if name in self.keys and _is_tie(values, self.keys[name], target):
                self.ties[name] = values
            elif name in self.keys:
                self.declared[name] = _valid(
                    self.keys[name], _listed(name, values, self.keys[name])
                )
        defaults = {
            n: a.checked for n, a in (target.axes | self.keys).items() if a.checked is not None
        }
        self.allowed = target.allowed(defaults | self.declared)
        for name in target.multiples.keys() & self.allowed.keys():
            if self.allowed[name] and not self._factors(name, (1, 1)):
                raise ValueError(
                    f"limits has no {' and '.join(target.multiples[name])} whose product is "
                    f"in {name}"
                )

    def __eq__(self, other: object) -> bool:
        fields = ("target", "declared", "ties")
        return all(getattr(self, name) == getattr(other, name, None) for name in fields)

    def __hash__(self) -> int:
        return hash(frozenset(self.declared))

    def narrowed(self, more: Mapping[str, Any]) -> "Limits":
        return Limits(self.target, self.declared | self.ties | dict(more))

    def allows(self, axis: str, value: Any) -> bool:
        return axis not in self.allowed or value in self.allowed[axis]

    def admits(self, case: Case) -> bool:
        axes = self.target.axes_of(case)
        tied = all(axes.get(name) == axes.get(other) for name, other in self.ties.items())
        return tied and all(self.allows(axis, value) for axis, value in axes.items())

    def fit(self, recipe: Recipe, keep: Iterable[str] = ()) -> Recipe:
        """The nearest recipe inside the limits. Of two tied sizes, one in `keep` leads."""
        recipe = recipe.but(**{self.ties[name]: recipe[name] for name in keep if name in self.ties})
        axes = {}
        for n, (name, axis) in enumerate(self.target.axes.items()):
            if not self.allows(name, recipe[name]):
                values = self.allowed[name]
                if axis.kind == "size" or axis.most == 1:
                    axes[name] = _nearest(values, recipe[name])
                else:
                    axes[name] = values[
                        int(np.random.default_rng([recipe.seed, n]).integers(len(values)))
                    ]
        recipe = recipe.but(**axes)
        for name, factors in self.target.multiples.items():
            if not self.allows(name, recipe[name]):
                best = self._factors(name, [recipe[factor] for factor in factors])[0]
                recipe = recipe.but(**dict(zip(factors, best, strict=True)))
        for name, other in self.ties.items():
            size = (
                _nearest(self.allowed[name], recipe[other])
                if name in self.allowed
                else recipe[other]
            )
            recipe = recipe.but(**{name: size, other: size})
        return recipe

    def _factors(self, name: str, wish: Sequence[int]) -> list[tuple[int, int]]:
        """Allowed pairs whose product is an allowed value of `name`, the nearest first."""
        products, (first, second) = self.allowed[name], self.target.multiples[name]
        near = {*products[:64], _nearest(products, math.prod(wish))}
        pairs = [
            (n, product // n)
            for product in sorted(near)
            for n in range(1, min(product, _LARGEST_FACTOR) + 1)
            if product % n == 0 and self.allows(first, n) and self.allows(second, product // n)
        ]
        return sorted(
            pairs,
            key=lambda p: (
                9 * abs(math.log(math.prod(p) / math.prod(wish))) + abs(math.log(p[0] / wish[0]))
            ),
        )

    def declared_sizes(self) -> dict[str, list[int]]:
        """Each size that is listed, and both ends of each range."""
        return {
            name: sorted(
                {
                    v
                    for v in ([*values[:1], *values[-1:]] if isinstance(values, range) else values)
                    if v
                }
            )
            for name, values in self.declared.items()
            if self.keys[name].kind == "size"
        }

    def summary(self) -> dict[str, Any]:
        """The declared limits that exclude something, as JSON can hold them."""
        return self.ties | {
            name: _as_json(v)
            for name, v in self.declared.items()
            if v and (self.keys[name].kind != "choice" or not set(self.keys[name].usual) <= set(v))
        }


def check_limits(given: Any, targets: Mapping[str, "Target"]) -> dict[str, Any]:
    """Refuse limits that no target can read; else return them as JSON can hold them."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"limits is a {type(given).__name__}; expected a dict")
    plain: dict[str, Any] = {}
    for name, values in (given or {}).items():
        if name in targets and _is_section(values):
            plain[name] = check_limits(values, {name: targets[name]})
            continue
        owners = [(t, (OF_EVERY_TARGET | t.limit_keys).get(name)) for t in targets.values()]
        if not (axes := [axis for _, axis in owners if axis]):
            known = sorted(
                {*OF_EVERY_TARGET, *(key for t in targets.values() for key in t.limit_keys)}
            )
            close = difflib.get_close_matches(str(name), known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"expected {', '.join(known)}"
            raise ValueError(f"limits has the key {name!r}; {hint}")
        if any(axis and _is_tie(values, axis, target) for target, axis in owners):
            plain[name] = values
            continue
        listed = _listed(name, values, axes[0])
        if not listed:
            raise ValueError(f"limits[{name!r}] is empty; expected at least one value")
        for value in (listed[0], listed[-1]) if isinstance(listed, range) else listed:
            if not any(axis.is_valid(value) for axis in axes):
                raise ValueError(f"limits[{name!r}] has {value!r}; expected {axes[0].expected}")
        plain[name] = _as_json(listed)
    return plain


def _as_json(values: Sequence[Any]) -> Any:
    if isinstance(values, range):
        return {"min": values[0], "max": values[-1], "step": values.step}
    return list(values)


def _is_section(value: Any) -> bool:
    """Limits under a target's name hold for that target alone."""
    return isinstance(value, Mapping) and "max" not in value and "min" not in value


def _is_tie(value: Any, axis: Axis, target: "Target") -> bool:
    other = target.axes.get(value) if isinstance(value, str) else None
    return other is not None and axis.name in target.axes and other.kind == axis.kind == "size"


def _listed(name: str, values: Any, axis: Axis) -> Sequence[Any]:
    if isinstance(values, Mapping):  # how JSON spells a range
        bounds = {"min": 1, "step": 1, **values}
        are_sizes = all(type(bound) is int and 0 <= bound < 2**31 for bound in bounds.values())
        if bounds.keys() != {"min", "max", "step"} or not are_sizes or not bounds["step"]:
            raise ValueError(f"limits[{name!r}] is {values}; expected integers min, max and step")
        values = range(bounds["min"], bounds["max"] + 1, bounds["step"])
    if isinstance(values, range):
        rising = values[:: 1 if values.step > 0 else -1]
        return list(rising[:99]) if axis.kind == "choice" else rising
    is_many = isinstance(values, list | tuple | set | frozenset | np.ndarray)
    absent = next((v for v in ("none", False) if axis.is_valid(v)), None)
    listed = values if is_many else [values]
    return [v.item() if isinstance(v, np.generic) else absent if v is None else v for v in listed]


def _valid(axis: Axis, values: Sequence[Any]) -> Sequence[Any]:
    """Targets share keys, and one may have values that another lacks."""
    if isinstance(values, range):
        return values[1:] if values[0] < axis.least else values
    return sorted(
        set(filter(axis.is_valid, values)), key=lambda value: (str(type(value)), value or 0)
    )


def _nearest(values: Sequence[Any], wish: float) -> Any:
    """The allowed value nearest to `wish`, but 0 only if nothing else is allowed."""
    if isinstance(values, range):
        position = min(max(round((wish - values.start) / values.step), 0), len(values) - 1)
        values = values[max(position - 1, 0) : position + 2]
    return min(values, key=lambda value: (value == 0 and wish != 0, abs(value - wish)))
