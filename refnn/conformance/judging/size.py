"""The test of size: many errors together must be no larger than the noise makes them.

One element may be 14 standard deviations out, but the RMS of thousands hardly varies. How much it
does vary is read from the noisy runs, so errors that move together need no rule of their own.
"""

import dataclasses
from collections import defaultdict

import numpy as np

from refnn.conformance.judging.verdict import STAGES, Bound, Verdict, counted_in, rms
from refnn.core.arrays import Array, Arrays

FEWEST = 1024  # elements of a result
FEWEST_IN_LINE = 64  # of a row or a column
# A backend that rounds after every operation has a quarter of the noise.
WHOLE, LINE = 0.5, 0.75
DEVIATIONS = 4
MANY = 2**16  # elements of an output, whose noise has nearly the same size in every run


class Sizes:
    """The RMS of each row and column, in each noisy run."""

    def __init__(self, gradients: bool, rows: Array | None) -> None:
        self.gradients, self.rows = gradients, rows
        self.runs: dict[str, list[tuple[Array, Array]]] = defaultdict(list)

    def add(self, name: str, deviation: Array) -> None:
        if deviation.size >= FEWEST:
            self.runs[name].append(self._lines(deviation))

    def _lines(self, error: Array) -> tuple[Array, Array]:
        if self.rows is not None:
            error = np.where(counted_in(error.shape, self.rows), error, 0)
        table = error.reshape(-1, error.shape[-1])
        return rms(table)[:, 0], np.sqrt(np.einsum("ij,ij->j", table, table) / len(table))

    @np.errstate(all="ignore")
    def tested(
        self, verdict: Verdict, got: Arrays, exact: Arrays, bounds: dict[str, Bound], runs: int
    ) -> Verdict:
        """The verdict of the elements, made worse if their sizes fail."""
        for name in (name for name in exact if name in self.runs):
            tolerance, coarse = bounds[name]
            if coarse.any() or not np.isfinite(tolerance).all():
                continue
            error = np.abs(got[name] - exact[name])
            rows, columns = self._lines(error)
            noise_rows, noise_columns = map(np.array, zip(*self.runs[name][:runs], strict=True))
            least = np.min(tolerance) / 16  # for a row that the noise leaves exact
            typical = noise_rows.mean(0)
            moved = typical > least
            if not moved.any():
                continue
            # A median, as a gate that flips makes a few rows of a gradient far worse than the rest.
            whole = np.median(noise_rows[:, moved] / typical[moved], 1)
            share = LINE if self.gradients else WHOLE  # a fused backward pass computes twice
            found = {"": np.median(rows[moved] / typical[moved]) / _bound(whole, share)}
            for line, sizes, noise in (
                ("row", rows, noise_rows),
                ("column", columns, noise_columns),
            ):
                if not self.gradients and error.size // len(sizes) >= FEWEST_IN_LINE:
                    ratios = sizes / (_bound(noise, LINE) + least)
                    found[f" in {line} {ratios.argmax()}"] = ratios.max()
            if not self.gradients and error.size >= MANY and found[""] > (8 if runs == 1 else 1.3):
                verdict = dataclasses.replace(verdict, is_plain=True)
            where, margin = max(found.items(), key=lambda item: item[1])
            # With few runs, only a clear excess is worth the next stage.
            if (
                margin > (1 if runs == STAGES[-1] else 0.9 if not where else 1)
                and margin > verdict.margin
            ):
                detail = (
                    f"the errors of {name} are, taken together{where}, {margin:.2f} times what "
                    "rounding allows"
                )
                ratios = {name: np.nan_to_num(error / tolerance)} if margin > 1 else {}
                verdict = dataclasses.replace(
                    verdict, margin=float(margin), detail=detail, ratios=ratios
                )
        return verdict


def _bound(noise: Array, share: float) -> Array:
    return share * noise.mean(0) + DEVIATIONS * noise.std(0)
