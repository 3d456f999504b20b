"""Linear layers with one bug each."""

from tests.kernel_ports.common import read_as_contiguous
from tests.kernel_ports.linear import PlainLinear, SplitKLinear, TiledLinear


class InnerTailDropped(TiledLinear):
    """The number of inner tiles is rounded down, to at least one."""

    def inner_tiles(self, size):
        return super().inner_tiles(size)[: max(1, size // self.block)]


class BiasAddedByEverySplit(SplitKLinear):
    """Every split of the inner axis adds the bias."""

    def project(self, x, weight, bias):
        splits = -(-x.shape[1] // self.split)
        return super().project(x, weight, None if bias is None else bias * splits)


class BiasGradientOverTwoAxes(PlainLinear):
    """The bias's gradient counts rows over the first two leading axes only."""

    def bias_gradient(self, case, dy):
        shape = case.x.shape
        return dy[: shape[0] * shape[1] if len(shape) > 3 else None].sum(0)


class WeightAssumedRowMajor(TiledLinear):
    """The weight is read as if it were C-ordered."""

    def load(self, case, name, array):
        return super().load(case, name, read_as_contiguous(array) if name == "weight" else array)


class PackedWeightCachedByShape(TiledLinear):
    """The forward pass repacks the weight only when its shape or type changes."""

    packed = None

    def project(self, x, weight, bias):
        old = self.packed
        if old is None or (old.shape, old.dtype) != (weight.shape, weight.dtype):
            self.packed = weight
        return super().project(x, self.packed, bias)
