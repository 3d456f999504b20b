"""A model of rounding, from which the judge takes its tolerances.

Each result is rounded to a randomly scaled grid that is four times coarser than the backend's.
What is rare for a backend, such as a ReLU or an argmax flipping, is then common, and shows in few
runs.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refnn.conformance.cases.formats import PRODUCTS, Format
from refnn.core.arrays import Array

LOST_BITS = 2
_FLOAT32_UNIT = 2.0**-24


@functools.cache
def _uniform() -> Array:
    """With unit variance. A stretch of these from a random start is far quicker than a draw."""
    return np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, 2**19)


class Arithmetic(NamedTuple):
    """How a backend computes. `products` is the format of a matrix product's operands.

    A `habit` is one that some hardware has: "truncating" accumulators, "flushing" subnormal
    operands to zero, or "chopping" operands where others round them.
    """

    format: Format
    products: str | None = None
    habit: str = ""


class Grid:
    """Rounds to `bits` significant bits, and to float16's range if that `is_narrow`."""

    def __init__(self, bits: int, is_narrow: bool, rng: np.random.Generator) -> None:
        self.rng, self.unit = rng, 2.0**-bits
        self._half_step, self._kept_bits = np.int64(1 << (52 - bits)), np.int64(-1 << (53 - bits))
        # Adding and subtracting this leaves multiples of float16's subnormal spacing.
        self._subnormal = 1.5 * 2.0 ** (28 + LOST_BITS) if is_narrow else 0

    def __call__(self, x: Array) -> Array:
        scale = 0.5 + 0.5 * self.rng.random()
        scaled = x * scale if x.ndim else np.full((), x * scale)
        if self._subnormal:
            scaled += self._subnormal
            scaled -= self._subnormal
        raw = scaled.view(np.int64)
        raw += self._half_step
        raw &= self._kept_bits
        scaled *= 1 / scale
        if self._subnormal and (near := np.abs(scaled) > 65504 / 2).any():
            # A backend may overflow here, so there is no verdict. −∞ is harmless in a logit.
            scaled[near] = np.where(scaled[near] < 0, -np.inf, np.nan)
        return scaled


def stored(x: Array, products: str, chopping: bool = False) -> Array:
    """`x` as an operand of a product in that format holds it."""
    if products != "tf32":
        return PRODUCTS[products].rounded(x).astype(x.dtype)
    raw = x.astype(np.float32).reshape(-1).view(np.uint32) + np.uint32(0 if chopping else 1 << 12)
    return (raw & np.uint32(0xFFFFE000)).view(np.float32).astype(x.dtype).reshape(x.shape)


class Systematic:
    """What an arithmetic does to every run alike, with no noise."""

    is_backward = False
    constants: list[float] | None = None  # when set, it notes the plain arrays that operations meet

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.format, self.products, self.habit = arithmetic

    def rounded(self, x: Array, is_constant: bool = False) -> Array:
        return x

    def operand(self, x: Array) -> Array:
        if self.habit == "flushing":
            return np.where(np.abs(x) < self.format.smallest, 0, x)
        return stored(x, self.products, self.habit == "chopping") if self.products else x

    def summed(self, y: Array, count: float, squares: Callable[[], Array], role: str) -> Array:
        """A sum `y` of `count` terms. Its `role` is "product", "tokens" or "row"."""
        # Truncation takes half a last place from each partial sum, which is y / 2 on average.
        return (
            y * (1 - 0.36 * _FLOAT32_UNIT * count)
            if (self.habit, role) == ("truncating", "product")
            else y
        )


