"""refnn: a NumPy reference for the transformer encoder layer and e3x's irrep layers."""

import importlib
from typing import TYPE_CHECKING, Any

from refnn import irreps
from refnn.core.module import Module
from refnn.core.pairs import differentiable
from refnn.core.parameter import Parameter
from refnn.layers import initializers
from refnn.layers.attention import attention
from refnn.layers.encoder import TransformerEncoderLayer
from refnn.layers.irrep_dense import IrrepDense
from refnn.layers.irrep_tensor import IrrepTensor, IrrepTensorDense
from refnn.layers.parts import Activation, Dropout, LayerNorm, Linear
from refnn.layers.self_attention import SelfAttention
from refnn.layers.sequential import Sequential

if TYPE_CHECKING:
    from refnn import backends, conformance, plot  # noqa: F401
    from refnn.layers.stack import TransformerEncoder
    from refnn.training import (
        Embedding,
        adamw,
        clip_by_global_norm,
        cross_entropy,
        flatten,
        masked_mean,
        segment_sum,
        sgd,
    )
    from refnn.weights import load, load_state, pretrained, save, to_flax

__version__ = "0.2.0"
__all__ = [
    "Activation",
    "Dropout",
    "Embedding",
    "IrrepDense",
    "IrrepTensor",
    "IrrepTensorDense",
    "LayerNorm",
    "Linear",
    "Module",
    "Parameter",
    "SelfAttention",
    "Sequential",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "adamw",
    "attention",
    "clip_by_global_norm",
    "cross_entropy",
    "differentiable",
    "flatten",
    "initializers",
    "irreps",
    "load",
    "load_state",
    "masked_mean",
    "pretrained",
    "save",
    "segment_sum",
    "sgd",
    "to_flax",
]

# These load on first use, which keeps `import refnn` quick.
_SUBPACKAGES = ("backends", "conformance", "plot")
_HOMES = {
    "TransformerEncoder": "layers.stack",
    **dict.fromkeys(("Embedding", "adamw", "clip_by_global_norm", "cross_entropy"), "training"),
    **dict.fromkeys(("flatten", "masked_mean", "segment_sum", "sgd"), "training"),
    **dict.fromkeys(("load", "load_state", "pretrained", "save", "to_flax"), "weights"),
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"refnn.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"refnn.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'refnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
