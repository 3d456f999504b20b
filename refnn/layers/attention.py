"""Attention as a function of queries, keys and values, with the options that fused kernels have."""

import functools
import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array, Arrays, Shape, real_array
from refnn.execution.attention import SCORES_PER_BLOCK, executed_attention
from refnn.execution.blocks import Block
from refnn.execution.tracing import cast
from refnn.kernels.attention import (
    ATTENTION,
    ATTENTION_STEPS,
    scores_backward,
    scores_forward,
    softcap_backward,
    softcap_forward,
)
from refnn.kernels.dropout import Drop
from refnn.kernels.grouped_heads import SHARE_HEADS
from refnn.kernels.steps import Step, Steps, Tape
from refnn.layers import options
from refnn.layers.layer import FLOAT32, FLOAT64, Layer, promoted
from refnn.layers.masks import additive, band, named

ALIGNMENTS = ("top_left", "bottom_right")


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    align: str | None = None,
    window: tuple[int, int] | None = None,
    key_lengths: ArrayLike | None = None,
    softcap: float | None = None,
) -> Array:
    """softmax(scale q kᵀ + mask) v, of shape (B, H, T, e). A query with no key gives zeros.

    q, k, v: (B, H, T, d), (B, G, S, d) and (B, G, S, e). Query head h uses key head h // (H / G).
    mask: broadcasts to (B, H, T, S). True blocks, and floats are added.
    scale: 1 / √d by default.
    softcap: scores become softcap · tanh(scores / softcap), before the mask.
    key_lengths: (B,) integers n. Keys and values from n on may hold anything. By default n = S.
    align: query i has position p = i under "top_left", and p = i + n − T under "bottom_right".
    is_causal: a query sees the keys j ≤ p.
    window: (left, right). A query sees the keys p − left ≤ j ≤ p + right.
    """
    layer = Attention(scale, is_causal, align, window, softcap)
    layer, inputs = layer.prepared(q, k, v, mask, key_lengths)
    return layer._call(inputs)


class Attention(Layer):
    """The options of `attention`, as a layer whose input "x" is q. It runs the encoder's step."""

    scale: float | None = None
    is_causal: bool = False
    align: str | None = None
    window: tuple[int, int] | None = None
    softcap: float | None = None
    value_dim: int = 0

    def prepared(
        self, q: Any, k: Any, v: Any, mask: Any, key_lengths: Any
    ) -> tuple["Attention", Arrays]:
        """The layer for these arrays, and its inputs with every mask made additive."""
        q, k, v = real_array(q, "q"), real_array(k, "k"), real_array(v, "v")
        _check_shapes(q.shape, k.shape, v.shape)
        dtype = promoted(FLOAT64, q.dtype, k.dtype, v.dtype)
        working = FLOAT64 if dtype == FLOAT64 else FLOAT32
        masks = self.masks((*q.shape[:3], k.shape[2]), mask, key_lengths, working)
        layer = self.with_steps({})
        vars(layer).update(dtype=dtype, value_dim=v.shape[3])
        return layer, {"x": q, "k": cast(k, working), "v": cast(v, working), **named(masks)}

    def masks(self, shape: tuple[int, ...], mask: Any, key_lengths: Any, dtype: Any) -> Arrays:
        batch, _, queries, keys = shape
        masks, lengths = {}, np.array([keys])
        if mask is not None:
            mask = real_array(mask, "mask")
            sizes = (1,) * (4 - mask.ndim) + mask.shape
            if len(sizes) > 4 or any(
                n not in (1, size) for n, size in zip(sizes, shape, strict=True)
            ):
                raise ValueError(
                    f"mask has shape {mask.shape}; expected one that broadcasts to "
                    f"(batch, heads, queries, keys) = {shape}"
                )
            masks["src_mask"] = additive(mask, "mask", dtype).reshape(sizes)
        if key_lengths is not None:
            lengths = _checked_lengths(key_lengths, batch, keys)
            past = np.arange(keys) >= lengths[:, None, None, None]
            masks["src_key_padding_mask"] = additive(past, "key_lengths", dtype)
        if not self.is_causal and self.window is None:
            return masks
        if self.align is None and (lengths != queries).any():
            raise ValueError(
                f"align is None, but there are {queries} queries and "
                f"{lengths[lengths != queries][0]} "
                'keys, where libraries disagree; expected "top_left", as in PyTorch and JAX, or '
                '"bottom_right", as in FlashAttention and when decoding with a cache'
            )
        shift = lengths - queries if self.align == "bottom_right" else 0
        if self.is_causal:
            masks["causal_mask"] = band(queries, keys, -queries, shift, dtype)
        if self.window is not None:
            left, right = (min(side, queries + keys) for side in self.window)
            masks["window_mask"] = band(queries, keys, shift - left, shift + right, dtype)
        return masks

    def _check_options(self) -> None:
        options.check(self, scale=_scale, is_causal=options.flag, window=_window, softcap=_softcap)
        if self.align not in (None, *ALIGNMENTS):
            raise ValueError(f'align is {self.align!r}; expected "top_left" or "bottom_right"')

    def _output_shape(self, shape: Shape) -> Shape:
        return (*shape[:3], self.value_dim)

    def _default_steps(self) -> Steps:
        return _steps(self.scale, self.softcap)

    def _running_steps(self, keep: bool) -> dict[str, Step]:
        steps = super()._running_steps(keep)
        if "attention" not in (self._steps or {}):
            steps["attention"] = executed_attention(self._local, keep)
        return steps

    def _blocks(self, arrays: Arrays) -> tuple[list[Block], int]:
        return [], math.prod(arrays["x"].shape[:3]) * arrays["k"].shape[2] // SCORES_PER_BLOCK

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        q, masks = arrays["x"], {n: mask for n, mask in arrays.items() if n.endswith("_mask")}
        k = tape.forward("share_keys", arrays["k"], q.shape[1])
        v = tape.forward("share_values", arrays["v"], q.shape[1])
        return tape.forward("attention", q, k, v, masks, drop, tape.steps)

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        dq, dk, dv, dmasks = tape.backward("attention", dy)
        dk, dv = tape.backward("share_keys", dk), tape.backward("share_values", dv)
        return {"x": dq, "k": dk, "v": dv, **dmasks}


