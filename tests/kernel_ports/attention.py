"""Correct attention kernels."""

import math

import numpy as np

from tests.kernel_ports.attention_base import AttentionKernel
from tests.kernel_ports.common import divide_or_zero, finite_or_zero, tiles


class PlainAttention(AttentionKernel):
    """Correct: builds the whole matrix of weights, and returns no log-sum-exp."""

    def attention_forward(self, case):
        return super().attention_forward(case)[0]

    def forward(self, p):
        p.whole = slice(0, p.T), slice(0, p.S)
        s, p.slope = self.scores(p, *p.whole)
        w = np.exp(s - finite_or_zero(s.max(-1, keepdims=True)))
        p.w = divide_or_zero(w, w.sum(-1, keepdims=True))
        return self.weighted_values(p, p.w, *p.whole), None

    def public_lse(self, p, lse):
        return None

    def backward(self, p, o, lse, do):
        dv = self.rounded(p, self.drop(p, p.w, *p.whole)).swapaxes(2, 3) @ do
        dw = self.drop(p, do @ p.v.swapaxes(2, 3), *p.whole)
        ds = p.w * (dw - (p.w * dw).sum(-1, keepdims=True))
        dmask = self.sum_to_mask(p, ds) if p.config.mask_gradient else None
        ds = ds * p.slope * self.scale(p)
        return ds @ p.k, ds.swapaxes(2, 3) @ p.q, dv, dmask


class FlashAttention(AttentionKernel):
    """Correct: online softmax over tiles; the backward pass recomputes weights from lse."""

    block_q = 128
    block_k = 64
    initial_max = -np.inf

    def query_tiles(self, p):
        return tiles(p.T, self.block_q)

    def key_range(self, p, rows):
        """Bounds on the keys that these queries can see, in any sequence of the batch."""
        offset, window = self.offset(p), self.window(p)
        first, last = rows.start + int(offset.min()), rows.stop - 1 + int(offset.max())
        start, stop = 0, min(p.S, int(p.n.max()))
        if p.config.is_causal:
            stop = min(stop, last + 1)
        if window is not None:
            start, stop = max(0, first - window[0]), min(stop, last + window[1] + 1)
        return start, stop

    def key_tiles(self, p, rows):
        start, stop = self.key_range(p, rows)
        return tiles(stop, self.block_k, start - start % self.block_k)

    def shift(self, top):
        return finite_or_zero(top)

    def tile_total(self, p, w, rows, cols):
        return w.sum(-1, keepdims=True)

    def sweep(self, p, rows, key_tiles):
        """The output and log-sum-exp of some queries over some tiles of keys."""
        shape = (p.B, p.H, rows.stop - rows.start)
        top = np.full((*shape, 1), self.initial_max, p.acc)
        total = np.zeros_like(top)
        out = np.zeros((*shape, p.e), p.acc)
        for cols in key_tiles:
            s, _ = self.scores(p, rows, cols)
            new_top = np.maximum(top, s.max(-1, keepdims=True))
            shift = self.shift(new_top)
            w, decay = self.exp(s - shift), self.exp(top - shift)
            total = total * decay + self.tile_total(p, w, rows, cols)
            out = out * decay + self.weighted_values(p, w, rows, cols)
            top = new_top
        with np.errstate(divide="ignore"):
            return divide_or_zero(out, total), top + self.log(total)

    def attend(self, p, rows):
        return self.sweep(p, rows, self.key_tiles(p, rows))

    def forward(self, p):
        o = np.zeros((p.B, p.H, p.T, p.e), p.acc)
        lse = np.full((p.B, p.H, p.T, 1), -np.inf, p.acc)
        for rows in self.query_tiles(p):
            o[:, :, rows], lse[:, :, rows] = self.attend(p, rows)
        return o, lse

    def delta(self, p, o, do):
        return (do * o).sum(-1, keepdims=True)

    def dq_buffer(self, p):
        return np.zeros_like(p.q)

    def weight_gradient(self, p, do, rows, cols):
        return self.drop(p, do[:, :, rows] @ p.v[:, :, cols].swapaxes(2, 3), rows, cols)

    def add_mask_gradient(self, p, dmask, ds, slope, rows, cols):
        dmask[self.mask_index(p, rows, cols)] += self.sum_to_mask(p, ds)

    def backward(self, p, o, lse, do):
        dq, dk, dv = self.dq_buffer(p), np.zeros_like(p.k), np.zeros_like(p.v)
        dmask = np.zeros(p.mask.shape, p.acc) if p.config.mask_gradient else None
        delta, lse = self.delta(p, o, do), finite_or_zero(lse)
        for rows in self.query_tiles(p):
            for cols in self.key_tiles(p, rows):
                s, slope = self.scores(p, rows, cols)
                w = self.exp(s - lse[:, :, rows])
                kept = self.rounded(p, self.drop(p, w, rows, cols))
                dv[:, :, cols] += kept.swapaxes(2, 3) @ do[:, :, rows]
                ds = w * (self.weight_gradient(p, do, rows, cols) - delta[:, :, rows])
                if dmask is not None:
                    self.add_mask_gradient(p, dmask, ds, slope, rows, cols)
                ds = ds * slope * self.scale(p)
                dq[:, :, rows] += ds @ p.k[:, :, cols]
                dk[:, :, cols] += ds.swapaxes(2, 3) @ p.q[:, :, rows]
        return dq, dk, dv, dmask


class Exp2Attention(FlashAttention):
    """Correct: tiled, in base 2, with log2(e) folded into the scale."""

    block_q = 64
    block_k = 32
    log_e = math.log2(math.e)
    exp = staticmethod(np.exp2)
    log = staticmethod(np.log2)


class SplitKAttention(FlashAttention):
    """Correct: runs of key tiles are attended apart, then merged by their log-sum-exps."""

    tiles_per_split = 4

    def splits(self, p, rows):
        key_tiles = self.key_tiles(p, rows)
        return [key_tiles[run] for run in tiles(len(key_tiles), self.tiles_per_split)] or [[]]

    def merge(self, outs, lses):
        top = lses.max(0)
        w = np.exp(lses - finite_or_zero(top))
        total = w.sum(0)
        lse = top + np.log(np.where(total == 0, 1, total))
        return divide_or_zero((w * outs).sum(0), total), lse

    def attend(self, p, rows):
        outs, lses = zip(*(self.sweep(p, rows, run) for run in self.splits(p, rows)), strict=True)
        return self.merge(np.stack(outs), np.stack(lses))
