"""The encoder's simple parts, each a layer of one step."""

import math
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any

from numpy.typing import ArrayLike

from refnn.core.arrays import Array, Arrays, Seed, Shape
from refnn.core.inference import Specs
from refnn.kernels.activations import activation_step
from refnn.kernels.dropout import DROPOUT, Drop
from refnn.kernels.layer_norm import LAYER_NORM
from refnn.kernels.linear import LINEAR
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.initializers import ones, uniform, zeros
from refnn.layers.layer import Layer, Saved, checked_width, dropout_for


def linear_specs(in_features: int, features: int, bias: bool) -> Specs:
    draw = uniform(1 / math.sqrt(in_features))
    weight: Specs = {"weight": ((features, in_features), draw)}
    return weight | {"bias": ((features,), draw)} if bias else weight


def layer_norm_specs(width: int, scale: bool, bias: bool) -> Specs:
    weight: Specs = {"weight": ((width,), ones)} if scale else {}
    return weight | {"bias": ((width,), zeros)} if bias else weight


class Linear(Layer):
    """y = x Wᵀ + b over the last axis, with PyTorch's `weight` (out, in) and `bias` (out,)."""

    features: int
    use_bias: bool = True

    def __post_init__(self) -> None:
        options.check(self, features=options.positive_integer, use_bias=options.flag)
        super().__post_init__()

    def _output_shape(self, shape: Shape) -> Shape:
        checked_width(shape, self.weight.shape[1] if self._weights else None)
        return (*shape[:-1], self.features)

    def _parameter_specs(self, input_shape: Any) -> Specs:
        return linear_specs(input_shape[-1], self.features, self.use_bias)

    def _default_steps(self) -> Steps:
        return {"linear": LINEAR}

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        return tape.forward("linear", arrays["x"], arrays["weight"], arrays.get("bias")), tape

    def _backward(self, saved: Any, dy: Array, wanted: Collection[str]) -> Arrays:
        return dict(zip(("x", "weight", "bias"), saved.backward("linear", dy), strict=True))


class LayerNorm(Layer):
    """y = weight (x − μ) / √(σ² + eps) + bias, over the last axis."""

    eps: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.eps, Integral) and self.eps > 0:  # PyTorch's LayerNorm(width)
            raise ValueError(
                f"eps is {self.eps}; expected a float such as 1e-5. The width is inferred, "
                "so write LayerNorm()"
            )
        options.check(self, eps=options.non_negative, use_scale=options.flag, use_bias=options.flag)
        super().__post_init__()

    def _output_shape(self, shape: Shape) -> Shape:
        checked_width(shape, next(map(len, self._weights.values()), None))
        return shape

    def _parameter_specs(self, input_shape: Any) -> Specs:
        return layer_norm_specs(input_shape[-1], self.use_scale, self.use_bias)

    def _default_steps(self) -> Steps:
        return {"norm": LAYER_NORM}

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        scale, bias = arrays.get("weight"), arrays.get("bias")
        return tape.forward("norm", arrays["x"], scale, bias, self.eps), tape

    def _backward(self, saved: Any, dy: Array, wanted: Collection[str]) -> Arrays:
        return dict(zip(("x", "weight", "bias"), saved.backward("norm", dy), strict=True))


class Activation(Layer):
    """Apply "relu", "gelu" (exact), "gelu_tanh", or a function that autograd can differentiate."""

    function: str | Callable[[Array], Array] = "relu"

    def __post_init__(self) -> None:
        options.check(self, function=options.activation)
        super().__post_init__()

    def _default_steps(self) -> Steps:
        return {"activation": activation_step(self.function)}

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        return tape.forward("activation", arrays["x"]), tape

    def _backward(self, saved: Any, dy: Array, wanted: Collection[str]) -> Arrays:
        return {"x": saved.backward("activation", dy)}


class Dropout(Layer):
    """With `training=True`, zero each element with probability `rate` and scale up the rest."""

    rate: float = 0.1

    def __post_init__(self) -> None:
        options.check(self, rate=options.probability)
        super().__post_init__()

    def __call__(self, x: ArrayLike, training: bool = False, rng: Seed = None) -> Array:
        return self._call(self._inputs(x), dropout_for(self.rate, training, rng))

    def forward(
        self, x: ArrayLike, training: bool = False, rng: Seed = None
    ) -> tuple[Array, Saved]:
        """Like a call, but also returns what `backward` needs."""
        return self._run(self._inputs(x), dropout_for(self.rate, training, rng))

    def _default_steps(self) -> Steps:
        return {"dropout": DROPOUT}

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        return tape.forward("dropout", arrays["x"], drop), tape

    def _backward(self, saved: Any, dy: Array, wanted: Collection[str]) -> Arrays:
        return {"x": saved.backward("dropout", dy)}
