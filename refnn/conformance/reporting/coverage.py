"""Which sizes and options a run really had."""

from collections.abc import Sequence
from typing import Any

from refnn.conformance.cases.limits import Limits
from refnn.conformance.cases.recipe import Recipe


def covered(recipes: Sequence[Recipe]) -> dict[str, list[Any]]:
    """The values that each axis took."""
    names = [*recipes[0].target.axes, *recipes[0].target.multiples] if recipes else []
    return {name: sorted({recipe[name] for recipe in recipes}) for name in names}


def untried(limits: Limits, recipes: Sequence[Recipe]) -> list[str]:
    """A sentence on the declared sizes that no recipe has."""
    target, missed = limits.target, []
    for name, sizes in limits.declared_sizes().items():
        axes = (
            [name]
            if name in target.axes or name in target.multiples
            else list(target.sized(name, 1))
        )
        tried = {recipe[axis] for recipe in recipes for axis in axes}
        if left := [size for size in sizes if size not in tried]:
            missed.append(
                f"{name} {', '.join(map(str, left[:8]))}"
                + (f" and {len(left) - 8} more" if len(left) > 8 else "")
            )
    return [f"Declared for {target.name}, but not tried: {'; '.join(missed)}."] if missed else []


def in_words(axes: dict[str, list[Any]]) -> str:
    """Ranges of numbers, then the options that varied or were on."""
    sizes, options = [], []
    for name, values in axes.items():
        if type(values[0]) is int:
            sizes.append(f"{name} {values[0]}" + (f"–{values[-1]}" if len(values) > 1 else ""))
        elif True in values and type(values[0]) is bool:
            options.append(name)
        elif (
            type(values[0]) is str
            and values != ["none"]
            and not name.endswith(("_axes", "_layout"))
        ):
            options.append(f"{name} ({', '.join(value for value in values if value != 'none')})")
    return "; ".join(filter(None, map(", ".join, (sizes, options))))
