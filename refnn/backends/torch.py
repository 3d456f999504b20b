"""PyTorch's `nn.TransformerEncoderLayer`: its training path, and its fast path for inference."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch

from refnn.conformance.cases.case import Case, additive, causal_mask
from refnn.conformance.targets import WIDEST
from refnn.core.arrays import Array, Arrays
from refnn.weights.foreign import as_numpy


def to_tensor(array: Array, dtype: str, device: Any = "cpu") -> Any:
    """A copy as a tensor of the named dtype. A boolean array stays boolean."""
    if array.dtype == bool:
        return torch.tensor(np.array(array), device=device)
    return torch.tensor(array.astype(np.float64), dtype=getattr(torch, dtype), device=device)


def to_activation(name: str) -> Any:
    """refnn's name of an activation as the `activation` of PyTorch's layer."""
    return {"gelu_tanh": torch.nn.GELU("tanh"), "silu": torch.nn.SiLU()}.get(name, name)


def to_module(config: Any, params: Arrays, dtype: str = "float32", device: Any = "cpu") -> Any:
    """PyTorch's layer with these parameters. `config` is a refnn layer, or a case's config.

    PyTorch's `bias=False` keeps the norms' scales. Where `params` has none, they are ones.
    """
    width = params["linear1.weight"].shape[1]
    module = torch.nn.TransformerEncoderLayer(
        width,
        config.nhead,
        config.dim_feedforward,
        config.dropout,
        to_activation(config.activation),
        config.layer_norm_eps,
        batch_first=True,
        norm_first=config.norm_first,
        bias=config.bias,
        device="meta",  # skips drawing parameters that are about to be replaced
    )
    params = {"norm1.weight": np.ones(width), "norm2.weight": np.ones(width)} | params
    module.load_state_dict({n: to_tensor(p, dtype, device) for n, p in params.items()}, assign=True)
    return module


def to_mask_keywords(
    length: int,
    is_causal: bool = False,
    src_mask: Array | None = None,
    src_key_padding_mask: Array | None = None,
    dtype: str = "float32",
    device: Any = "cpu",
) -> dict[str, Any]:
    """refnn's masks as keywords of PyTorch's layer.

    PyTorch's `is_causal` is only a hint about `src_mask`, and its two masks must be of one kind.
    """
    given = {
        "src_mask": causal_mask(length) if is_causal else src_mask,
        "src_key_padding_mask": src_key_padding_mask,
    }
    masks = {name: mask for name, mask in given.items() if mask is not None}
    if len({mask.dtype == bool for mask in masks.values()}) > 1:
        masks = {name: additive(mask, np.float64) for name, mask in masks.items()}
    return {"is_causal": is_causal} | {n: to_tensor(m, dtype, device) for n, m in masks.items()}


def checked_device(device: str) -> str:
    """Raise if `device` is unusable, which is the caller's mistake and no finding."""
    torch.zeros(1, device=device).cpu()
    return device


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """Set the global switches that decide which path runs, whatever the user's program has set."""
    precision, is_fast = (
        torch.get_float32_matmul_precision(),
        torch.backends.mha.get_fastpath_enabled(),
    )
    torch.set_float32_matmul_precision("highest")
    torch.backends.mha.set_fastpath_enabled(True)
    try:
        with torch.autocast("cpu", enabled=False), torch.enable_grad():
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.backends.mha.set_fastpath_enabled(is_fast)


class OnDevice:
    def __init__(self, device: str = "cpu") -> None:
        self.device = checked_device(device)


class _Layer(OnDevice):
    limits: ClassVar[dict[str, Any]] = WIDEST

    def _prepared(self, case: Case) -> tuple[Any, Any, Any]:
        """The module, a function of the input that calls it, and the input."""
        place = case.dtype, self.device
        module = to_module(case.config, case.params, *place)
        given = case.src_mask, case.src_key_padding_mask
        masks = to_mask_keywords(case.x.shape[1], case.config.is_causal, *given, *place)
        return module, functools.partial(module, **masks), to_tensor(case.x, *place)


class Torch(_Layer):
    """The training path, which PyTorch takes whenever it records gradients."""

    def encoder_forward(self, case: Case) -> Array:
        return self.encoder_train(case.but(dropout=0.0))

    def encoder_train(self, case: Case) -> Array:
        _, call, x = self._prepared(case)
        with pinned():
            return as_numpy(call(x), "y")

    def encoder_backward(self, case: Case, dy: Array) -> tuple[Array, Arrays]:
        return self.encoder_train_backward(case.but(dropout=0.0), dy)[1:]

    def encoder_train_backward(self, case: Case, dy: Array) -> tuple[Array, Array, Arrays]:
        module, call, x = self._prepared(case)
        with pinned():
            (y := call(x.requires_grad_())).backward(to_tensor(dy, case.dtype, self.device))
        grads = {name: as_numpy(module.get_parameter(name).grad, name) for name in case.params}
        return as_numpy(y, "y"), as_numpy(x.grad, "dx"), grads


class TorchFastPath(_Layer):
    """`eval()` under `no_grad()`, where PyTorch runs a fused kernel."""

    # Otherwise PyTorch falls back to the training path.
    limits: ClassVar[dict[str, Any]] = {"nhead": range(2, 65, 2), "bias": True}

    def encoder_forward(self, case: Case) -> Array:
        module, call, x = self._prepared(case)
        module.eval()
        with pinned(), torch.no_grad():
            return as_numpy(call(x), "y")
