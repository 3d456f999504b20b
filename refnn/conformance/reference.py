"""Run the reference on a case, as it is or with known deviations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refnn.conformance.case import Case
from refnn.core.arrays import Array, Arrays
from refnn.execution.activations import activation_step
from refnn.kernels.encoder import ENCODER_STEPS
from refnn.kernels.irrep_dense import DENSE_STEPS
from refnn.kernels.steps import Step, Steps
from refnn.layers.encoder import TransformerEncoderLayer
from refnn.layers.irrep_dense import IrrepDense

LAYERS: dict[str, Any] = {"encoder": TransformerEncoderLayer, "dense": IrrepDense}


@dataclass
class Setup:
    """What the reference is about to run, for a deviation to edit."""

    case: Case
    steps: dict[str, Step]
    training: bool
    afterwards: list[Callable[[Arrays], None]] = field(default_factory=list)  # edit the results
    forms: dict[str, dict[str, Any]] = field(default_factory=dict)  # deviations of one formula


@dataclass(frozen=True, eq=False)
class Deviation:
    """The reference with one step replaced.

    `text` completes "matches the reference with ...". `shows_in` is "output", "gradients",
    "dropout" or "edge". A `fragile` deviation is the right formula, in a form that rounding breaks.
    """

    name: str
    text: str
    edit: Callable[[Setup], None] = field(repr=False)
    group: str = ""
    layer: str = "encoder"
    shows_in: str = "output"
    fragile: bool = False


class Reference:
    """Results are dicts: "y" for the output; "x" and the parameters' names for gradients."""

    def __init__(
        self,
        case: Case,
        deviations: Sequence[Deviation] = (),
        training: bool = False,
        dtype: Any = np.float64,
    ) -> None:
        steps = dict(DENSE_STEPS if case.layer == "dense" else ENCODER_STEPS)
        if case.layer == "encoder":
            steps["activation"] = activation_step(case.config.activation)
            del steps["attention"]
        self.deviates = bool(deviations)  # some depend on a key's position, which blocks shift
        self.setup = Setup(case, steps, training)
        for deviation in deviations:
            if deviation.layer == case.layer:
                deviation.edit(self.setup)
        self.case = self.setup.case.mapped(
            lambda a: a if a.dtype == bool else a.astype(dtype, copy=False)
        )
        self.layer = LAYERS[case.layer](**vars(self.case.config))._holding(self.case.params)

    def results(self, gradients: bool, rng: Any = 0, steps: Steps | None = None) -> Arrays:
        case, layer = (
            self.case,
            self.layer.with_steps({**self.setup.steps, **(steps or {})}, local=not self.deviates),
        )
        keywords: dict[str, Any] = case.masks
        if self.setup.training:
            keywords |= {"training": True, "rng": rng}
        if not gradients:
            results = {"y": layer(case.x, **keywords)}
        else:
            dx, grads = layer.backward(layer.forward(case.x, **keywords)[1], case.dy)
            results = {"x": dx, **grads}
        results = {name: np.asarray(result) for name, result in results.items()}
        for edit in self.setup.afterwards:
            edit(results)
        return results


class ReferenceBackend:
    """The reference as a backend, computing in the case's dtype, with any `deviations`."""

    def __init__(self, deviations: Sequence[Deviation] = (), seed: int = 0) -> None:
        self.deviations = tuple(deviations)
        self._rng = np.random.default_rng(seed)

    def results(self, case: Case, gradients: bool = False, training: bool = False) -> Arrays:
        working = np.float64 if case.dtype == "float64" else np.float32
        results = Reference(case, self.deviations, training, working).results(gradients, self._rng)
        return {name: case.format.rounded(result) for name, result in results.items()}

    def encoder_forward(self, case: Case) -> Array:
        return self.results(case)["y"]

    def encoder_backward(self, case: Case, dy: Array) -> tuple[Array, Arrays]:
        grads = self.results(case.but(dy=dy), gradients=True)
        return grads.pop("x"), grads

    def encoder_train(self, case: Case) -> Array:
        return self.results(case, training=True)["y"]

    dense_forward = encoder_forward
    dense_backward = encoder_backward
