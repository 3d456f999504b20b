"""e3x's `nn.Dense` and `nn.Tensor`, jitted."""

import functools
from typing import Any

import e3x
import jax
import numpy as np

from refnn.conformance.cases.case import Case
from refnn.core.arrays import Array
from refnn.weights.foreign import from_mapping, nested


@functools.partial(jax.jit, static_argnums=0)
def _forward(module: Any, variables: Any, *inputs: Any) -> Any:
    return module.apply(variables, *inputs)


@functools.partial(jax.jit, static_argnums=0)
def _backward(module: Any, variables: Any, *inputs: Any, dy: Any) -> Any:
    y, pullback = jax.vjp(module.apply, variables, *inputs)
    return pullback(dy.astype(y.dtype))


def _arguments(case: Case) -> tuple[Any, ...]:
    kind, dtype = {"dense": e3x.nn.Dense, "tensor": e3x.nn.Tensor}[case.layer], case.format.dtype
    # On a GPU, JAX's default precision for float32 is TensorFloat-32.
    module = kind(**vars(case.config) | {"precision": "highest"})
    variables = nested({name: array.astype(dtype) for name, array in case.params.items()})
    return module, variables, *(x.astype(dtype) for x in case.inputs.values())


class E3x:
    compiles = True

    def dense_forward(self, case: Case) -> Array:
        with jax.enable_x64(case.dtype == "float64"):
            return np.asarray(_forward(*_arguments(case)))

    def dense_backward(self, case: Case, dy: Array) -> tuple[Any, ...]:
        with jax.enable_x64(case.dtype == "float64"):
            grads, *dx = _backward(*_arguments(case), dy=dy)
        return *map(np.asarray, dx), from_mapping(grads, prefix="")

    tensor_forward, tensor_backward = dense_forward, dense_backward
