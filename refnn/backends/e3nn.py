"""e3nn's `o3.Linear` as the irrep Dense."""

import functools
import math
import warnings
from typing import Any

import numpy as np
import torch
from e3nn import o3

from refnn.backends.torch import checked_device, to_tensor
from refnn.conformance.cases.case import Case
from refnn.core.arrays import Array, Arrays
from refnn.irreps import blocks, layout_of
from refnn.weights.foreign import as_numpy


def to_irreps(parities: int, max_degree: int, features: int) -> Any:
    """A layout as `o3.Irreps`, in the order of `refnn.irreps.blocks`: "0+" is 0e, "1-" is 1o."""
    names = [b.name.replace("+", "e").replace("-", "o") for b in blocks(parities, max_degree)]
    return o3.Irreps([(features, name) for name in names])


def to_features(x: Array) -> Array:
    """(..., P, (L+1)**2, F) as e3nn's one axis, on which each block is (F, 2l + 1).

    The components of a degree keep e3x's basis, which `o3.Linear` cannot tell from e3nn's own.
    e3nn's harmonics and tensor products can.
    """
    parts = [x[..., b.parity, b.components, :] for b in blocks(*layout_of(x.shape))]
    flat = [p.mT.reshape(*x.shape[:-3], math.prod(p.shape[-2:])) for p in parts]
    return np.concatenate(flat, -1)


def from_features(flat: Array, parities: int, max_degree: int) -> Array:
    """The inverse of `to_features`."""
    leading, components = flat.shape[:-1], (max_degree + 1) ** 2
    features = flat.shape[-1] // (parities * components)
    x = np.empty((*leading, parities, components, features), flat.dtype)
    slices = to_irreps(parities, max_degree, features).slices()
    for block, at in zip(blocks(parities, max_degree), slices, strict=True):
        part = x[..., block.parity, block.components, :].mT
        part[...] = flat[..., at].reshape(part.shape)
    return x


def to_weights(params: Arrays, parities: int, max_degree: int) -> Arrays:
    """refnn's parameters as the "weight" and "bias" of `o3.Linear`, in float64.

    e3nn divides by sqrt(in_features) when it runs, so its weights are larger by that factor.
    """
    kernels = np.array([params[f"{b.name}.kernel"] for b in blocks(parities, max_degree)], float)
    bias = {"bias": params["0+.bias"].astype(float)} if "0+.bias" in params else {}
    return {"weight": kernels.ravel() * math.sqrt(kernels.shape[1])} | bias


def from_weights(
    weights: Arrays, parities: int, max_degree: int, in_features: int, gradients: bool = False
) -> Arrays:
    """The inverse of `to_weights`. Gradients scale the other way, so say if these are such."""
    layout = blocks(parities, max_degree)
    kernels = weights["weight"].astype(float).reshape(len(layout), in_features, -1)
    kernels *= in_features ** (0.5 if gradients else -0.5)
    params = {f"{b.name}.kernel": kernel for b, kernel in zip(layout, kernels, strict=True)}
    # Without biases, e3nn's state dict has an empty one.
    return params | ({"0+.bias": weights["bias"]} if len(weights.get("bias", ())) else {})


@functools.lru_cache(maxsize=256)
def _linear(layout: tuple[int, int], n_in: int, n_out: int, use_bias: bool) -> Any:
    irreps = to_irreps(*layout, n_in), to_irreps(*layout, n_out)
    with warnings.catch_warnings(action="ignore"):  # of the PyTorch functions that e3nn calls
        return o3.Linear(*irreps, biases=use_bias, internal_weights=False, shared_weights=True)


class E3nn:
    def __init__(self, device: str = "cpu") -> None:
        self.device = checked_device(device)

    def dense_forward(self, case: Case) -> Array:
        return from_features(as_numpy(self._run(case)[0], "y"), *layout_of(case.x.shape))

    @torch.enable_grad()
    def dense_backward(self, case: Case, dy: Array) -> tuple[Array, Arrays]:
        y, inputs = self._run(case)
        y.backward(to_tensor(to_features(dy), case.dtype, self.device))
        grads = {name: as_numpy(tensor.grad, name) for name, tensor in inputs.items()}
        layout = layout_of(case.x.shape)
        dx = from_features(grads.pop("features"), *layout)
        return dx, from_weights(grads, *layout, case.x.shape[-1], gradients=True)

    def _run(self, case: Case) -> tuple[Any, dict[str, Any]]:
        """The output, and the tensors that it came from."""
        layout = layout_of(case.x.shape)
        arrays = {"features": to_features(case.x)} | to_weights(case.params, *layout)
        inputs = {
            n: to_tensor(a, case.dtype, self.device).requires_grad_() for n, a in arrays.items()
        }
        linear = _linear(layout, case.x.shape[-1], case.config.features, case.config.use_bias)
        return linear(**inputs), inputs
