"""Faults that leave every output right and a gradient wrong."""

import numpy as np

from .correct import Plain, Tiled
from .encoder import IN_PROJ, OUT_PROJ
from .faults_forward import tanh_gelu_slope


class SoftmaxGradDiagonal(Plain):
    """The softmax backward keeps only the diagonal of the Jacobian."""

    def softmax_grad(self, weights, dweights):
        return weights * (1 - weights) * dweights


class KeyGradUnscaled(Plain):
    """The key gradient lacks the attention scale."""

    def scores_grad(self, q, k, ds):
        dq, dk = super().scores_grad(q, k, ds)
        return dq, dk / self.scale()


class NormGradConstantVariance(Plain):
    """The layer norm's backward treats the variance as a constant."""

    def norm_input_grad(self, unit, rstd, dy):
        return (dy - self.mean(dy)) * rstd


class NormGradUnbiased(Plain):
    """The variance term of the layer norm's backward divides by n - 1."""

    def norm_input_grad(self, unit, rstd, dy):
        along = self.total(dy * unit) / max(unit.shape[-1] - 1, 1)
        return (dy - self.mean(dy) - unit * along) * rstd


class NormScaleGradFromOutput(Plain):
    """The scale's gradient uses the norm's output in place of the normalised input."""

    def norm_scale_grad(self, name, unit, dy):
        y = unit * self.params[name + ".weight"] + self.params[name + ".bias"]
        return super().norm_scale_grad(name, y, dy)


class GeluGradWithoutDensity(Plain):
    """GELU's slope lacks the x * pdf(x) term."""

    def gelu_slope(self, x):
        return self.normal_cdf(x)


class GeluGradFromTanh(Plain):
    """The forward is exact GELU, but the backward differentiates the tanh approximation."""

    def gelu_slope(self, x):
        return tanh_gelu_slope(x)


class ReluGradOpenAtZero(Plain):
    """ReLU's slope is 1 at exactly 0."""

    def relu_slope(self, x):
        return self.load(x >= 0)


class BiasGradLastSequence(Plain):
    """Each sequence overwrites the output projection's bias gradient instead of adding to it."""

    def bias_grad(self, name, dy):
        return super().bias_grad(name, dy[-1:] if name == OUT_PROJ else dy)


class QueryBiasGradZero(Plain):
    """The query bias gets a zero gradient, which is right only for the key bias."""

    def bias_grad(self, name, dy):
        grad = super().bias_grad(name, dy)
        if name == IN_PROJ:
            grad[: 2 * len(grad) // 3] = 0
        return grad


class OutProjGradTransposed(Plain):
    """The square output projection's gradient comes back as (in, out)."""

    def weight_grad(self, name, x, dy):
        grad = super().weight_grad(name, x, dy)
        return grad.T if name == OUT_PROJ else grad


class RecomputeWithoutPadding(Tiled):
    """The backward recomputes the attention weights without the padding mask."""

    def attend_grad(self, q, k, v, dout):
        out, log_sum_exp, bias = self.saved["tiles"]
        pairs = self.pair_bias()
        self.saved["tiles"] = out, log_sum_exp, np.zeros_like(bias) if pairs is None else pairs
        return super().attend_grad(q, k, v, dout)


class DenseKernelGradAveraged(Plain):
    """A kernel's gradient is averaged over the 2l + 1 components instead of summed."""

    def kernel_grad(self, block, x, dy):
        return super().kernel_grad(block, x, dy) / (2 * block.degree + 1)


class DenseBiasGradBothParities(Plain):
    """The bias gradient also sums the pseudoscalar channel."""

    def scalar_bias_grad(self, dy):
        return self.column_sums(dy[..., 0, :])


class DenseInputGradEvenKernels(Plain):
    """With both parities, the input gradient uses the even kernels for the odd plane too."""

    def block_input_grad(self, block, dy):
        return super().block_input_grad(block._replace(sign="+") if block.plane else block, dy)
