"""The target `encoder`. It inherits the deviations of its steps from their own targets."""

from refnn.conformance.targets.encoder import (  # noqa: F401, I001  (each adds its entries)
    properties,
    dropout,
    edges,
    deviations,
)
from refnn.conformance.targets.encoder.target import TARGET, EncoderConfig

__all__ = ["TARGET", "EncoderConfig"]
