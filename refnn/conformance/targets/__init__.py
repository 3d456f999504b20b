"""A target is one thing that a backend can be checked for.

Nothing outside this folder names one.
"""

from refnn.conformance.targets import (  # noqa: I001  (in the order that they run)
    encoder,
    dense,
    tensor,
    attention,
    layer_norm,
    linear,
    softmax,
    activation,
)
from refnn.conformance.targets.shared import general, indexing  # noqa: F401  (add their deviations)
from refnn.conformance.targets.target import TARGETS, Target

__all__ = [
    "BUILT_IN_TARGETS",
    "DEFAULT_VECTORS",
    "TARGETS",
    "WIDEST",
    "DenseConfig",
    "EncoderConfig",
    "Target",
    "dense_cases",
    "encoder_cases",
]

BUILT_IN_TARGETS: dict[str, Target] = {
    module.TARGET.name: module.TARGET
    for module in (encoder, dense, tensor, attention, layer_norm, linear, softmax, activation)
}
# The limits of a backend that has every option, including those that it must opt into.
WIDEST = {
    name: {
        key: (*a.usual, *a.others)
        for key, a in target.limit_keys.items()
        if a.kind == "choice" and a.others
    }
    for name, target in BUILT_IN_TARGETS.items()
}
DEFAULT_VECTORS = ("encoder", "dense")
EncoderConfig, DenseConfig = encoder.EncoderConfig, dense.DenseConfig
encoder_cases, dense_cases = encoder.TARGET.cases, dense.TARGET.cases
