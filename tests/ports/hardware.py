"""Correct backends whose matrix products use the arithmetic of real hardware."""

import numpy as np

from tests.kernel_ports.attention import PlainAttention
from tests.kernel_ports.linear import PlainLinear
from tests.ports.correct import Plain
from tests.ports.encoder import LINEAR2, OUT_PROJ


def zero_product(a, b):
    """Zeros with the shape and dtype of a @ b."""
    return a[..., :0] @ b[..., :0, :]


def loop_dot(a, b, start=0):
    """start + a @ b, one term at a time in one accumulator."""
    out = zero_product(a, b) + start
    for i in range(a.shape[-1]):
        out += a[..., i, None] * b[..., i, None, :]
    return out


def truncating_dot(a, b, start=0):
    """start + a @ b in a float32 accumulator that rounds toward zero after every 8 terms."""
    out = zero_product(a, b) + start
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(over="ignore"):
        for i in range(0, a.shape[-1], 8):
            wide = out + a[..., i : i + 8] @ b[..., i : i + 8, :]
            out = wide.astype(np.float32)
            bits = out.view(np.uint32)
            bits -= np.abs(out) > np.abs(wide)  # one step toward zero, for either sign
    return out


def to_tf32(a):
    """Round float32 to 10 fraction bits, ties away from zero."""
    bits = (a.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(a), bits.view(np.float32), a)


def tf32_pairs(a, b):
    """The operands of three TF32 products that add up to a @ b, the small products first."""

    def split(x):
        # Infinity and NaN enter the leading product alone.
        finite = np.where(np.isfinite(x), x, 0)
        high = to_tf32(finite)
        return high, to_tf32(finite - high)

    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    return (a_low, b_high), (a_high, b_low), (to_tf32(a), to_tf32(b))


def flush_half(a):
    return np.where(np.abs(a) < 2.0**-14, 0, a)


# Traits. Each gives `matmul`, and reads the case's dtype from `self.case`.


class Loop:
    """Every product is a C loop with one accumulator."""

    def matmul(self, a, b):
        return loop_dot(a, b)


class Truncating:
    """float32 accumulators truncate after every 8 terms, as in tensor cores."""

    def matmul(self, a, b):
        return a @ b if self.case.dtype == "float64" else truncating_dot(a, b)


class TripleTf32:
    """A float32 product is three TF32 products."""

    def matmul(self, a, b):
        if self.case.dtype != "float32":
            return a @ b
        return sum(left @ right for left, right in tf32_pairs(a, b))


class TruncatingTripleTf32:
    """A float32 product is three TF32 products, chained through one truncating accumulator."""

    def matmul(self, a, b):
        if self.case.dtype != "float32":
            return a @ b
        out = 0
        for left, right in tf32_pairs(a, b):
            out = truncating_dot(left, right, out)
        return out


class FlushingHalf:
    """float16 products flush subnormal operands to zero, as on AMD's MI200."""

    def matmul(self, a, b):
        return flush_half(a) @ flush_half(b) if self.case.dtype == "float16" else a @ b


class Tf32:
    """The operands of a float32 product are rounded to TF32."""

    products = "tf32"

    def matmul(self, a, b):
        return to_tf32(a) @ to_tf32(b) if self.case.dtype == "float32" else a @ b


# Kernels to which a trait can be added


class Linear(PlainLinear):
    """The plain linear kernel, holding the case in flight."""

    def load(self, case, name, array):
        self.case = case
        return super().load(case, name, array)


class Attention(PlainAttention):
    """The plain attention kernel, with every product taken by `matmul`."""

    def prepare(self, case, rate):
        self.case = case
        return super().prepare(case, rate)

    def matmul(self, a, b):
        return a @ b

    # Does not call the inherited method `products`, which the attribute of `Tf32` hides.
    def scores(self, p, rows, cols):
        s = self.matmul(p.q[:, :, rows], p.k[:, :, cols].swapaxes(2, 3))
        s, slope = self.softcap(p, s * self.scale(p))
        s = self.apply_mask(p, s, rows, cols)
        return np.where(self.visible(p, rows, cols), s, -np.inf), slope

    def weighted_values(self, p, w, rows, cols):
        return self.matmul(self.rounded(p, self.drop(p, w, rows, cols)), p.v[:, :, cols])

    def backward(self, p, o, lse, do):
        dv = self.matmul(self.rounded(p, self.drop(p, p.w, *p.whole)).swapaxes(2, 3), do)
        dw = self.drop(p, self.matmul(do, p.v.swapaxes(2, 3)), *p.whole)
        ds = p.w * (dw - (p.w * dw).sum(-1, keepdims=True))
        dmask = self.sum_to_mask(p, ds) if p.config.mask_gradient else None
        ds = ds * p.slope * self.scale(p)
        return self.matmul(ds, p.k), self.matmul(ds.swapaxes(2, 3), p.q), dv, dmask


# Accumulators that do not start at zero


class BiasFirst(Loop, Plain):
    """The accumulator of each linear map starts at its bias."""

    def start(self, name):
        return self.linear_bias(name) if self.config.bias else 0

    def linear(self, name, x):
        self.saved[name] = x
        return self.inner(loop_dot(x, self.params[name + "weight"].T, self.start(name)))

    def block_product(self, block, x):
        biased = self.config.use_bias and block.name == "0+"
        return loop_dot(x, self.kernel(block), self.params["0+.bias"] if biased else 0)

    def add_scalar_bias(self, y, bias):
        """`block_product` has added it."""


class ResidualFirst(BiasFirst):
    """A sublayer's last product starts at bias plus residual, unless dropout comes between."""

    def start(self, name):
        start = super().start(name)
        fused = name in (OUT_PROJ, LINEAR2) and self.residual is not None
        return start + self.residual if fused else start

    def sublayer(self, norm, block, x):
        self.residual = None if self.rate("output") else x
        if self.residual is None:
            return super().sublayer(norm, block, x)
        return block(self.norm(norm, x)) if self.config.norm_first else self.norm(norm, block(x))


class BiasFirstLinear(Loop, Linear):
    """The accumulator starts at the bias."""

    def project(self, x, weight, bias):
        return loop_dot(x, weight.T, 0 if bias is None else bias)


class BiasFirstAttention(Loop, Attention):
    """A score's accumulator starts at the float mask, unless a soft cap comes between."""

    def scores(self, p, rows, cols):
        if p.mask is None or p.mask.dtype == bool or p.config.softcap is not None:
            return super().scores(p, rows, cols)
        q, k = p.q[:, :, rows] * self.scale(p), p.k[:, :, cols]
        s = loop_dot(q, k.swapaxes(2, 3), p.mask[self.mask_index(p, rows, cols)])
        return np.where(self.visible(p, rows, cols), s, -np.inf), 1.0


TRAITS = {
    "truncating": Truncating,
    "triple_tf32": TripleTf32,
    "truncating_triple_tf32": TruncatingTripleTf32,
    "flushing_half": FlushingHalf,
    "tf32": Tf32,
}
# A name without a prefix serves both the encoder and Dense.
PORTS = {"": Plain, "linear_": Linear, "attention_": Attention}

HARDWARE = {
    "bias_first": BiasFirst,
    "residual_first": ResidualFirst,
    "linear_bias_first": BiasFirstLinear,
    "attention_bias_first": BiasFirstAttention,
} | {
    prefix + name: type(trait.__name__ + port.__name__, (trait, port), {"__doc__": trait.__doc__})
    for prefix, port in PORTS.items()
    for name, trait in TRAITS.items()
}
