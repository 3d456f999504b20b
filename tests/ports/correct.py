"""Correct backends that differ in rounding, summation order and algorithm."""

import math

import numpy as np

from .dense import Dense
from .encoder import Encoder, finite_or_zero, positive_or_one
from .numerics import transpose


class Plain(Encoder, Dense):
    """One kernel per library call, each computing in float32 or better and rounding its output."""


class Stepwise(Plain):
    """Every elementary operation rounds to the storage dtype; sums accumulate in float32."""

    def step(self, a):
        return self.store(a)

    def normal_cdf(self, x):
        return self.erf_cdf(x)


class Fused(Plain):
    """Attention, linear + activation and residual + norm round only their outputs."""

    def inner(self, a):
        return a

    def normal_cdf(self, x):
        return self.erf_cdf(x)


class Tiled(Plain):
    """Online softmax over key tiles; the backward recomputes weights from the log-sum-exp."""

    tile = 16

    def tiles(self, length):
        return [slice(start, start + self.tile) for start in range(0, length, self.tile)]

    def tile_scores(self, q, k, bias, keys):
        return self.scores(q, k[..., keys, :]) + bias[..., keys]

    def shift(self, peak):
        return finite_or_zero(peak)

    def rescale(self, out, decay):
        return out * decay

    def accumulate_dq(self, dq, part):
        return dq + part

    def attend(self, q, k, v, bias):
        peak = np.full((*q.shape[:-1], 1), -np.inf, self.work)
        mass, out = np.zeros_like(peak), np.zeros_like(q)
        for keys in self.tiles(k.shape[-2]):
            scores = self.tile_scores(q, k, bias, keys)
            previous, peak = peak, np.maximum(peak, scores.max(-1, keepdims=True))
            shift = self.shift(peak)
            e, decay = self.exp(scores - shift), self.exp(previous - shift)
            mass = mass * decay + self.total(e)
            weights = self.store(self.dropout("weights", e))
            out = self.rescale(out, decay) + self.matmul(weights, v[..., keys, :])
        mass = positive_or_one(mass)
        out = self.store(out / mass)
        self.saved["tiles"] = out, finite_or_zero(peak) + np.log(mass), bias
        return out

    def attend_grad(self, q, k, v, dout):
        out, log_sum_exp, bias = self.saved["tiles"]
        expected = self.total(dout * out)
        dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
        for keys in self.tiles(k.shape[-2]):
            weights = self.exp(self.tile_scores(q, k, bias, keys) - log_sum_exp)
            dv[..., keys, :] = self.matmul(transpose(self.store(weights)), dout)
            dweights = self.matmul(dout, transpose(v[..., keys, :]))
            dscores = self.store(weights * (dweights - expected))
            part, dk[..., keys, :] = self.scores_grad(q, k[..., keys, :], dscores)
            dq = self.accumulate_dq(dq, part)
        return dq, dk, dv


class SplitKeys(Tiled):
    """Each tile of keys gives its own output; they merge by log-sum-exp, as in Flash-Decoding."""

    def log_sum_exp(self, a):
        peak = finite_or_zero(a.max(-1, keepdims=True))
        with np.errstate(divide="ignore"):
            return peak + np.log(self.total(self.exp(a - peak)))

    def attend(self, q, k, v, bias):
        outs, sums = [], []
        for keys in self.tiles(k.shape[-2]):
            scores = self.tile_scores(q, k, bias, keys)
            sums.append(self.log_sum_exp(scores))
            weights = self.dropout("weights", self.exp(scores - finite_or_zero(sums[-1])))
            outs.append(self.matmul(self.store(weights), v[..., keys, :]))
        whole = finite_or_zero(self.log_sum_exp(np.concatenate(sums, -1)))
        out = self.store(sum(o * self.exp(s - whole) for o, s in zip(outs, sums, strict=True)))
        self.saved["tiles"] = out, whole, bias
        return out


class Sequential(Plain):
    """Every sum runs left to right in one accumulator, and the variance is Welford's."""

    def order(self, count):
        return range(count)

    def matmul(self, a, b):
        out = a[..., :0] @ b[..., :0, :]
        for i in self.order(a.shape[-1]):
            out += a[..., i, None] * b[..., i, None, :]
        return out

    def total(self, a, axis=-1):
        a = np.moveaxis(a, axis, 0)
        out = np.zeros(a.shape[1:], a.dtype)
        for i in self.order(len(a)):
            out += a[i]
        return np.expand_dims(out, axis)

    def moments(self, x):
        mean, squares = np.zeros_like(x[..., :1]), np.zeros_like(x[..., :1])
        for count, i in enumerate(self.order(x.shape[-1]), 1):
            delta = x[..., i, None] - mean
            mean += delta / count
            squares += delta * (x[..., i, None] - mean)
        return mean, squares / x.shape[-1]


class Reversed(Sequential):
    """Every sum runs right to left, and the queries are scaled before the product."""

    def order(self, count):
        return reversed(range(count))

    def scores(self, q, k):
        return self.matmul(self.store(q * self.scale()), transpose(k))


class SplitK(Plain):
    """Products add four partial sums, and the scale is split over queries and keys."""

    def matmul(self, a, b):
        parts = zip(np.array_split(a, 4, axis=-1), np.array_split(b, 4, axis=-2), strict=True)
        return sum(left @ right for left, right in parts)

    def scores(self, q, k):
        root = math.sqrt(self.scale())
        return self.matmul(self.store(q * root), transpose(self.store(k * root)))


class Wide(Plain):
    """Sums and products accumulate in float64."""

    def matmul(self, a, b):
        return self.load(a.astype(np.float64) @ b.astype(np.float64))

    def total(self, a, axis=-1):
        return self.load(a.sum(axis, keepdims=True, dtype=np.float64))


class ZeroedPadding(Plain):
    """Outputs at padded positions are zero, as after packing and unpacking sequences."""

    def zero_padded(self, a):
        bias = self.padding_bias()
        return a if bias is None else np.where(np.isneginf(bias[:, 0, 0, :, None]), 0, a)

    def layer(self, x):
        return self.zero_padded(super().layer(x))

    def layer_grad(self, dy):
        return super().layer_grad(self.zero_padded(dy))


class Exp2(Fused):
    """Fused kernels whose softmax uses the base-2 exponential."""

    def exp(self, a):
        return np.exp2(a * math.log2(math.e))
