"""What the attention kernels share: loading, masking, dropout and the entry points."""

from types import SimpleNamespace

import numpy as np

from tests.kernel_ports.common import Kernel, accumulator, store


class AttentionKernel(Kernel):
    """Subclasses give `forward(p)` and `backward(p, o, lse, do)`, where `p` is one launch."""

    target = "attention"
    log_e = 1.0  # scores are kept in units of this
    exp = staticmethod(np.exp)
    log = staticmethod(np.log)

    def __init__(self):
        self.rng = np.random.default_rng()

    def attention_forward(self, case):
        p = self.prepare(case, 0.0)
        o, lse = self.forward(p)
        return store(o, p.dtype), self.public_lse(p, lse)

    def attention_train(self, case):
        p = self.prepare(case, case.config.dropout)
        return store(self.forward(p)[0], p.dtype)

    def attention_backward(self, case, dy):
        return self.both_passes(case, dy, 0.0)[1:]

    def attention_train_backward(self, case, dy):
        return self.both_passes(case, dy, case.config.dropout)

    def both_passes(self, case, dy, rate):
        p = self.prepare(case, rate)
        o, lse = self.forward(p)
        o = self.rounded(p, o)
        p.in_backward = True
        dq, dk, dv, dmask = self.backward(p, o, lse, self.load(case, "dy", dy))
        dk, dv = (np.where(p.exists, self.sum_groups(p, x), 0) for x in (dk, dv))
        results = [o, dq, dk, dv, dmask] if p.config.mask_gradient else [o, dq, dk, dv]
        return tuple(store(x, p.dtype) for x in results)

    def prepare(self, case, rate):
        p = SimpleNamespace(config=case.config, dtype=case.dtype, rate=rate, in_backward=False)
        p.acc = accumulator(case.dtype)
        p.q, k, v = (self.load(case, name, getattr(case, name)) for name in "qkv")
        p.B, p.H, p.T, p.d = p.q.shape
        _, p.G, p.S, p.e = v.shape
        p.n = self.lengths(case).reshape(-1, 1, 1, 1)
        p.exists = np.arange(p.S)[:, None] < p.n
        p.heads = self.key_heads(p)
        p.k, p.v = (self.clear_padding(p, x)[:, p.heads] for x in (k, v))
        p.mask = self.load_mask(case)
        p.keep = self.draw(p, (p.B, p.H, p.T, p.S)) if rate else None
        return p

    def lengths(self, case):
        if case.key_lengths is None:
            return np.full(case.k.shape[0], case.k.shape[2])
        return np.array(case.key_lengths)

    def key_heads(self, p):
        return np.arange(p.H) // (p.H // p.G)

    def clear_padding(self, p, x):
        return np.where(p.exists, x, 0)

    def load_mask(self, case):
        if case.mask is None or case.mask.dtype == bool:
            return case.mask
        return self.load(case, "mask", case.mask)

    def rounded(self, p, x):
        return store(x, p.dtype).astype(p.acc, copy=False)

    def public_lse(self, p, lse):
        return lse[..., 0] / self.log_e

    def scale(self, p):
        return float(p.config.scale)

    def offset(self, p):
        """The position of query 0."""
        return p.n - p.T if p.config.align == "bottom_right" else np.zeros_like(p.n)

    def window(self, p):
        return p.config.window

    def visible(self, p, rows, cols):
        i = np.arange(rows.start, rows.stop)[:, None] + self.offset(p)
        j = np.arange(cols.start, cols.stop)
        seen = j < p.n
        if p.config.is_causal:
            seen = seen & (j <= i)
        if (window := self.window(p)) is not None:
            seen = seen & (j >= i - window[0]) & (j <= i + window[1])
        return seen

    def mask_index(self, p, rows, cols):
        t, s = p.mask.shape[2:]
        return ..., rows if t > 1 else slice(None), cols if s > 1 else slice(None)

    def products(self, p, rows, cols):
        return p.q[:, :, rows] @ p.k[:, :, cols].swapaxes(2, 3)

    def softcap(self, p, s):
        """The capped scores, and the cap's slope at them."""
        if p.config.softcap is None:
            return s, 1.0
        cap = float(p.config.softcap) * self.log_e
        t = np.tanh(s / cap)
        return cap * t, 1 - t * t

    def apply_mask(self, p, s, rows, cols):
        if p.mask is None:
            return s
        mask = p.mask[self.mask_index(p, rows, cols)]
        return np.where(mask, -np.inf, s) if mask.dtype == bool else self.add_bias(p, s, mask)

    def add_bias(self, p, s, bias):
        return s + bias * self.log_e

    def scores(self, p, rows, cols):
        s, slope = self.softcap(p, self.products(p, rows, cols) * (self.scale(p) * self.log_e))
        s = self.apply_mask(p, s, rows, cols)
        return np.where(self.visible(p, rows, cols), s, -np.inf), slope

    def draw(self, p, shape):
        return self.rng.random(shape) >= p.rate

    def drop(self, p, w, rows, cols):
        if p.keep is None:
            return w
        boost = 1 / (1 - float(p.rate)) if p.rate < 1 else 0.0
        return np.where(p.keep[:, :, rows, cols], w * boost, 0)

    def weighted_values(self, p, w, rows, cols):
        return self.rounded(p, self.drop(p, w, rows, cols)) @ p.v[:, :, cols]

    def sum_groups(self, p, x):
        return np.stack([x[:, p.heads == g].sum(1) for g in range(p.G)], 1)

    def sum_to_mask(self, p, ds):
        return ds.sum(tuple(a for a in range(4) if p.mask.shape[a] == 1), keepdims=True)
