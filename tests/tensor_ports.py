"""Right and wrong ports of e3x's `nn.Tensor`, written by a model that had not seen the kit."""

import itertools
import math

import ml_dtypes
import numpy as np

from refnn.irreps import clebsch_gordan


def rounded(x, dtype):
    """Round to the named dtype; bfloat16 values are held in float32."""
    if dtype == "bfloat16":
        return x.astype(ml_dtypes.bfloat16).astype(np.float32)
    return x.astype(dtype)


def span(degree):
    return slice(degree**2, (degree + 1) ** 2)


class Port:
    """Path by path in float64: outer product, coefficients, weight. Rounds once, at the end."""

    target = "tensor"

    def working_dtype(self, case):
        return np.float64

    def load(self, x, case):
        """Return features as (points, parities, components, channels)."""
        x = np.array(x, dtype=self.working_dtype(case))
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    def weights(self, case):
        return np.array(case.params["kernel"], dtype=self.working_dtype(case))

    def table(self, *max_degrees):
        return clebsch_gordan(*max_degrees)

    def block(self, table, l1, l2, l3):
        return table[span(l1), span(l2), span(l3)]

    def parity(self, slots, slot, degree):
        return slot if slots == 2 else degree % 2

    def allowed(self, shape, path):
        odd = sum(self.parity(shape[i], path[i], path[i + 1]) for i in (0, 2, 4))
        l1, l2, l3 = path[1::2]
        return odd % 2 == 0 and abs(l1 - l2) <= l3 <= l1 + l2

    def paths(self, w):
        """Yield each path's kernel index, its coefficients, and its indices in x1, x2 and y."""
        table = self.table(*(n - 1 for n in w.shape[1:6:2])).astype(w.dtype)
        for path in itertools.product(*map(range, w.shape[:6])):
            if self.allowed(w.shape, path):
                places = [(slice(None), path[i], span(path[i + 1])) for i in (0, 2, 4)]
                yield path, self.block(table, *path[1::2]), *places

    def couple(self, c, u, v):
        """Return z[n, k, f] = sum c[i, j, k] u[n, i, f] v[n, j, f]."""
        outer = u[:, :, None] * v[:, None]
        return np.tensordot(outer, c, ([1, 2], [0, 1])).transpose(0, 2, 1)

    def term(self, c, u, v, w, case):
        return self.couple(c, u, v) * w

    def input_gradients(self, c, u, v, w, g):
        g = g * w
        return self.couple(c.transpose(1, 2, 0), v, g), self.couple(c.transpose(0, 2, 1), u, g)

    def weight_gradient(self, c, u, v, w, g, case):
        return (self.couple(c, u, v) * g).sum(axis=1).sum(axis=0)

    def tensor_forward(self, case):
        x1, x2, w = self.load(case.x1, case), self.load(case.x2, case), self.weights(case)
        y = np.zeros((len(x1), w.shape[4], w.shape[5] ** 2, w.shape[6]), w.dtype)
        for path, c, i, j, k in self.paths(w):
            y[k] += self.term(c, x1[i], x2[j], w[path], case)
        return rounded(y.reshape(case.x1.shape[:-3] + y.shape[1:]), case.dtype)

    def add_gradient(self, total, place, value):
        total[place] += value

    def tensor_backward(self, case, dy):
        x1, x2, dy = (self.load(x, case) for x in (case.x1, case.x2, dy))
        w = self.weights(case)
        dx1, dx2, dw = (np.zeros(x.shape, w.dtype) for x in (x1, x2, w))
        for path, c, i, j, k in self.paths(w):
            du, dv = self.input_gradients(c, x1[i], x2[j], w[path], dy[k])
            dx1[i] += du
            self.add_gradient(dx2, j, dv)
            dw[path] = self.weight_gradient(c, x1[i], x2[j], w[path], dy[k], case)
        dx1, dx2 = dx1.reshape(case.x1.shape), dx2.reshape(case.x2.shape)
        dx1, dx2, dw = (rounded(x, case.dtype) for x in (dx1, dx2, dw))
        return dx1, dx2, {"kernel": dw}


