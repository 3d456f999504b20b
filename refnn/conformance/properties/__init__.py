"""The properties that a backend is held to, in the order that they run."""

import difflib
import fnmatch
from collections.abc import Sequence

from refnn.conformance.properties import common, dense, dropout, edge, encoder
from refnn.conformance.properties.base import PROPERTIES as _UNORDERED
from refnn.conformance.properties.base import Pool, Property

__all__ = ["PROPERTIES", "Pool", "Property", "properties_matching"]

_FILES = [module.__name__ for module in (common, dense, encoder, dropout, edge)]
PROPERTIES = {
    p.name: p
    for p in sorted(
        _UNORDERED.values(), key=lambda p: (p.layer == "dense", _FILES.index(p.test.__module__))
    )
}


def properties_matching(patterns: str | Sequence[str] | None) -> list[Property]:
    """The properties whose names match any pattern, such as "encoder.output" or "dense.*"."""
    patterns = [patterns] if isinstance(patterns, str) else patterns or ["*"]
    names = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(PROPERTIES, pattern)):
            close = ", ".join(difflib.get_close_matches(pattern, PROPERTIES, 3, 0.4))
            raise ValueError(
                f"no property matches {pattern!r}; `refnn list properties` shows them all"
                + (f", such as {close}" if close else "")
            )
        names.update(found)
    return [p for name, p in PROPERTIES.items() if name in names]
