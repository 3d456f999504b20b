"""The encoder's simple parts, each a layer of one step."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any

from numpy.typing import ArrayLike

from refnn.core.arrays import Array, Arrays, Seed, Shape
from refnn.core.parameter import Initializer, Parameter
from refnn.execution.activations import activation_step
from refnn.kernels.dropout import DROPOUT, Drop
from refnn.kernels.layer_norm import LAYER_NORM
from refnn.kernels.linear import LINEAR
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.initializers import by_width, for_rows, ones, zeros
from refnn.layers.layer import Layer, Saved, checked_width, dropout_for


def width(module: Any, shape: Any) -> tuple[int]:
    """The shape of a parameter with one entry for each of the input's features."""
    return (shape[-1],)


def commonest_width(parameters: Arrays) -> tuple[int] | None:
    """The size that most of the last axes have, so that one misshapen array is the one blamed."""
    sizes = Counter(x.shape[-1] for x in parameters.values() if x.ndim and x.shape[-1])
    return (sizes.most_common(1)[0][0],) if sizes else None


class Linear(Layer):
    """y = x Wᵀ + b over the last axis, with PyTorch's `weight` (out, in) and `bias` (out,).

    `weight_init` and `bias_init` are initialisers; by default both are uniform on ±1 / √in.
    """

    features: int
    use_bias: bool = True
    _: dataclasses.KW_ONLY
    weight_init: Initializer | None = dataclasses.field(default=None, repr=False)
    bias_init: Initializer | None = dataclasses.field(default=None, repr=False)
    weight: Array = Parameter(
        lambda self, shape: (self.features, shape[-1]),
        init_for=lambda self, shape: for_rows(self.weight_init or by_width(self, shape)),
    )
    bias: Array = Parameter(
        lambda self, _: (self.features,),
        init_for=lambda self, shape: self.bias_init or by_width(self, shape),
        when="use_bias",
    )

    def _check_options(self) -> None:
        options.check(
            self,
            features=options.positive_integer,
            use_bias=options.flag,
            weight_init=options.optional_initializer,
            bias_init=options.optional_initializer,
        )
        super()._check_options()

    def _input_shape(self, parameters: Arrays) -> Any:
        return commonest_width({n: x for n, x in parameters.items() if n == "weight"})

    def _output_shape(self, shape: Shape) -> Shape:
        checked_width(shape, self._input_shape(self._arrays))
        return (*shape[:-1], self.features)

    def _default_steps(self) -> Steps:
        return {"linear": LINEAR}

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        return tape.forward("linear", arrays["x"], arrays["weight"], arrays.get("bias"))

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        return dict(zip(("x", "weight", "bias"), tape.backward("linear", dy), strict=True))


class LayerNorm(Layer):
    """y = weight (x − μ) / √(σ² + eps) + bias, over the last axis."""

    eps: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True
    _: dataclasses.KW_ONLY
    weight: Array = Parameter(width, ones, when="use_scale")
    bias: Array = Parameter(width, zeros, when="use_bias")

    def _check_options(self) -> None:
        if isinstance(self.eps, Integral) and self.eps > 0:  # PyTorch's LayerNorm(width)
            raise ValueError(
                f"eps is {self.eps}; expected a float such as 1e-5. The width is inferred, "
                "so write LayerNorm()"
            )
        options.check(self, eps=options.non_negative, use_scale=options.flag, use_bias=options.flag)
        super()._check_options()

    def _input_shape(self, parameters: Arrays) -> Any:
        return commonest_width(parameters)

    def _output_shape(self, shape: Shape) -> Shape:
        checked_width(shape, self._input_shape(self._arrays))
        return shape

    def _default_steps(self) -> Steps:
        return {"norm": LAYER_NORM}

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        return tape.forward("norm", arrays["x"], arrays.get("weight"), arrays.get("bias"), self.eps)

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        return dict(zip(("x", "weight", "bias"), tape.backward("norm", dy), strict=True))


class Activation(Layer):
    """Apply "relu", "gelu" (exact), "gelu_tanh", "silu", or a function that autograd can trace."""

    function: str | Callable[[Array], Array] = "relu"

    def _check_options(self) -> None:
        options.check(self, function=options.activation)
        super()._check_options()

    def _default_steps(self) -> Steps:
        return {"activation": activation_step(self.function)}

    def _custom_steps(self) -> Collection[str]:
        return super()._custom_steps() if isinstance(self.function, str) else ["activation"]

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        return tape.forward("activation", arrays["x"])

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        return {"x": tape.backward("activation", dy)}


class Dropout(Layer):
    """With `training=True`, zero each element with probability `rate` and scale up the rest."""

    rate: float = 0.1

    def __call__(self, x: ArrayLike, training: bool = False, rng: Seed = None) -> Array:
        return self._call(self._inputs(x), dropout_for(self.rate, training, rng))

    def forward(
        self, x: ArrayLike, training: bool = False, rng: Seed = None
    ) -> tuple[Array, Saved]:
        """Like a call, but also returns what `backward` needs."""
        return self._run({**self._inputs(x), **self._own}, dropout_for(self.rate, training, rng))

    def _check_options(self) -> None:
        options.check(self, rate=options.probability)
        super()._check_options()

    def _needs(self, keyword: str) -> bool:
        return keyword == "training" and self.rate > 0

    def _default_steps(self) -> Steps:
        return {"dropout": DROPOUT}

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        return tape.forward("dropout", arrays["x"], drop)

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        return {"x": tape.backward("dropout", dy)}
