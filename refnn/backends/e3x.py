"""e3x's `nn.Dense`, jitted."""

import functools
from typing import Any

import e3x
import jax
import numpy as np

from refnn.conformance.case import Case
from refnn.core.arrays import Array, Arrays
from refnn.core.names import flattened


def to_variables(params: Arrays, dtype: Any = None) -> dict[str, Any]:
    """refnn's flat parameters as the tree that `Dense.apply` takes."""
    tree: dict[str, Any] = {}
    for name, array in params.items():
        block, leaf = name.split(".")
        tree.setdefault(block, {})[leaf] = np.asarray(array, dtype)
    return {"params": tree}


def from_variables(variables: dict[str, Any]) -> Arrays:
    """The inverse of `to_variables`, for parameters or their gradients."""
    return {name: np.asarray(array) for name, array in flattened(variables["params"])}


def _apply(features: int, use_bias: bool, variables: Any, x: Any) -> Any:
    # On a GPU, JAX's default precision for float32 is TensorFloat-32.
    return e3x.nn.Dense(features, use_bias, precision="highest").apply(variables, x)


_forward = jax.jit(_apply, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(features: int, use_bias: bool, variables: Any, x: Any, dy: Any) -> Any:
    return jax.vjp(functools.partial(_apply, features, use_bias), variables, x)[1](dy)


def _arguments(case: Case) -> tuple[Any, ...]:
    config, dtype = case.config, case.format.dtype
    return config.features, config.use_bias, to_variables(case.params, dtype), case.x.astype(dtype)


class E3x:
    def dense_forward(self, case: Case) -> Array:
        with jax.enable_x64(case.dtype == "float64"):
            return np.asarray(_forward(*_arguments(case)))

    def dense_backward(self, case: Case, dy: Array) -> tuple[Array, Arrays]:
        with jax.enable_x64(case.dtype == "float64"):
            grads, dx = _backward(*_arguments(case), dy.astype(case.format.dtype))
        return np.asarray(dx), from_variables(grads)
