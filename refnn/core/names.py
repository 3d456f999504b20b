"""Parameters by dotted name: flatten a nested mapping, and hold it against what is expected."""

from collections.abc import Collection, Iterator, Mapping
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


def grouped(arrays: Arrays, prefixes: Collection[str]) -> dict[str, Arrays]:
    """Each array under the longest prefix that starts its name, without it. "" must be one."""
    groups: dict[str, Arrays] = {prefix: {} for prefix in prefixes}
    for name, x in arrays.items():
        end = name.rfind(".") + 1
        while name[:end] not in groups:
            end = name.rfind(".", 0, end - 1) + 1
        groups[name[:end]][name[end:]] = x
    return groups


def printable(text: str) -> str:
    """Text from a file or a user, with control codes spelt out so that they stay text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _mismatches(given: Arrays, expected: Mapping[str, Shape | None]) -> list[tuple[str, str]]:
    """Each missing, surplus or misshapen name, as (kind, description). None fits any shape."""
    found = [("missing", name) for name in expected if name not in given]
    found += [("surplus", name) for name in given if name not in expected]
    return found + [
        ("misshapen", f"{name} is {given[name].shape}, expected {shape}")
        for name, shape in expected.items()
        if name in given and shape not in (None, given[name].shape)
    ]


def require_match(given: Arrays, expected: Mapping[str, Shape | None], owner: str) -> None:
    if found := _mismatches(given, expected):
        lines = []
        for kind in dict(found):
            texts = [printable(text[:200]) for k, text in found if k == kind]
            more = [f"and {len(texts) - 30} more"] if len(texts) > 30 else []
            lines.append(f"\n  {kind}: " + "; ".join(texts[:30] + more))
        raise ValueError(f"the parameters do not fit this {owner}:" + "".join(lines))
