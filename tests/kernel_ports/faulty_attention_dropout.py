"""Attention kernels that are wrong only with dropout on."""

import numpy as np

from tests.kernel_ports.attention import FlashAttention


class DropoutBeforeRowSum(FlashAttention):
    """The softmax's denominator is summed after dropout."""

    def tile_total(self, p, w, rows, cols):
        return self.drop(p, w, rows, cols).sum(-1, keepdims=True)


class DropoutSharedByHeads(FlashAttention):
    """The random counter leaves out the head, so all heads drop the same weights."""

    def draw(self, p, shape):
        return np.broadcast_to(super().draw(p, (p.B, 1, p.T, p.S)), shape)


class DropoutRepeatsEachKeyTile(FlashAttention):
    """The random counter uses a key's index within its tile."""

    def draw(self, p, shape):
        return super().draw(p, (*shape[:3], self.block_k))[..., np.arange(p.S) % self.block_k]


class DropoutOffsetNotAdvanced(FlashAttention):
    """The generator's offset is never advanced, so every call draws the same pattern."""

    def draw(self, p, shape):
        return np.random.default_rng(0).random(shape) >= p.rate


class DropoutReplayedWithOtherTiles(FlashAttention):
    """The backward pass replays dropout with tiles of 32 keys, and so differs past the first."""

    def backward(self, p, o, lse, do):
        if p.keep is not None:
            p.keep[..., 32:] = self.draw(p, p.keep[..., 32:].shape)
        return super().backward(p, o, lse, do)


class DropoutBoostMissingFromDw(FlashAttention):
    """The weights' gradient is masked by dropout but not divided by 1 - rate."""

    def weight_gradient(self, p, do, rows, cols):
        return super().weight_gradient(p, do, rows, cols) * (1 - float(p.rate))