class Rounding(Systematic):
    """The noise of one run."""

    def __init__(self, arithmetic: Arithmetic, rng: np.random.Generator) -> None:
        super().__init__(arithmetic)
        self.rng = rng
        # A float64 backend is compared with a reference that has the same error itself.
        bits = min(self.format.bits, 52) - LOST_BITS
        self.grid = Grid(bits, self.format.name == "float16", rng)
        self.wide = Grid(max(bits, 24 - LOST_BITS), False, rng)  # half types sum in float32
        self.narrow = self.grid
        if self.products and PRODUCTS[self.products].bits < self.format.bits:
            self.narrow = Grid(
                PRODUCTS[self.products].bits - LOST_BITS, self.products == "float16", rng
            )

    def rounded(self, x: Array, is_constant: bool = False) -> Array:
        """Backends compute tables of constants in float32 at least."""
        return self.wide(x) if is_constant else self.grid(x)

    def jitter(self, size: Array | float, shape: tuple[int, ...]) -> Array:
        """Noise with standard deviation `size`."""
        count, half = math.prod(shape), len(_uniform()) // 2
        start = int(self.rng.random() * half)
        stretch = _uniform()[start : start + min(count, half)]
        # An odd period, so that no two rows are alike.
        return size * (stretch.reshape(shape) if count <= half else np.resize(stretch[5:], shape))

    def operand(self, x: Array) -> Array:
        if self.habit == "flushing":  # a backend's operand may be a multiple of this one
            smallest, size = self.format.smallest, np.abs(x)
            x = super().operand(x) + self.jitter(
                np.where(size < 8 * smallest, np.minimum(size, smallest), 0), x.shape
            )
        return x if self.narrow is self.grid else self.narrow(x)

    def summed(self, y: Array, count: float, squares: Callable[[], Array], role: str) -> Array:
        """In any order. A gradient's sum over tokens may use the storage type."""
        unit = self.narrow.unit if role == "tokens" and self.is_backward else self.wide.unit
        if role == "product" and self.narrow is not self.grid:
            return self.narrow(y)  # autocast stores it so
        if unit < self.grid.unit or not count:  # the final rounding is far larger
            return y
        variance, weight = 0.18 * count / 3, 0.18 * count / 6  # of y², and of the terms' squares
        if role == "product" and self.format.name == "float32":
            weight += 1  # each term may be three TF32 products
            if self.habit == "truncating":  # a bias, which needs none of the coarser grid's room
                longest = (
                    4 * count if self.is_backward else count
                )  # a gradient's sums may be joined
                variance, weight = variance + (longest / 24) ** 2, weight + (longest / 32) ** 2 + 1
        spread = squares()  # in place from here, as this is much of a large run's time
        spread *= weight / variance
        spread += y * y
        noise = self.jitter(np.sqrt(spread), y.shape)
        noise *= unit * variance**0.5
        noise += y
        return noise

    def started_at(self, y: Array, start: Array, count: float) -> Array:
        """`y` is `start` plus a product of `count` terms, whose accumulator may begin with it."""
        if self.wide.unit < self.grid.unit:
            return y
        spread = 0.42 * count**0.5 + (count / 16 if self.habit == "truncating" else 0)
        size = np.where(np.abs(start) < 1e30, np.abs(start), 0)  # not a mask's lowest number
        return y + self.jitter(spread * self.wide.unit * size, y.shape)

    def weighted(self, weights: Array, peak: Array) -> Array:
        """A softmax may divide by a rounded log-sum-exp, as kernels do that merge blocks of keys.

        A fused backward pass saves one, and meets scores that are computed again.
        """
        axes = tuple(n - peak.ndim for n, size in enumerate(peak.shape) if size == 1)
        log_sum = np.minimum(np.abs(peak), 1e30) + np.log1p(weights.size / max(peak.size, 1)) / 2
        error = 0.4 * self.narrow.unit * np.nan_to_num(log_sum)
        if not self.is_backward:  # rounding peak + log Σ loses log Σ at most: none, if one key wins
            error = np.fmin(error, np.abs(np.log(weights.max(axes, keepdims=True, initial=0))))
        return weights * np.exp(np.clip(self.jitter(error, error.shape), -9, 9))
