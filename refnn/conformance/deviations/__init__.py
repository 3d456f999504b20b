"""The catalogue of known deviations: faults that ports have shipped, and libraries' conventions.

Diagnosis searches it, `refnn check numpy --inject NAME` runs an entry, and the kit's own tests
use it as their mutations.
"""

import difflib

from refnn.conformance.deviations import (  # noqa: F401  (each adds its entries)
    activation,
    attention,
    dropout,
    edge,
    gradients,
    irreps,
    layer_norm,
    masks,
    wiring,
)
from refnn.conformance.deviations.tools import CATALOGUE
from refnn.conformance.reference import Deviation

__all__ = ["CATALOGUE", "Deviation", "deviation_named"]


def deviation_named(name: str) -> Deviation:
    if name not in CATALOGUE:
        close = ", ".join(difflib.get_close_matches(name, CATALOGUE, 3, 0.4))
        raise ValueError(
            f"there is no deviation {name!r}; `refnn list deviations` shows them all"
            + (f", such as {close}" if close else "")
        )
    return CATALOGUE[name]
