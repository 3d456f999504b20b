"""refnn: a NumPy reference for the transformer encoder layer and the irrep Dense."""

import importlib
from types import ModuleType

from refnn import irreps
from refnn.core.module import Module, Parameter
from refnn.layers import initializers
from refnn.layers.encoder import TransformerEncoderLayer
from refnn.layers.irrep_dense import IrrepDense
from refnn.layers.parts import Activation, Dropout, LayerNorm, Linear
from refnn.layers.self_attention import SelfAttention
from refnn.layers.sequential import Sequential

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "Dropout",
    "IrrepDense",
    "LayerNorm",
    "Linear",
    "Module",
    "Parameter",
    "SelfAttention",
    "Sequential",
    "TransformerEncoderLayer",
    "initializers",
    "irreps",
]


def __getattr__(name: str) -> ModuleType:
    """Import the heavy subpackages on first use."""
    if name in ("backends", "conformance", "plot"):
        return importlib.import_module(f"refnn.{name}")
    raise AttributeError(f"module 'refnn' has no attribute {name!r}")
