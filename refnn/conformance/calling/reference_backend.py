"""The reference as a backend."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from refnn.conformance.cases.case import Case, gradient_name
from refnn.conformance.judging.reference import Reference
from refnn.conformance.targets.shared.deviation import Deviation
from refnn.core.arrays import Array, Arrays
from refnn.core.names import below


class ReferenceBackend:
    """It computes in the case's dtype, with any `deviations`.

    `serve` gives it a target's functions.
    """

    def __init__(self, deviations: Sequence[Deviation] = (), seed: int = 0) -> None:
        self.deviations = tuple(deviations)
        self._rng = np.random.default_rng(seed)

    def serve(self, target: Any) -> None:
        for prefix in ("", "train") if "dropout" in target.axes else ("",):
            setattr(
                self,
                f"{target.name}_{prefix or 'forward'}",
                functools.partial(self._forward, bool(prefix)),
            )
            setattr(
                self,
                f"{target.name}_{prefix and 'train_'}backward",
                functools.partial(self._backward, bool(prefix)),
            )

    def results(
        self, case: Case, gradients: bool = False, training: bool = False, seed: int = 0
    ) -> Arrays:
        working = np.float64 if case.dtype == "float64" else np.float32
        extras = case.target.extras if self.deviations else ()
        results = Reference(case, self.deviations, training, working).results(
            gradients, seed, None, extras
        )
        return {n: x if n in extras else case.format.rounded(x) for n, x in results.items()}

    def _forward(self, training: bool, case: Case) -> Any:
        results = tuple(
            self.results(case, False, training, int(self._rng.integers(2**62))).values()
        )
        return results if len(results) > 1 else results[0]

    def _backward(self, training: bool, case: Case, dy: Array) -> Any:
        seed, target = int(self._rng.integers(2**62)), case.target
        results = self.results(case.but(dy=dy), True, training, seed)
        parts: list[Any] = [self.results(case, False, True, seed)["y"]] if training else []
        parts += [results.get(gradient_name(name)) for name in target.differentiated(case)]
        parts += [below("grads.", results)] if target.params or target.has_params else []
        return tuple(parts) if len(parts) > 1 else parts[0]