class WeightFirst(Port):
    """Weights x2, contracts it with the coefficients, then with x1; float32 below float64."""

    def working_dtype(self, case):
        return np.float64 if case.dtype == "float64" else np.float32

    def couple(self, c, u, v):
        return np.einsum("nfik,nif->nkf", np.tensordot(v, c, (1, 1)), u)

    def term(self, c, u, v, w, case):
        return self.couple(c, u, v * w)


class SparseRunningSum(WeightFirst):
    """Running sums over non-zero coefficients and over points; float32 below float64."""

    def couple(self, c, u, v):
        z = np.zeros((len(u), c.shape[2], u.shape[2]), u.dtype)
        for i, j, k in zip(*np.nonzero(c), strict=True):
            z[:, k] += c[i, j, k] * u[:, i] * v[:, j]
        return z

    def weight_gradient(self, c, u, v, w, g, case):
        per_point = (self.couple(c, u, v) * g).sum(axis=1)
        return per_point.cumsum(axis=0)[-1] if len(u) else 0


class StoredIntermediates(WeightFirst):
    """Stores each path's unweighted product in the case's dtype and applies the weight last."""

    def term(self, c, u, v, w, case):
        return rounded(self.couple(c, u, v), case.dtype) * w

    def weight_gradient(self, c, u, v, w, g, case):
        return (rounded(self.couple(c, u, v), case.dtype) * g).sum(axis=(0, 1))


class AscendingOrder(Port):
    """The coefficients expect components in the order m = -l, ..., +l."""

    def block(self, table, l1, l2, l3):
        orders = (np.r_[1 : 2 * n : 2, 2 * n : -1 : -2] for n in (l1, l2, l3))
        return super().block(table, l1, l2, l3)[np.ix_(*orders)]


class PositiveLeadingSign(Port):
    """Each block's free sign is fixed by another rule: its first non-zero entry is positive."""

    def block(self, table, l1, l2, l3):
        c = super().block(table, l1, l2, l3)
        return c * np.sign(c[c != 0][0])


class WignerNormalization(Port):
    """Each block has unit norm, like a Wigner 3j symbol: sqrt(2 * l3 + 1) is missing."""

    def block(self, table, l1, l2, l3):
        return super().block(table, l1, l2, l3) / math.sqrt(2 * l3 + 1)


class MirroredBlocks(Port):
    """Blocks with l1 > l2 are transposed from (l2, l1) without the sign (-1)**(l1 + l2 + l3)."""

    def block(self, table, l1, l2, l3):
        return super().block(table, l1, l2, l3) * (-1) ** (l1 + l2 + l3 if l1 > l2 else 0)


class Float32Table(Port):
    """The coefficients are stored in float32, even for float64 inputs."""

    def table(self, *max_degrees):
        return super().table(*max_degrees).astype(np.float32)


class PrunedTable(Port):
    """Coefficients below 0.01 in magnitude are dropped as zeros, which only high degrees have."""

    def table(self, *max_degrees):
        c = super().table(*max_degrees)
        return np.where(abs(c) < 0.01, 0, c)


class ByteIndices(Port):
    """The sparse table packs a * (L2+1)**2 + b into one byte, which wraps above 255."""

    def table(self, *max_degrees):
        c = super().table(*max_degrees)
        a, b, k = np.nonzero(c)
        wrapped = np.zeros_like(c)
        np.add.at(wrapped, (*divmod((a * c.shape[1] + b) % 256, c.shape[1]), k), c[a, b, k])
        return wrapped


class EvenPathsOnly(Port):
    """Paths with odd l1 + l2 + l3, such as the cross product, are skipped as in a Gaunt product."""

    def allowed(self, shape, path):
        return super().allowed(shape, path) and sum(path[1::2]) % 2 == 0


class ProperAndPseudoSlots(Port):
    """The two parity slots are read as proper and pseudo instead of even and odd."""

    def parity(self, slots, slot, degree):
        return (slot + degree) % 2


class UnmaskedProperOutput(Port):
    """The parity rule is not applied when the output has one slot, so junk weights are used."""

    def allowed(self, shape, path):
        if shape[4] == 2:
            return super().allowed(shape, path)
        return abs(path[1] - path[3]) <= path[5] <= path[1] + path[3]


