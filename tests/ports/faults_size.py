"""Faults that appear only past a size or at the remainder of a tile."""

import math

import numpy as np

from .correct import Plain, Tiled
from .encoder import LINEAR2
from .numerics import rows


def whole_tiles(count, tile):
    """How many items a loop of max(1, count // tile) tiles visits."""
    return count if count < tile else count - count % tile


class KeyRemainderDropped(Tiled):
    """Past 32 keys, the last partial tile is never visited."""

    tile = 32

    def tiles(self, length):
        return super().tiles(whole_tiles(length, self.tile))


class KeyRemainderUnmasked(Plain):
    """Past 64 keys, the zeros that fill the last tile count in the softmax's denominator."""

    def softmax(self, scores):
        length = scores.shape[-1]
        fill = -length % 64 if length > 64 else 0
        return super().softmax(np.pad(scores, [(0, 0)] * 3 + [(0, fill)]))[..., :length]


class AccumulatorNotRescaled(Tiled):
    """Past 64 keys, the output accumulator is not rescaled when the running maximum grows."""

    tile = 64

    def rescale(self, out, decay):
        return out


class BlockedFirstTile(Tiled):
    """A query whose first 32 keys are all blocked computes -inf minus -inf."""

    tile = 32

    def shift(self, peak):
        return peak


class QueryGradLastTile(Tiled):
    """Past 128 keys, each tile overwrites the query gradient instead of adding to it."""

    tile = 128

    def accumulate_dq(self, dq, part):
        return part


class CausalLocalIndices(Plain):
    """Past 64 positions, the causal test compares indices within a tile in earlier tiles too."""

    def causal_mask(self, length):
        local = np.arange(length) % 64
        return super().causal_mask(length) | (local > local[:, None])


class NormStatisticsOneBlock(Plain):
    """The layer norm's statistics cover only the first 128 features."""

    def moments(self, x):
        return super().moments(x[..., :128])


class HiddenRemainderDropped(Plain):
    """Past 64 hidden units, the second linear map skips the last partial tile of its sum."""

    def project(self, name, x):
        count = whole_tiles(x.shape[-1], 64) if name == LINEAR2 else x.shape[-1]
        return self.matmul(x[..., :count], self.params[name + "weight"].T[:count])


class ScaleFromPaddedHead(Plain):
    """A head wider than 32 is padded to a multiple of 32, and the scale uses the padded size."""

    def scale(self):
        size = self.case.x.shape[-1] // self.config.nhead
        return 1 / math.sqrt(size + -size % 32 if size > 32 else size)


class PaddingWrapsAfterEight(Plain):
    """Sequences launch in groups of 8, and each group reads the first group's padding mask."""

    def padding_bias(self):
        bias = super().padding_bias()
        return None if bias is None else bias[np.arange(len(bias)) % 8]


class HeadsPastEightUnwritten(Plain):
    """The launch grid stops at 8 heads, and the output of the others stays zero."""

    def attend(self, q, k, v, bias):
        out = super().attend(q, k, v, bias)
        out[:, 8:] = 0
        return out


class WeightGradRemainderDropped(Plain):
    """Past 128 tokens, weight gradients skip the last partial tile of tokens."""

    def weight_grad(self, name, x, dy):
        count = whole_tiles(len(x), 128)
        return super().weight_grad(name, x[:count], dy[:count])


class DenseDegreeTableEnds(Plain):
    """The table of offsets ends at degree 4, and higher degrees stay zero."""

    def blocks(self, x):
        return [block for block in super().blocks(x) if block.degree <= 4]


class DenseInputRemainderDropped(Plain):
    """Past 32 input features, the last partial tile is left out of the sum."""

    def block_product(self, block, x):
        count = whole_tiles(x.shape[-1], 32)
        return self.matmul(x[..., :count], self.kernel(block)[:count])


class DenseBiasLocalIndex(Plain):
    """Past 64 output features, every tile reads the first tile's bias."""

    def add_scalar_bias(self, y, bias):
        super().add_scalar_bias(y, bias[np.arange(len(bias)) % 64])


class DenseKernelGradFirstTile(Plain):
    """A kernel's gradient sums only the first 128 rows of its block."""

    def kernel_grad(self, block, x, dy):
        return super().kernel_grad(block, rows(x)[:128], rows(dy)[:128])
