"""e3x's `nn.Dense`, jitted."""

import functools
from typing import Any

import e3x
import jax
import numpy as np

from refnn.conformance.cases.case import Case
from refnn.core.arrays import Array, Arrays
from refnn.layers.irrep_dense import IrrepDense
from refnn.weights.foreign import from_mapping, to_flax


def _apply(features: int, use_bias: bool, variables: Any, x: Any) -> Any:
    # On a GPU, JAX's default precision for float32 is TensorFloat-32.
    return e3x.nn.Dense(features, use_bias, precision="highest").apply(variables, x)


_forward = jax.jit(_apply, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(features: int, use_bias: bool, variables: Any, x: Any, dy: Any) -> Any:
    return jax.vjp(functools.partial(_apply, features, use_bias), variables, x)[1](dy)


def _arguments(case: Case) -> tuple[Any, ...]:
    config, dtype = case.config, case.format.dtype
    params = {name: array.astype(dtype) for name, array in case.params.items()}
    variables = to_flax(IrrepDense(config.features, config.use_bias).with_parameters(params))
    return config.features, config.use_bias, variables, case.x.astype(dtype)


class E3x:
    def dense_forward(self, case: Case) -> Array:
        with jax.enable_x64(case.dtype == "float64"):
            return np.asarray(_forward(*_arguments(case)))

    def dense_backward(self, case: Case, dy: Array) -> tuple[Array, Arrays]:
        with jax.enable_x64(case.dtype == "float64"):
            grads, dx = _backward(*_arguments(case), dy.astype(case.format.dtype))
        return np.asarray(dx), from_mapping(grads, prefix="")
