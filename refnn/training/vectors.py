"""A model's trainable parameters as one vector, for SciPy's optimisers and for Jacobians."""

import itertools
from collections.abc import Callable
from typing import TypeVar

import autograd.numpy as anp
import numpy as np
from numpy.typing import ArrayLike

from refnn.core import tree
from refnn.core.arrays import Array, real_array
from refnn.core.module import Module
from refnn.execution.tracing import cast
from refnn.layers.layer import FLOAT32, promoted
from refnn.training.optimizers import trainable

Model = TypeVar("Model", bound=Module)


def flatten(model: Model) -> tuple[Array, Callable[[ArrayLike], Model]]:
    """A vector of the parameters that are not frozen, and the function from a vector to the model.

    Both are differentiable. Each parameter comes back in the dtype that it had.
    """
    arrays = trainable(model)
    tree.require_no_twins(model)
    dtype = promoted(FLOAT32, FLOAT32, *(x.dtype for x in arrays.values()))
    ends = list(itertools.accumulate((x.size for x in arrays.values()), initial=0))

    def unflatten(vector: ArrayLike) -> Model:
        vector = real_array(vector, "vector")
        if vector.shape != (ends[-1],):
            raise ValueError(f"vector has shape {vector.shape}; expected {(ends[-1],)}")
        spans = zip(arrays.items(), itertools.pairwise(ends), strict=True)
        return model.updated({n: vector[a:b].reshape(x.shape) for (n, x), (a, b) in spans})

    pieces = [cast(x, dtype).reshape(-1) for x in arrays.values()]
    return anp.concatenate([np.zeros(0, dtype), *pieces]), unflatten
