"""The irrep Dense, with e3x's options and parameters."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from refnn.core.arrays import Array, Arrays, Shape
from refnn.core.inference import Initializer, Specs
from refnn.irreps.layout import blocks, layout_of
from refnn.kernels.dropout import Drop
from refnn.kernels.irrep_dense import DENSE_STEPS
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.initializers import lecun_normal, zeros
from refnn.layers.layer import FLOAT64, DType, Layer, checked_width

PRECISIONS = (None, "default", "high", "highest")


class IrrepDense(Layer):
    """A linear map over the features that commutes with rotations and reflections.

    It takes (..., P, (L+1)**2, in) to (..., P, (L+1)**2, features). Each degree and parity has
    its own (in, features) kernel, such as "1-.kernel". Only the scalars, "0+", get a bias.

    features: the number of output features.
    use_bias: whether to add "0+.bias".
    dtype: the dtype of the computation. None promotes the input's and the parameters'.
    param_dtype: the dtype that `init` gives the parameters.
    precision: "highest" accumulates in float64 and rounds once; None, "default" and "high" use
        the computation's dtype.
    kernel_init, bias_init: functions of (rng, shape, dtype).
    """

    features: int
    use_bias: bool = True
    _: dataclasses.KW_ONLY
    precision: str | None = None
    kernel_init: Initializer = lecun_normal
    bias_init: Initializer = zeros

    def __post_init__(self) -> None:
        options.check(
            self,
            features=options.positive_integer,
            use_bias=options.flag,
            kernel_init=options.initializer,
            bias_init=options.initializer,
        )
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision is {self.precision!r}; expected one of {PRECISIONS}")
        super().__post_init__()

    def _output_shape(self, shape: Shape) -> Shape:
        layout = layout_of(shape)
        checked_width(shape, len(self._weights["0+.kernel"]) if self._weights else None)
        if self._weights and layout != (own := self._layout()):
            raise ValueError(
                f"x has shape {shape}, so P = {layout[0]} and max_degree = {layout[1]}; the "
                f"parameters are for P = {own[0]} and max_degree = {own[1]}"
            )
        return (*shape[:-1], self.features)

    def _layout(self) -> tuple[int, int]:
        parities = 2 if "0-.kernel" in self._weights else 1
        return parities, (len(self._weights) - self.use_bias) // parities - 1

    def _parameter_specs(self, input_shape: Any) -> Specs:
        specs: Specs = {}
        for block in blocks(*layout_of(input_shape)):
            specs[block.name + ".kernel"] = (input_shape[-1], self.features), self.kernel_init
            if block.name == "0+" and self.use_bias:
                specs["0+.bias"] = (self.features,), self.bias_init
        return specs

    def _possible_inputs(self, given: Arrays) -> Iterable[tuple[int, ...]]:
        # Of two layouts that fit alike, the higher degree reports a gap as missing.
        degrees = range(len(given), -1, -1)
        widths = list(super()._possible_inputs(given))
        return [(p, (n + 1) ** 2, *width) for n in degrees for p in (2, 1) for width in widths]

    def _dtypes(self, x: Array) -> tuple[DType, DType]:
        dtype, working = super()._dtypes(x)
        return dtype, FLOAT64 if self.precision == "highest" else working

    def _default_steps(self) -> Steps:
        return DENSE_STEPS

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        params = {name: arrays[name] for name in self._weights}
        return tape.forward("dense", arrays["x"], params, blocks(*self._layout())), tape

    def _backward(self, saved: Any, dy: Array, wanted: Collection[str]) -> Arrays:
        return saved.backward("dense", dy)
