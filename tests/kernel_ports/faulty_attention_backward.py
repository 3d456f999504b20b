"""Attention kernels whose forward pass is right and whose gradients are wrong."""

import numpy as np

from tests.kernel_ports.attention import Exp2Attention, FlashAttention
from tests.kernel_ports.common import read_as_contiguous


class SoftcapSlopeMissing(FlashAttention):
    """The backward pass leaves out the soft cap's slope."""

    def softcap(self, p, s):
        return super().softcap(p, s)[0], 1.0


class MaskGradientThroughSoftcap(FlashAttention):
    """The mask's gradient is taken after the soft cap's slope is applied."""

    def add_mask_gradient(self, p, dmask, ds, slope, rows, cols):
        super().add_mask_gradient(p, dmask, ds * slope, slope, rows, cols)


class MaskGradientStoredNotAdded(FlashAttention):
    """Tiles overwrite the mask's gradient, so one broadcast over queries keeps the last tile's."""

    def add_mask_gradient(self, p, dmask, ds, slope, rows, cols):
        dmask[self.mask_index(p, rows, cols)] = self.sum_to_mask(p, ds)


class GroupSumCoversFourHeads(FlashAttention):
    """The sum of dk and dv over a group is unrolled for at most 4 query heads."""

    def sum_groups(self, p, x):
        return np.stack([x[:, p.heads == g][:, :4].sum(1) for g in range(p.G)], 1)


class BackwardWindowSymmetric(Exp2Attention):
    """The backward pass is given the left window on both sides."""

    def window(self, p):
        window = p.config.window
        return (window[0], window[0]) if window and p.in_backward else window


class BackwardSkipsRaggedQueries(FlashAttention):
    """The backward grid rounds the number of query tiles down, to at least one."""

    def query_tiles(self, p):
        found = super().query_tiles(p)
        return found[: max(1, p.T // self.block_q)] if p.in_backward else found


class DeltaOverKeyWidth(FlashAttention):
    """rowsum(do * o) runs over the keys' width, which is short where values are wider."""

    def delta(self, p, o, do):
        return super().delta(p, o[..., : p.d], do[..., : p.d])


class UpstreamAssumedContiguous(FlashAttention):
    """The output's gradient is read as if it were C-ordered."""

    def load(self, case, name, array):
        return super().load(case, name, read_as_contiguous(array) if name == "dy" else array)


class DqWorkspaceNotCleared(FlashAttention):
    """The dq accumulator is cleared only when a new shape makes it be allocated again."""

    workspace = None

    def dq_buffer(self, p):
        old = self.workspace
        if old is None or (old.shape, old.dtype) != (p.q.shape, p.q.dtype):
            self.workspace = np.zeros_like(p.q)
        return self.workspace
