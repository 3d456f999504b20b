"""The irrep Dense, with e3x's options and parameters."""

import dataclasses
import math
import re
from typing import Any

from refnn.core.arrays import Array, Arrays, Shape
from refnn.core.parameter import Initializer, Parameter
from refnn.irreps.layout import blocks, layout_of
from refnn.kernels.dropout import Drop
from refnn.kernels.irrep_dense import DENSE_STEPS
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.initializers import lecun_normal, zeros
from refnn.layers.layer import Layer, checked_width
from refnn.layers.parts import commonest_width


def _kernel_shapes(layer: Any, shape: Any) -> dict[str, tuple[int, int]]:
    return {block.name: (shape[-1], layer.features) for block in blocks(*layout_of(shape))}


class IrrepDense(Layer):
    """A linear map over the features that commutes with rotations and reflections.

    It takes (..., P, (L+1)**2, in) to (..., P, (L+1)**2, features). Each degree and parity has
    its own (in, features) kernel, such as "1-.kernel". Only the scalars, "0+", get a bias.

    features: the number of output features.
    use_bias: whether to add "0+.bias".
    dtype: the dtype of the computation. None promotes the input's and the parameters'.
    param_dtype: the dtype that `init` gives the parameters.
    precision: any of JAX's values. "highest" accumulates in float64 and rounds once; the others
        use the computation's dtype.
    kernel_init, bias_init: functions of (rng, shape, dtype).
    """

    features: int
    use_bias: bool = True
    _: dataclasses.KW_ONLY
    precision: Any = None
    kernel_init: Initializer = lecun_normal
    bias_init: Initializer = zeros
    kernels: Arrays = Parameter(
        _kernel_shapes, init_for=lambda self, _: self.kernel_init, name="*.kernel"
    )
    bias: Array = Parameter(
        lambda self, _: (self.features,),
        init_for=lambda self, _: self.bias_init,
        when="use_bias",
        name="0+.bias",
    )

    def _check_options(self) -> None:
        options.check(
            self,
            features=options.positive_integer,
            use_bias=options.flag,
            precision=options.precision,
            kernel_init=options.initializer,
            bias_init=options.initializer,
        )
        super()._check_options()

    def _input_shape(self, parameters: Arrays) -> Any:
        found = [m for name in parameters if (m := re.fullmatch(r"(\d{1,4})([+-])\.kernel", name))]
        if not (width := commonest_width({m[0]: parameters[m[0]].T for m in found})):
            return None
        has_pseudotensors = any("+-"[int(m[1]) % 2] != m[2] for m in found)
        return 1 + has_pseudotensors, (max(int(m[1]) for m in found) + 1) ** 2, *width

    def _output_shape(self, shape: Shape) -> Shape:
        layout, fitting = layout_of(shape), self._input_shape(self._arrays)
        checked_width(shape, fitting)
        if fitting and layout != (own := layout_of(fitting)):
            raise ValueError(
                f"x has shape {shape}, so P = {layout[0]} and max_degree = {layout[1]}; the "
                f"parameters are for P = {own[0]} and max_degree = {own[1]}"
            )
        return (*shape[:-1], self.features)

    def _default_steps(self) -> Steps:
        return DENSE_STEPS

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        x = (params := dict(arrays)).pop("x")
        return tape.forward("dense", x, params, blocks(x.shape[-3], math.isqrt(x.shape[-2]) - 1))

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        return tape.backward("dense", dy)
