"""The target `attention`, and the deviations of attention in any layer."""

from refnn.conformance.targets.attention import (  # noqa: F401  (each adds its entries)
    deviations,
    dropout,
    mask_deviations,
    position_deviations,
    properties,
)
from refnn.conformance.targets.attention.target import TARGET

__all__ = ["TARGET"]
