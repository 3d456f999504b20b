"""Parameters by dotted name: flatten a nested mapping, and hold it against what is expected."""

from collections.abc import Iterator, Mapping
from typing import Any

from refnn.core.arrays import Arrays, Shape


def flattened(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Join the keys of nested mappings with dots, as in {"0+": {"kernel": w}} -> "0+.kernel"."""
    if not hasattr(mapping, "items"):  # autograd's traced dict is no Mapping
        raise TypeError(f"parameters is a {type(mapping).__name__}; expected a dict of arrays")
    for key, value in mapping.items():
        if hasattr(value, "items"):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def below(prefix: str, arrays: Arrays) -> Arrays:
    """The entries whose names start with `prefix`, without it."""
    if not prefix:
        return arrays
    return {name[len(prefix) :]: x for name, x in arrays.items() if name.startswith(prefix)}


def mismatches(given: Arrays, expected: Mapping[str, Shape | None]) -> list[tuple[str, str]]:
    """Each missing, surplus or misshapen name, as (kind, description). None fits any shape."""
    found = [("missing", name) for name in expected if name not in given]
    found += [("surplus", name) for name in given if name not in expected]
    return found + [
        ("misshapen", f"{name} is {given[name].shape}, expected {shape}")
        for name, shape in expected.items()
        if name in given and shape not in (None, given[name].shape)
    ]


def require_match(given: Arrays, expected: Mapping[str, Shape | None], owner: str) -> None:
    if found := mismatches(given, expected):
        lines = [
            f"\n  {kind}: " + "; ".join(text for k, text in found if k == kind)
            for kind in dict(found)
        ]
        raise ValueError(f"the parameters do not fit this {owner}:" + "".join(lines))
