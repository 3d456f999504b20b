"""Faulty encoder layers."""

import numpy as np
from scipy.special import expit

from tests.ports.correct import Tiled
from tests.ports.encoder import IN_PROJ, LINEAR1, LINEAR2, OUT_PROJ, Encoder


class EncoderSecondNormDefaultEps(Encoder):
    """norm2 is built without layer_norm_eps, so it always uses 1e-5."""

    target = "encoder"

    def norm(self, name, x):
        self.site = name
        return super().norm(name, x)

    def inverse_std(self, variance):
        if self.site == "norm2":
            return 1 / np.sqrt(variance + 1e-5)
        return super().inverse_std(variance)


class EncoderUnbiasedVariance(Encoder):
    """Both norms divide the variance by D - 1."""

    target = "encoder"

    def moments(self, x):
        mean, variance = super().moments(x)
        return mean, variance * (x.shape[-1] / max(x.shape[-1] - 1, 1))


class EncoderFeedResidualFromInput(Encoder):
    """In pre-norm, the feed-forward residual adds the layer's input, not the attention's sum."""

    target = "encoder"

    def layer(self, x):
        if not self.config.norm_first:
            return super().layer(x)
        z = self.sublayer("norm1", self.attention, x)
        return self.store(x + self.feed_forward(self.norm("norm2", z)))

    def layer_grad(self, dy):
        if not self.config.norm_first:
            return super().layer_grad(dy)
        dz = self.norm_grad("norm2", self.feed_forward_grad(dy))
        return self.store(dy + self.sublayer_grad("norm1", self.attention_grad, dz))


class EncoderQueryBiasUnscaled(Encoder):
    """The score scale is folded into the query weights, but not into the query bias."""

    target = "encoder"

    def linear_bias(self, name):
        bias = super().linear_bias(name).copy()
        if name == IN_PROJ:
            bias[: len(bias) // 3] /= self.scale()
        return bias


class EncoderOutputBiasTwice(Encoder):
    """linear2's bias is added by the product's epilogue and again by the residual kernel."""

    target = "encoder"

    def linear_bias(self, name):
        return super().linear_bias(name) * (2 if name == LINEAR2 else 1)


class EncoderSquareWeightUntransposed(Encoder):
    """The loader guesses layouts from shapes, so the square out_proj weight is (in, out)."""

    target = "encoder"

    def prepare(self, case):
        super().prepare(case)
        self.params[OUT_PROJ + "weight"] = self.params[OUT_PROJ + "weight"].T

    def weight_grad(self, name, x, dy):
        grad = super().weight_grad(name, x, dy)
        return grad.T if name == OUT_PROJ else grad


class EncoderPaddingTiledOverHeads(Encoder):
    """The padding mask is expanded to batch * heads by tiling, where repeating is needed."""

    target = "encoder"

    def padding_bias(self):
        bias = super().padding_bias()
        if bias is None:
            return None
        heads = self.config.nhead
        return np.tile(bias, (heads, 1, 1, 1)).reshape(len(bias), heads, 1, -1)


class EncoderCausalDropsPadding(Encoder):
    """The causal path ignores the padding mask."""

    target = "encoder"

    def padding_bias(self):
        return None if self.config.is_causal else super().padding_bias()


class EncoderMaskBeforeScale(Encoder):
    """Float masks are added to the products before the scale."""

    target = "encoder"

    def score_bias(self):
        return super().score_bias() * self.scale()


class EncoderQuickGelu(Encoder):
    """GELU is x * sigmoid(1.702 x)."""

    target = "encoder"

    def gelu(self, x):
        return x * expit(1.702 * x)

    def gelu_slope(self, x):
        gate = expit(1.702 * x)
        return gate + 1.702 * x * gate * (1 - gate)


class EncoderScaleFromPaddedHead(Encoder):
    """Heads are padded to a multiple of 8, and the scale is taken from the padded size."""

    target = "encoder"

    def scale(self):
        size = self.case.x.shape[-1] // self.config.nhead
        return (size + -size % 8) ** -0.5


class EncoderSoftmaxSumOfOneBlock(Encoder):
    """The softmax denominator covers only the first 128 keys."""

    target = "encoder"

    def softmax(self, scores):
        e = self.exp(scores - self.row_max(scores))
        mass = self.total(e[..., :128])
        return e / np.where(mass == 0, 1, mass)


class EncoderDropoutBeforeBias(Encoder):
    """The attention output's dropout runs before out_proj's bias is added."""

    target = "encoder"

    def dropout(self, site, a):
        if site != "attention" or not self.config.bias or self.rate(site) == 0:
            return super().dropout(site, a)
        bias = self.linear_bias(OUT_PROJ)
        return self.inner(super().dropout(site, a - bias) + bias)


class EncoderResidualDropoutsShareMask(Encoder):
    """The two residual dropouts use one random offset, so they drop the same elements."""

    target = "encoder"

    def keep(self, site, shape):
        if site == "output":
            return self.saved["keep", "attention"]
        self.saved["keep", site] = super().keep(site, shape)
        return self.saved["keep", site]


class EncoderKeyGradUnscaled(Encoder):
    """The gradient of the keys lacks the score scale."""

    target = "encoder"

    def scores_grad(self, q, k, ds):
        dq, dk = super().scores_grad(q, k, ds)
        return dq, dk / self.scale()


class EncoderNormsShareSavedRstd(Encoder):
    """Both norms save rstd in one buffer, so norm1's backward reads that of norm2."""

    target = "encoder"

    def norm_grad(self, name, dy):
        self.saved[name] = self.saved[name][0], self.saved["norm2"][1]
        return super().norm_grad(name, dy)


class EncoderGeluSlopeAtOutput(Encoder):
    """The activation runs in place, so GELU's slope is taken at its output."""

    target = "encoder"

    def gelu_slope(self, x):
        return super().gelu_slope(self.store(self.gelu(x)))


class EncoderHiddenBiasGradBeforeSlope(Encoder):
    """linear1's bias gradient is summed before the activation's slope is applied."""

    target = "encoder"

    def feed_forward_grad(self, dy):
        dx = super().feed_forward_grad(dy)
        if self.config.bias:
            self.grads[LINEAR1 + "bias"] = self.column_sums(self.linear_grad(LINEAR2, dy))
        return dx


class EncoderNormScaleGradDropsTail(Encoder):
    """Past 64 tokens, the gradient of the norms' scales omits the ragged last block of rows."""

    target = "encoder"

    def norm_scale_grad(self, name, unit, dy):
        terms = (dy * unit).reshape(-1, dy.shape[-1])
        return self.column_sums(terms[: max(len(terms) // 64, 1) * 64])


class EncoderBackwardOmitsPadding(Tiled):
    """The tiled backward pass recomputes the weights without the padding mask."""

    target = "encoder"

    def attend_grad(self, q, k, v, dout):
        out, log_sum_exp, bias = self.saved["tiles"]
        pair = self.pair_bias()
        self.saved["tiles"] = out, log_sum_exp, np.zeros_like(bias) if pair is None else pair
        return super().attend_grad(q, k, v, dout)
