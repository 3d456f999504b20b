"""The transformer encoder layer, forward and backward, in small overridable steps."""

import math

import numpy as np
from scipy.special import erf, ndtr

from .numerics import Numerics, rows, transpose

# A linear map is named by the common prefix of its weight and its bias.
IN_PROJ = "self_attn.in_proj_"
OUT_PROJ = "self_attn.out_proj."
LINEAR1 = "linear1."
LINEAR2 = "linear2."


def finite_or_zero(a):
    """A row maximum that is safe to subtract when the whole row is blocked."""
    return np.where(np.isneginf(a), 0, a)


def positive_or_one(a):
    """A softmax denominator that is safe to divide by when the whole row is blocked."""
    return np.where(a == 0, 1, a)


def normal_density(x):
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


class Encoder(Numerics):
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.training = False

    # The backend contract

    def encoder_forward(self, case):
        return self.result(self.run(case, training=False))

    def encoder_train(self, case):
        return self.result(self.run(case, training=True))

    def encoder_backward(self, case, dy):
        self.run(case, training=False)
        with np.errstate(all="ignore"):
            return self.gradients(self.layer_grad(self.load(dy)))

    def run(self, case, training):
        self.prepare(case)
        self.training = training
        with np.errstate(all="ignore"):
            return self.layer(self.load(case.x))

    # Residual structure

    def layer(self, x):
        x = self.sublayer("norm1", self.attention, x)
        return self.sublayer("norm2", self.feed_forward, x)

    def layer_grad(self, dy):
        dy = self.sublayer_grad("norm2", self.feed_forward_grad, dy)
        return self.sublayer_grad("norm1", self.attention_grad, dy)

    def sublayer(self, norm, block, x):
        if self.config.norm_first:
            return self.store(x + block(self.norm(norm, x)))
        return self.norm(norm, self.inner(x + block(x)))

    def sublayer_grad(self, norm, block_grad, dy):
        if self.config.norm_first:
            return self.store(dy + self.norm_grad(norm, block_grad(dy)))
        dy = self.norm_grad(norm, dy)
        return self.store(dy + block_grad(dy))

    # Linear maps

    def linear(self, name, x):
        self.saved[name] = x
        y = self.project(name, x)
        if self.config.bias:
            y = self.step(y) + self.linear_bias(name)
        return self.inner(y)

    def project(self, name, x):
        return self.matmul(x, self.params[name + "weight"].T)

    def linear_bias(self, name):
        return self.params[name + "bias"]

    def linear_grad(self, name, dy):
        self.grads[name + "weight"] = self.weight_grad(name, rows(self.saved[name]), rows(dy))
        if self.config.bias:
            self.grads[name + "bias"] = self.bias_grad(name, dy)
        return self.inner(self.matmul(dy, self.params[name + "weight"]))

    def weight_grad(self, name, x, dy):
        return self.matmul(dy.T, x)

    def bias_grad(self, name, dy):
        return self.column_sums(dy)

    # Layer normalisation

    def norm(self, name, x):
        mean, variance = self.moments(x)
        rstd = self.step(self.inverse_std(variance))
        y = unit = self.step(self.step(x - mean) * rstd)
        if self.config.bias:
            y = self.step(unit * self.params[name + ".weight"]) + self.params[name + ".bias"]
        self.saved[name] = unit, rstd
        return self.store(y)

    def moments(self, x):
        mean = self.step(self.mean(x))
        return mean, self.step(self.mean(self.step(self.step(x - mean) ** 2)))

    def inverse_std(self, variance):
        return 1 / self.step(np.sqrt(self.step(variance + float(self.config.layer_norm_eps))))

    def norm_grad(self, name, dy):
        unit, rstd = self.saved[name]
        if self.config.bias:
            self.grads[name + ".weight"] = self.norm_scale_grad(name, unit, dy)
            self.grads[name + ".bias"] = self.column_sums(dy)
            dy = self.step(dy * self.params[name + ".weight"])
        return self.store(self.norm_input_grad(unit, rstd, dy))

    def norm_scale_grad(self, name, unit, dy):
        return self.column_sums(self.step(dy * unit))

    def norm_input_grad(self, unit, rstd, dy):
        centred = self.step(dy - self.step(self.mean(dy)))
        along = self.step(self.mean(self.step(dy * unit)))
        return self.step(centred - self.step(unit * along)) * rstd

    # Masks

    def additive(self, mask):
        return self.load(np.where(mask, -np.inf, 0) if mask.dtype == bool else mask)

    def causal_mask(self, length):
        return np.triu(np.ones((length, length), bool), 1)

    def per_head(self, mask):
        return mask.reshape(len(self.case.x), self.config.nhead, *mask.shape[1:])

    def pair_bias(self):
        """The causal mask or src_mask as a term of the scores, or None."""
        if self.config.is_causal:
            return self.additive(self.causal_mask(self.case.x.shape[1]))
        mask = self.case.src_mask
        if mask is None:
            return None
        return self.additive(self.per_head(mask) if mask.ndim == 3 else mask)

    def padding_bias(self):
        """The padding mask as a term of the scores, or None."""
        mask = self.case.src_key_padding_mask
        return None if mask is None else self.additive(mask)[:, None, None, :]

    def score_bias(self):
        """All masks together; broadcasts against (batch, head, query, key)."""
        length = self.case.x.shape[1]
        terms = [term for term in (self.pair_bias(), self.padding_bias()) if term is not None]
        return sum(terms, np.zeros((length, length), self.work))

    # Attention

    def attention(self, x):
        packed = self.store(self.linear(IN_PROJ, x))
        q, k, v = (self.split_heads(part) for part in np.split(packed, 3, axis=-1))
        self.saved["qkv"] = q, k, v
        context = self.merge_heads(self.attend(q, k, v, self.score_bias()))
        return self.dropout("attention", self.linear(OUT_PROJ, context))

    def attention_grad(self, dy):
        dcontext = self.split_heads(self.store(self.linear_grad(OUT_PROJ, dy)))
        parts = self.attend_grad(*self.saved["qkv"], dcontext)
        packed = np.concatenate([self.merge_heads(part) for part in parts], axis=-1)
        return self.linear_grad(IN_PROJ, self.store(packed))

    def split_heads(self, a):
        batch, length, width = a.shape
        heads = self.config.nhead
        return a.reshape(batch, length, heads, width // heads).transpose(0, 2, 1, 3)

    def merge_heads(self, a):
        return a.transpose(0, 2, 1, 3).reshape(self.case.x.shape)

    def scale(self):
        return 1 / math.sqrt(self.case.x.shape[-1] // self.config.nhead)

    def scores(self, q, k):
        return self.step(self.matmul(q, transpose(k))) * self.scale()

    def scores_grad(self, q, k, ds):
        ds = self.step(ds * self.scale())
        return self.matmul(ds, k), self.matmul(transpose(ds), q)

    def attend(self, q, k, v, bias):
        scores = self.inner(self.step(self.scores(q, k)) + bias)
        weights = self.saved["weights"] = self.inner(self.softmax(scores))
        return self.store(self.matmul(self.dropout("weights", weights), v))

    def attend_grad(self, q, k, v, dout):
        weights = self.saved["weights"]
        dweights = self.inner(self.matmul(dout, transpose(v)))
        dq, dk = self.scores_grad(q, k, self.inner(self.softmax_grad(weights, dweights)))
        return dq, dk, self.matmul(transpose(weights), dout)

    def exp(self, a):
        return np.exp(a)

    def row_max(self, scores):
        return finite_or_zero(scores.max(-1, keepdims=True, initial=-np.inf))

    def softmax(self, scores):
        e = self.step(self.exp(self.step(scores - self.row_max(scores))))
        return e / positive_or_one(self.step(self.total(e)))

    def softmax_grad(self, weights, dweights):
        expected = self.step(self.total(self.step(weights * dweights)))
        return weights * self.step(dweights - expected)

    # Feed-forward block

    def feed_forward(self, x):
        before = self.saved["activation"] = self.linear(LINEAR1, x)
        return self.dropout("output", self.linear(LINEAR2, self.hidden(before)))

    def feed_forward_grad(self, dy):
        slope = self.step(self.slope(self.saved["activation"]))
        return self.linear_grad(LINEAR1, self.store(self.linear_grad(LINEAR2, dy) * slope))

    def hidden(self, x):
        return self.dropout("hidden", self.store(self.activate(x)))

    def uses_gelu(self):
        return {"relu": False, "gelu": True}[self.config.activation]

    def activate(self, x):
        return self.gelu(x) if self.uses_gelu() else np.maximum(x, 0)

    def slope(self, x):
        return self.gelu_slope(x) if self.uses_gelu() else self.relu_slope(x)

    def relu_slope(self, x):
        return self.load(x > 0)

    def normal_cdf(self, x):
        return ndtr(x)

    def erf_cdf(self, x):
        """The normal CDF as most kernels write it, which cancels in the negative tail."""
        return 0.5 * self.step(1 + self.step(erf(self.step(x * math.sqrt(0.5)))))

    def gelu(self, x):
        return x * self.normal_cdf(x)

    def gelu_slope(self, x):
        return self.normal_cdf(x) + self.step(x * self.step(normal_density(x)))

    # Dropout, at the sites "weights", "attention", "hidden" and "output"

    def rate(self, site):
        return float(self.config.dropout) if self.training else 0.0

    def keep(self, site, shape):
        return self.rng.random(shape) >= self.rate(site)

    def gain(self, rate):
        return 1 / (1 - rate) if rate < 1 else 0.0

    def dropout(self, site, a):
        rate = self.rate(site)
        if rate == 0:
            return a
        return self.inner(a * self.keep(site, a.shape) * self.gain(rate))
