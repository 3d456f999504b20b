"""Faulty attention kernels."""

import numpy as np

from tests.kernel_ports.attention import Exp2Attention, FlashAttention, SplitKAttention
from tests.kernel_ports.common import read_as_contiguous, tiles


class AttentionOffsetFromCapacity(FlashAttention):
    """Bottom-right alignment uses the padded key count, not each sequence's length."""

    def offset(self, p):
        shift = p.S - p.T if p.config.align == "bottom_right" else 0
        return np.full_like(p.n, shift)


class AttentionZeroWindowIsUnlimited(FlashAttention):
    """A side of the window that is 0 is taken as unlimited."""

    def window(self, p):
        window = p.config.window
        return None if window is None else tuple(side or p.T + p.S for side in window)


class AttentionWindowSkipsFirstTile(FlashAttention):
    """The window's first key is rounded up to a tile, so a partly visible tile is skipped."""

    def key_tiles(self, p, rows):
        start, stop = self.key_range(p, rows)
        return tiles(stop, self.block_k, start + -start % self.block_k)


class AttentionProductsOverValueSize(FlashAttention):
    """The score product loops over the values' head size, so wider keys lose their tail."""

    def products(self, p, rows, cols):
        return p.q[:, :, rows, : p.e] @ p.k[:, :, cols, : p.e].swapaxes(2, 3)


class AttentionCapInWrongBase(Exp2Attention):
    """The scores are in base 2, but the soft cap is not converted."""

    def softcap(self, p, s):
        if p.config.softcap is None:
            return s, 1.0
        cap = float(p.config.softcap)
        t = np.tanh(s / cap)
        return cap * t, 1 - t * t


class AttentionMaskRowsNotAdvanced(FlashAttention):
    """Every tile of queries reads the mask rows of the first tile."""

    def apply_mask(self, p, s, rows, cols):
        return super().apply_mask(p, s, slice(0, rows.stop - rows.start), cols)


class AttentionMaskByKeyHead(FlashAttention):
    """With grouped heads, a per-head mask is indexed by the key head."""

    def prepare(self, case, rate):
        p = super().prepare(case, rate)
        if p.mask is not None and p.mask.shape[1] > 1:
            p.mask = p.mask[:, p.heads]
        return p


class AttentionMergeInWrongBase(SplitKAttention):
    """Splits are weighted by exp2 of log-sum-exps that are natural logarithms."""

    tiles_per_split = 2

    def merge(self, outs, lses):
        return super().merge(outs, lses * 0.6931471805599453)[0], super().merge(outs, lses)[1]


class AttentionDropoutInDenominator(FlashAttention):
    """The softmax denominator is summed after dropout."""

    def tile_total(self, p, w, rows, cols):
        return self.drop(p, w, rows, cols).sum(-1, keepdims=True)


class AttentionBackwardDropoutUnscaled(FlashAttention):
    """The gradient of the weights is masked by dropout, but not divided by 1 - rate."""

    def weight_gradient(self, p, do, rows, cols):
        return super().weight_gradient(p, do, rows, cols) * (1 - float(p.rate))


class AttentionCapSlopeNotSquared(FlashAttention):
    """The soft cap's slope is 1 - tanh, not 1 - tanh squared."""

    def softcap(self, p, s):
        capped, slope = super().softcap(p, s)
        if p.config.softcap is None:
            return capped, slope
        return capped, 1 - capped / float(p.config.softcap)


class AttentionGroupGradOverwritten(FlashAttention):
    """The query heads of a group store dk and dv without adding, so the last one wins."""

    def sum_groups(self, p, x):
        size = p.H // p.G
        return x[:, size - 1 :: size]


class AttentionMaskGradScaled(FlashAttention):
    """The mask's gradient is taken after the score scale is applied."""

    def add_mask_gradient(self, p, dmask, ds, slope, rows, cols):
        super().add_mask_gradient(p, dmask, ds * self.scale(p), slope, rows, cols)


class AttentionCotangentAssumedContiguous(FlashAttention):
    """The backward pass ignores the strides of dy."""

    def load(self, case, name, array):
        return super().load(case, name, read_as_contiguous(array) if name == "dy" else array)
