"""Rounding noise for the reference's own steps, from which the judge takes its tolerances.

`Noisy` is a float64 array that rounds the result of every operation to a randomly scaled grid.
The kernels run on it unchanged. The grid is four times coarser than the backend's, so that what
is rare for a backend, such as a ReLU or an argmax flipping, is common here and shows in few runs.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from refnn.conformance.formats import Format
from refnn.core.arrays import Array
from refnn.core.bridge import register_array
from refnn.execution.tracing import is_traced
from refnn.kernels.steps import Step, Steps

LOST_BITS = 2
_SUMS = (np.matmul, np.vecdot)
_EXACT = (np.maximum, np.minimum, np.negative, np.absolute)


class Rounding:
    """The noise of one run."""

    def __init__(self, format: Format, rng: np.random.Generator) -> None:
        self.format, self.rng = format, rng
        # A float64 backend is compared with a reference that has the same error itself.
        bits = min(format.bits, 52) - LOST_BITS
        self.unit = 2.0**-bits
        self.sum_unit = min(self.unit, 2.0 ** (LOST_BITS - 24))  # half types sum in float32
        self._half_step, self._kept_bits = np.int64(1 << (52 - bits)), np.int64(-1 << (53 - bits))
        # Adding and subtracting this leaves multiples of float16's subnormal spacing.
        self._subnormal = 1.5 * 2.0 ** (28 + LOST_BITS) if format.name == "float16" else 0

    def rounded(self, x: Array) -> Array:
        scale = 0.5 + 0.5 * self.rng.random()
        scaled = np.asarray(x * scale)
        if self._subnormal:
            scaled += self._subnormal
            scaled -= self._subnormal
        raw = scaled.view(np.int64)
        raw += self._half_step
        raw &= self._kept_bits
        scaled /= scale
        if self._subnormal and (near := np.abs(scaled) > self.format.largest / 2).any():
            # A backend may overflow here, so there is no verdict. −∞ is harmless in a logit.
            scaled[near] = np.where(scaled[near] < 0, -np.inf, np.nan)
        return scaled

    def jitter(self, size: Array | float, shape: tuple[int, ...]) -> Array:
        """Noise with standard deviation `size`."""
        return size * self.rng.uniform(-(3**0.5), 3**0.5, shape)

    def summed(self, y: Array, count: int, squares: Callable[[], Array], tokens: bool) -> Array:
        """A sum `y` of `count` terms, in any order. One over `tokens` may use the storage type."""
        if not tokens and self.sum_unit < self.unit:  # the final rounding is far larger
            return y
        spread = count * (squares() / 6 + y * y / 3)
        return y + self.jitter(0.42 * self.unit * np.sqrt(spread), y.shape)

    def result(self, ufunc: Any, inputs: list[Any], options: dict[str, Any], y: Array) -> Array:
        if ufunc in _SUMS:
            a, b = inputs
            tokens = a.ndim == 1 and b.ndim == 2  # such a sum multiplies by a vector of ones
            y = self.summed(y, a.shape[-1], lambda: ufunc(a * a, b * b), tokens)
        elif ufunc is np.add and len(inputs) == 1 and y.size:  # x.sum(), in a deviation
            (x,), tokens = inputs, 0 in np.atleast_1d(options["axis"])
            y = self.summed(y, x.size // y.size, lambda: np.add.reduce(x * x, **options), tokens)
        elif ufunc.__name__ == "ndtr":
            # Backends take Φ as (1 + erf) / 2, with an erf that is good to a few last places.
            erf = self.rounded(2 * y - 1)
            y = (1 + erf + self.jitter(2 * self.sum_unit * erf, y.shape)) / 2
        return self.rounded(y)

    def noisy(self, x: Any) -> Any:
        """An array that has had no noise yet, rounded; anything else as it is."""
        return self.rounded(x).view(Noisy) if type(x) is np.ndarray else x


ROUNDING: ContextVar[Rounding] = ContextVar("rounding")


class Noisy(np.ndarray):
    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        plain, exact = [], ufunc in _EXACT
        for x in inputs:
            if type(x) is Noisy:
                x = x.view(np.ndarray)
            elif type(x) is np.ndarray:
                exact |= x.dtype.kind == "b"  # a gate
            elif is_traced(x):  # autograd unwraps its own values first
                return NotImplemented
            plain.append(x)
        (target,) = kwargs.pop("out", (None,))
        y = np.asarray(getattr(ufunc, method)(*plain, **kwargs))
        if y.dtype != np.float64:
            return y
        if not exact:
            y = ROUNDING.get().result(ufunc, plain, kwargs, y)
        if target is None:
            return y.view(Noisy)
        target[...] = y
        return target


register_array(Noisy)


def noisy(steps: Steps, fused_backward: bool, keyless_is_nan: bool) -> Steps:
    """The same steps on `Noisy` arrays. They run within a `ROUNDING`.

    Attention may divide by a rounded log-sum-exp, as kernels do that merge blocks of keys.
    `fused_backward` allows for one that was saved, and meets scores that are computed again.
    `keyless_is_nan` leaves no verdict on a query with no key, where libraries disagree.
    """
    softmax = steps.get("softmax")

    def softmax_forward(scores: Array) -> tuple[Array, Any]:
        assert softmax is not None
        rounding, plain = ROUNDING.get(), np.asarray(scores)
        peak = plain.max(-1, keepdims=True, initial=-np.inf)
        weights, saved = softmax.forward(scores)
        factor = np.where(peak == -np.inf, np.nan if keyless_is_nan else 1.0, 1.0)
        log_sum = np.abs(np.nan_to_num(peak, neginf=0)) + np.log1p(plain.shape[-1]) / 2
        error = 0.4 * rounding.unit * log_sum
        if (
            not fused_backward
        ):  # rounding peak + log Σ loses log Σ at most: nothing, if one key wins
            largest = np.asarray(weights).max(-1, keepdims=True, initial=0)
            error = np.fmin(error, np.abs(np.log(largest)))
        factor *= np.exp(np.clip(rounding.jitter(error, peak.shape), -9, 9))
        np.asarray(weights)[...] *= factor  # in place, so that the backward pass sees it too
        return weights, saved

    if softmax is not None:
        steps = {**steps, "softmax": Step(softmax_forward, softmax.backward)}
    # "attention" only calls other steps.
    return {
        name: Step(_on_noisy(step.forward, 0), _on_noisy(step.backward, 1))
        for name, step in steps.items()
        if name != "attention"
    }


def _on_noisy(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Make the argument at `position` noisy, and with it all that the step computes."""

    def call(*arguments: Any) -> Any:
        rounding, args = ROUNDING.get(), list(arguments)
        args[position] = rounding.noisy(args[position])
        result = function(*args)
        if isinstance(result, dict):
            return {name: rounding.noisy(x) for name, x in result.items()}
        return (rounding.noisy(result[0]), result[1]) if position == 0 else result

    return call
