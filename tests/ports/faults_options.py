"""Faults that appear only under one combination of options, layouts or mask kinds."""

import numpy as np

from .correct import Plain
from .numerics import transpose


def is_float(mask):
    return mask is not None and mask.dtype != bool


class CausalIgnoresPadding(Plain):
    """The causal path takes no padding mask, which is harmless only for right padding."""

    def padding_bias(self):
        return None if self.config.is_causal else super().padding_bias()


class PaddingAsLengths(Plain):
    """The padding mask is reduced to lengths, as if all padding were on the right."""

    def padding_bias(self):
        bias = super().padding_bias()
        return None if bias is None else -np.sort(-bias, axis=-1)


class PaddingReplacesHeadMask(Plain):
    """The expanded padding mask replaces a 3-D src_mask instead of joining it."""

    def pair_bias(self):
        both = np.ndim(self.case.src_mask) == 3 and self.case.src_key_padding_mask is not None
        return None if both else super().pair_bias()


class PaddingCastToFloat(Plain):
    """Next to a float src_mask, boolean padding is cast to 0 and 1 and added."""

    def padding_bias(self):
        mask = self.case.src_key_padding_mask
        if mask is not None and is_float(self.case.src_mask):
            return self.load(mask)[:, None, None, :]
        return super().padding_bias()


class HeadMajorMask(Plain):
    """A 3-D mask is indexed by h * batch + b."""

    def per_head(self, mask):
        return mask.reshape(self.config.nhead, len(self.case.x), *mask.shape[1:]).swapaxes(0, 1)


class FirstHeadMask(Plain):
    """Every head reads the 3-D mask of its sequence's first head."""

    def per_head(self, mask):
        return super().per_head(mask)[:, :1]


class FloatMaskScaled(Plain):
    """A float src_mask is added before the scale is applied."""

    def pair_bias(self):
        bias = super().pair_bias()
        return bias * self.scale() if is_float(self.case.src_mask) else bias


class FloatMaskThresholded(Plain):
    """A float mask is turned into a boolean one, which loses its moderate entries."""

    def additive(self, mask):
        return super().additive(mask < -1000 if is_float(mask) else mask)


class FloatMatrixMaskTransposed(Plain):
    """A 2-D float src_mask is read in column-major order."""

    def pair_bias(self):
        bias = super().pair_bias()
        return transpose(bias) if is_float(self.case.src_mask) and bias.ndim == 2 else bias


class PreNormResidualNormalised(Plain):
    """With norm_first, the feed-forward residual starts from the normalised input."""

    def sublayer(self, norm, block, x):
        if not (self.config.norm_first and norm == "norm2"):
            return super().sublayer(norm, block, x)
        x = self.norm(norm, x)
        return self.store(x + block(x))

    def sublayer_grad(self, norm, block_grad, dy):
        if not (self.config.norm_first and norm == "norm2"):
            return super().sublayer_grad(norm, block_grad, dy)
        return self.norm_grad(norm, self.store(dy + block_grad(dy)))


class BiasFreePreNormIsRms(Plain):
    """With norm_first and no bias, dispatch picks an RMS norm kernel."""

    def uses_rms(self):
        return self.config.norm_first and not self.config.bias

    def moments(self, x):
        return (0, self.mean(x * x)) if self.uses_rms() else super().moments(x)

    def norm_input_grad(self, unit, rstd, dy):
        if self.uses_rms():
            return (dy - unit * self.mean(dy * unit)) * rstd
        return super().norm_input_grad(unit, rstd, dy)


class BiasFreeGeluIsRelu(Plain):
    """GELU exists only fused with the bias, so without a bias it falls back to ReLU."""

    def uses_gelu(self):
        return self.config.bias and super().uses_gelu()


class DenseBiasOnPseudoscalars(Plain):
    """With both parities and a bias, the pseudoscalar channel gets the bias too."""

    def add_scalar_bias(self, y, bias):
        y[..., 0, :] += bias

    def scalar_bias_grad(self, dy):
        return self.column_sums(dy[..., 0, :])


class DensePlanesAsProperAndPseudo(Plain):
    """The parity axis is read as (tensor, pseudotensor) instead of (even, odd)."""

    def sign(self, planes, plane, degree):
        return "+-"[(plane + degree) % 2]


class DenseSquareKernelTransposed(Plain):
    """The kernel's layout is guessed from its shape, so a square one is read as (out, in)."""

    def kernel(self, block):
        kernel = super().kernel(block)
        return kernel.T if kernel.shape[0] == kernel.shape[1] else kernel


class DenseBatchAxesSwapped(Plain):
    """Several batch axes are flattened in row-major order and restored in column-major order."""

    def block_product(self, block, x):
        y = super().block_product(block, x)
        return y.reshape(-1, *y.shape[-2:]).reshape(y.shape, order="F")
