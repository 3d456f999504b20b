"""A table of learned vectors, with PyTorch's parameter and initialisation."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnn.core import calls
from refnn.core.arrays import Array
from refnn.core.module import Module
from refnn.core.pairs import differentiable
from refnn.core.parameter import Initializer, Parameter
from refnn.kernels.embedding import embedding_backward, embedding_forward
from refnn.layers import options
from refnn.layers.initializers import for_rows, normal
from refnn.training.indices import checked_indices

_embed = differentiable(embedding_forward, embedding_backward)


class Embedding(Module):
    """Look up integers of any shape (...) in `weight`, to give (..., features).

    `weight` is (num_embeddings, features), and `init` draws it with `weight_init`: N(0, 1).
    """

    num_embeddings: int
    features: int
    _: dataclasses.KW_ONLY
    param_dtype: Any = np.float32
    weight_init: Initializer = dataclasses.field(default=normal(), repr=False)
    weight: Array = Parameter(
        lambda self, _: (self.num_embeddings, self.features),
        init_for=lambda self, _: for_rows(self.weight_init),
    )

    def __call__(self, x: ArrayLike) -> Array:
        if calls.is_probing():  # a shape is probed with floats
            return np.zeros((*np.shape(x), self.features), self.weight.dtype)
        return _embed(self.weight, indices=checked_indices(x, "x", self.num_embeddings))

    def _check_options(self) -> None:
        options.check(
            self,
            num_embeddings=options.positive_integer,
            features=options.positive_integer,
            param_dtype=options.float_dtype,
            weight_init=options.initializer,
        )