@functools.lru_cache(maxsize=64)
def _steps(scale: float | None, softcap: float | None) -> Steps:
    steps = {"share_keys": SHARE_HEADS, "share_values": SHARE_HEADS, "attention": ATTENTION}
    steps |= ATTENTION_STEPS
    steps["scores"] = Step(functools.partial(scores_forward, scale=scale), scores_backward)
    if softcap is not None:
        steps["softcap"] = Step(functools.partial(softcap_forward, cap=softcap), softcap_backward)
    return steps


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    if not (
        len(q) == len(k) == len(v) == 4
        and (k[0], k[3], k[:3]) == (q[0], q[3], v[:3])
        and q[3] * k[1] > 0
        and q[1] % k[1] == 0
    ):
        raise ValueError(
            f"q, k and v have shapes {q}, {k} and {v}; expected (B, H, T, d), (B, G, S, d) and "
            "(B, G, S, e), where G divides H and d is at least 1"
        )


def _checked_lengths(value: Any, batch: int, keys: int) -> Array:
    lengths = real_array(value, "key_lengths")
    if lengths.shape != (batch,) or (lengths.dtype.kind not in "iu" and batch):
        raise ValueError(
            f"key_lengths is {lengths.dtype}{list(lengths.shape)}; expected {batch} integers, one "
            "for each sequence"
        )
    if (outside := lengths[(lengths < 0) | (lengths > keys)]).size:
        raise ValueError(f"key_lengths holds {outside[0]}; expected integers from 0 to {keys}")
    return lengths.astype(int)


def _scale(name: str, value: Any) -> float | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value)
    ):
        raise ValueError(f"{name} is {value!r}; expected a finite constant, or None")
    return None if value is None else float(value)


def _softcap(name: str, value: Any) -> float | None:
    if (cap := _scale(name, value)) is not None and cap <= 0:
        raise ValueError(f"{name} is {value!r}; expected a number above 0, or None for no cap")
    return cap


def _window(name: str, value: Any) -> tuple[int, ...] | None:
    sides = value if isinstance(value, tuple) and len(value) == 2 else [None]
    if value is not None and not all(isinstance(n, Integral) and int(n) >= 0 for n in sides):
        raise ValueError(f"{name} is {value!r}; expected (left, right), two integers of at least 0")
    return value and tuple(map(int, value))
