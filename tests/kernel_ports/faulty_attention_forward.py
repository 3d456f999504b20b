"""Attention kernels whose output or log-sum-exp is wrong with dropout off."""

import math

import numpy as np

from tests.kernel_ports.attention import (
    Exp2Attention,
    FlashAttention,
    PlainAttention,
    SplitKAttention,
)
from tests.kernel_ports.common import read_with_strides, read_with_unit_last_stride, tiles


class GroupsInterleaved(PlainAttention):
    """Query head h reads key head h % G."""

    def key_heads(self, p):
        return np.arange(p.H) % p.G


class OffsetFromPaddedLength(FlashAttention):
    """Bottom-right alignment counts from the padded length, not from key_lengths."""

    def offset(self, p):
        return np.full_like(p.n, p.S - p.T if p.config.align == "bottom_right" else 0)


class OffsetClampedAtZero(FlashAttention):
    """The bottom-right offset is clamped at 0 when there are more queries than keys."""

    def offset(self, p):
        return np.maximum(super().offset(p), 0)


class ZeroLeftWindowUnbounded(FlashAttention):
    """A left window of 0 is taken to mean no left bound."""

    def window(self, p):
        window = p.config.window
        return window and (window[0] or p.S + p.T, window[1])


class WindowFirstTileRoundedUp(FlashAttention):
    """Once the window starts past the first tile of keys, its start is rounded up to a tile."""

    def key_tiles(self, p, rows):
        start, stop = self.key_range(p, rows)
        first = -(-start // self.block_k) if start >= self.block_k else 0
        return tiles(stop, self.block_k, first * self.block_k)


class CausalBoundOneShort(FlashAttention):
    """The causal loop skips the last tile of keys when the diagonal ends on its first key."""

    def key_tiles(self, p, rows):
        found = super().key_tiles(p, rows)
        if p.config.is_causal and len(found) > 1 and found[-1].stop - found[-1].start == 1:
            return found[:-1]
        return found


class SingleQuerySkipsWindow(SplitKAttention):
    """The decoding path, for one query, ignores the window."""

    def window(self, p):
        return None if p.T == 1 else p.config.window


class SoftcapAfterBias(PlainAttention):
    """A float mask is added before the soft cap; blocked keys stay blocked."""

    def scores(self, p, rows, cols):
        s = self.apply_mask(p, self.products(p, rows, cols) * self.scale(p), rows, cols)
        capped, slope = self.softcap(p, s)
        return np.where(self.visible(p, rows, cols) & ~np.isneginf(s), capped, -np.inf), slope


class BiasNotInBaseTwo(Exp2Attention):
    """A float mask is added to base-2 scores without the factor log2(e)."""

    def add_bias(self, p, s, bias):
        return s + bias


class LseInBaseTwo(Exp2Attention):
    """The log-sum-exp is returned in base 2."""

    def public_lse(self, p, lse):
        return lse[..., 0]


class BlockedFirstTileGivesNan(FlashAttention):
    """A query whose first tile of keys is all blocked computes -inf - -inf."""

    def shift(self, top):
        return top

    def sweep(self, p, rows, key_tiles):
        with np.errstate(invalid="ignore"):
            out, lse = super().sweep(p, rows, key_tiles)
        seen = np.zeros(lse.shape, bool)
        for cols in key_tiles:
            seen |= (self.scores(p, rows, cols)[0] > -np.inf).any(-1, keepdims=True)
        return np.where(seen, out, 0), np.where(seen, lse, -np.inf)


class RunningMaxStartsAtZero(FlashAttention):
    """The running maximum starts at 0, so a row of very negative scores underflows."""

    initial_max = 0.0


class PaddingMultipliedByZero(FlashAttention):
    """Values past key_lengths are loaded and given weight 0, so NaN there spreads."""

    def clear_padding(self, p, x):
        return x


class HeadDimTailDropped(FlashAttention):
    """Above 64, the score product walks the head dimension in whole chunks of 32."""

    def products(self, p, rows, cols):
        d = p.d - p.d % 32 if p.d > 64 else p.d
        return p.q[:, :, rows, :d] @ p.k[:, :, cols, :d].swapaxes(2, 3)


class MaskRowsFromTileStart(FlashAttention):
    """The mask's pointer is not advanced from one tile of queries to the next."""

    def mask_index(self, p, rows, cols):
        return super().mask_index(p, slice(0, rows.stop - rows.start), cols)


class EmptySplitHasZeroLse(SplitKAttention):
    """A split in which a query sees no key reports a log-sum-exp of 0 to the merge."""

    def merge(self, outs, lses):
        empty = np.isneginf(lses)
        return super().merge(outs, np.where(empty & ~empty.all(0), 0, lses))


class SplitWorkspaceFull(SplitKAttention):
    """The workspace holds 8 splits of 256 keys, and later ones are lost."""

    def splits(self, p, rows):
        return super().splits(p, rows)[:8]


class ValuesUseKeyStrides(FlashAttention):
    """Values are read with the keys' strides when both have one shape."""

    def load(self, case, name, array):
        if name == "v" and array.shape == case.k.shape:
            array = read_with_strides(array, case.k.strides)
        return super().load(case, name, array)


class QueryLastStrideIgnored(Exp2Attention):
    """The last axis of q is assumed to have stride 1."""

    def load(self, case, name, array):
        return super().load(case, name, read_with_unit_last_stride(array) if name == "q" else array)


class ScaleCachedByShape(FlashAttention):
    """The scale is compiled into a kernel that is cached by shape and type alone."""

    def __init__(self):
        super().__init__()
        self.compiled = {}

    def scale(self, p):
        return self.compiled.setdefault((p.dtype, p.q.shape, p.v.shape), super().scale(p))


class SoftcapUsesDefaultScale(FlashAttention):
    """The soft-capped path scales by 1 / sqrt(d), whatever the scale given."""

    def scale(self, p):
        return super().scale(p) if p.config.softcap is None else 1 / math.sqrt(p.d)
