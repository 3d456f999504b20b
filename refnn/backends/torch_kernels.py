"""PyTorch's kernels on their own: attention by each of its back ends, and the smaller ones."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from refnn.backends.masks import attention_mask
from refnn.backends.torch import OnDevice, pinned, to_tensor
from refnn.conformance.cases.case import Case
from refnn.conformance.targets import WIDEST
from refnn.core.arrays import Array

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_EAGER = "torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"


class _Kernel(OnDevice):
    def _run(self, function: Callable[..., Any], case: Case, dy: Array | None = None) -> Any:
        """`function` takes the case's arrays by name.

        With `dy`, the gradients follow its output.
        """
        arrays = {n: case.inputs[n] for n in case.target.differentiated(case)} | case.params
        tensors = {
            n: to_tensor(x, case.dtype, self.device).requires_grad_(dy is not None)
            for n, x in arrays.items()
        }
        with pinned(), torch.set_grad_enabled(dy is not None):
            y = function(**tensors)
            if dy is None:
                return y
            grads = dict(
                zip(
                    tensors,
                    torch.autograd.grad(
                        y,
                        list(tensors.values()),
                        to_tensor(dy, case.dtype, self.device),
                        materialize_grads=True,
                    ),
                    strict=True,
                )
            )
        params = {name: grads.pop(name) for name in case.params}
        return y, *grads.values(), params


class Kernels(_Kernel):
    """`F.layer_norm`, `F.linear`, `F.softmax` and the activations."""

    limits: ClassVar[dict[str, Any]] = WIDEST

    def _function(self, case: Case) -> Callable[..., Any]:
        functions: dict[str, Callable[..., Any]] = {
            "layer_norm": lambda x, **params: F.layer_norm(
                x, x.shape[-1:], **params, eps=case.config.eps
            ),
            "linear": lambda x, **params: F.linear(x, **params),
            "softmax": lambda x: F.softmax(x, -1),
            "activation": lambda x: ACTIVATIONS[case.config.activation](x),
        }
        return functions[case.layer]

    def _forward(self, case: Case) -> Any:
        return self._run(self._function(case), case)

    def _backward(self, case: Case, dy: Array) -> Any:
        return self._run(self._function(case), case, dy)[1:]

    layer_norm_forward = linear_forward = softmax_forward = activation_forward = _forward
    layer_norm_backward = linear_backward = softmax_backward = activation_backward = _backward


class _Sdpa(_Kernel):
    """`scaled_dot_product_attention`.

    It has no windows, lengths or alignments, so they become a mask.
    """

    kernel: ClassVar[Any]
    limits: ClassVar[dict[str, Any]] = {"softcap": False, "key_lengths": False}

    def _attend(self, case: Case, dropout: float, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
        config = case.config
        is_plain = (
            case.mask is None
            and not config.window
            and (config.align == "top_left" or not config.is_causal)
        )
        if mask is not None:  # it is learned
            others = attention_mask(case.but(mask=None))
            mask = (
                mask
                if others is None
                else mask.masked_fill(to_tensor(others, case.dtype, self.device), -np.inf)
            )
        elif not is_plain and (given := attention_mask(case)) is not None:
            mask = to_tensor(~given if given.dtype == bool else given, case.dtype, self.device)
        options = {"scale": config.scale, "enable_gqa": q.shape[1] != k.shape[1]}
        with sdpa_kernel(self.kernel):
            return F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_plain and config.is_causal, **options
            )

    def attention_forward(self, case: Case) -> Any:
        return self._run(functools.partial(self._attend, case, 0.0), case)

    def attention_backward(self, case: Case, dy: Array) -> Any:
        return self._run(functools.partial(self._attend, case, 0.0), case, dy)[1:]

    def attention_train(self, case: Case) -> Any:
        return self._run(functools.partial(self._attend, case, case.config.dropout), case)

    def attention_train_backward(self, case: Case, dy: Array) -> Any:
        return self._run(functools.partial(self._attend, case, case.config.dropout), case, dy)


_FUSED = _Sdpa.limits | {"layout": "contiguous"}  # they refuse a last axis with a stride


class Math(_Sdpa):
    kernel = SDPBackend.MATH


class Flash(_Sdpa):
    kernel = SDPBackend.FLASH_ATTENTION

    @property
    def limits(self) -> dict[str, Any]:  # type: ignore[override]
        shared = _FUSED | {"value_dim": "head_dim", "mask_gradient": False}
        if self.device == "cpu":
            return shared | {"dropout": 0.0}
        no_masks = {"mask": "none", "window": False, "align": "top_left", "keys": "queries"}
        return shared | no_masks | {"dtype": ("float16", "bfloat16"), "head_dim": range(1, 257)}


class Efficient(_Sdpa):
    """For a GPU."""

    kernel = SDPBackend.EFFICIENT_ATTENTION
    limits: ClassVar[dict[str, Any]] = (
        _FUSED
        | dict.fromkeys(("head_dim", "value_dim"), range(8, 257, 8))
        | {"dtype": ("float32", "float16", "bfloat16"), "groups": 1}
    )


class Cudnn(_Sdpa):
    """For a GPU."""

    kernel = SDPBackend.CUDNN_ATTENTION
    limits: ClassVar[dict[str, Any]] = _FUSED | {
        "dtype": ("float16", "bfloat16"),
        "head_dim": range(8, 129, 8),
        "value_dim": "head_dim",
        "mask_gradient": False,
        **dict.fromkeys(("queries", "keys"), range(2, 4134)),
    }


class Flex(_Kernel):
    """`flex_attention`, not compiled. On a CPU it has no backward pass."""

    limits: ClassVar[dict[str, Any]] = {
        "key_lengths": False,
        "dropout": 0.0,
        "dtype": ("float32", "float16", "bfloat16"),
    }

    def attention_forward(self, case: Case) -> Any:
        from torch.nn.attention.flex_attention import flex_attention

        cap, shape, given = (
            case.config.softcap,
            (*case.q.shape[:3], case.k.shape[2]),
            attention_mask(case, as_float=True),
        )
        bias = to_tensor(np.zeros(()) if given is None else given, "float32", self.device).expand(
            shape
        )

        def modified(score: Any, *index: Any) -> Any:
            return (cap * torch.tanh(score / cap) if cap else score) + bias[index]

        def attend(q: Any, k: Any, v: Any, mask: Any = None) -> Any:
            # Dynamo would trace each new shape, only to run the same eager code.
            with warnings.catch_warnings(action="ignore"), mock.patch(_EAGER, True):
                return flex_attention(q, k, v, modified, scale=case.config.scale, enable_gqa=True)

        return self._run(attend, case)
