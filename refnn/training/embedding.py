"""A table of learned vectors, with PyTorch's parameter and initialisation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnn.core import inference
from refnn.core.arrays import Array, Arrays, Shape
from refnn.core.module import Module, Parameter
from refnn.core.names import require_match
from refnn.core.pairs import differentiable
from refnn.kernels.embedding import embedding_backward, embedding_forward
from refnn.layers import options
from refnn.layers.initializers import normal
from refnn.training.indices import checked_indices

_embed = differentiable(embedding_forward, embedding_backward)


class Embedding(Module):
    """Look up integers of any shape (...) in `weight`, to give (..., features).

    `weight` is (num_embeddings, features), and `init` draws it from N(0, 1).
    """

    num_embeddings: int
    features: int
    _: dataclasses.KW_ONLY
    param_dtype: Any = np.float32
    weight: Array = Parameter(lambda self, _: (self.num_embeddings, self.features), normal())

    def __post_init__(self) -> None:
        options.check(
            self,
            num_embeddings=options.positive_integer,
            features=options.positive_integer,
            param_dtype=options.float_dtype,
        )
        if self.weight is not None:
            require_match({"weight": np.asarray(self.weight)}, self._expected({}), "Embedding")

    def __call__(self, x: ArrayLike) -> Array:
        if inference.is_probing(self):  # a shape is probed with floats
            return np.zeros((*np.shape(x), self.features), self.weight.dtype)
        return _embed(self.weight, indices=checked_indices(x, "x", self.num_embeddings))

    def _has_fixed_shapes(self) -> bool:
        return True

    def _expected(self, given: Arrays) -> Mapping[str, Shape | None]:
        return {"weight": (self.num_embeddings, self.features)}