class OutputDegreeCapped(Port):
    """The loop over output degrees stops at max(L1, L2), leaving higher degrees zero."""

    def allowed(self, shape, path):
        return super().allowed(shape, path) and path[5] < max(shape[1], shape[3])


class KernelAxesSwapped(Port):
    """The kernel's memory is read as (P1, P2, P3, L1+1, L2+1, L3+1, F)."""

    def weights(self, case):
        w = super().weights(case)
        return w.reshape(*w.shape[0:6:2], *w.shape[1:6:2], -1).transpose(0, 3, 1, 4, 2, 5, 6)


class IgnoredStrides(Port):
    """Features are read in memory order, as if a transposed view were C-contiguous."""

    def load(self, x, case):
        return super().load(x.ravel(order="K").reshape(x.shape), case)


class WeightTileNotAdvanced(Port):
    """The forward pass works in tiles of 128 channels and gives each the first tile's weights."""

    def term(self, c, u, v, w, case):
        return super().term(c, u, v, w[np.arange(len(w)) % 128], case)


class PointTailDropped(Port):
    """The forward pass launches max(1, points // 256) blocks of 256, leaving the rest zero."""

    def term(self, c, u, v, w, case):
        z = super().term(c, u, v, w, case)
        z[max(1, len(z) // 256) * 256 :] = 0
        return z


class GradientOverwritten(Port):
    """The backward pass assigns each path's share of dx2 instead of adding it."""

    def add_gradient(self, total, place, value):
        total[place] = value


class SymmetricBackward(Port):
    """When l1 == l2, dx2 reuses dx1's coefficients, which flips the sign of odd l3."""

    def input_gradients(self, c, u, v, w, g):
        du, dv = super().input_gradients(c, u, v, w, g)
        if c.shape[0] == c.shape[1]:
            dv = self.couple(c.transpose(1, 2, 0), u, g * w)
        return du, dv


class WeightGradientByDivision(Port):
    """dkernel divides the saved weighted product by the weight, so a zero weight gets zero."""

    def weight_gradient(self, c, u, v, w, g, case):
        return (self.term(c, u, v, w, case) * g).sum(axis=(0, 1)) / np.where(w == 0, 1, w)


class WeightGradientLastBlock(Port):
    """Each block of 1024 points stores its share of dkernel instead of adding it."""

    def weight_gradient(self, c, u, v, w, g, case):
        start = max(len(u) - 1, 0) // 1024 * 1024
        return super().weight_gradient(c, u[start:], v[start:], w, g[start:], case)


class NarrowWeightGradient(Port):
    """dkernel is summed point by point in the case's dtype, even when that has 16 bits."""

    def weight_gradient(self, c, u, v, w, g, case):
        dtype = ml_dtypes.bfloat16 if case.dtype == "bfloat16" else case.dtype
        per_point = (self.couple(c, u, v) * g).sum(axis=1).astype(dtype)
        return per_point.cumsum(axis=0, dtype=dtype)[-1] if len(u) else 0


CORRECT = {
    "float64_paths": Port,
    "weight_first": WeightFirst,
    "sparse_running_sum": SparseRunningSum,
    "stored_intermediates": StoredIntermediates,
}

FAULTY = {
    "ascending_order": AscendingOrder,
    "positive_leading_sign": PositiveLeadingSign,
    "wigner_normalization": WignerNormalization,
    "mirrored_blocks": MirroredBlocks,
    "float32_table": Float32Table,
    "pruned_table": PrunedTable,
    "byte_indices": ByteIndices,
    "even_paths_only": EvenPathsOnly,
    "proper_and_pseudo_slots": ProperAndPseudoSlots,
    "unmasked_proper_output": UnmaskedProperOutput,
    "output_degree_capped": OutputDegreeCapped,
    "kernel_axes_swapped": KernelAxesSwapped,
    "ignored_strides": IgnoredStrides,
    "weight_tile_not_advanced": WeightTileNotAdvanced,
    "point_tail_dropped": PointTailDropped,
    "gradient_overwritten": GradientOverwritten,
    "symmetric_backward": SymmetricBackward,
    "weight_gradient_by_division": WeightGradientByDivision,
    "weight_gradient_last_block": WeightGradientLastBlock,
    "narrow_weight_gradient": NarrowWeightGradient,
}
