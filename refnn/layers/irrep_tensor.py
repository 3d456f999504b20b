"""The tensor product of irrep features, with e3x's options and parameter."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from refnn.core import calls, tree
from refnn.core.arrays import (
    Array,
    Arrays,
    Seed,
    Shape,
    checked_shape,
    generator,
    is_shape,
    real_array,
)
from refnn.core.module import Module
from refnn.core.parameter import Initializer, Parameter
from refnn.execution.blocks import Block, even_slices
from refnn.execution.tracing import sliced
from refnn.irreps.layout import layout_of
from refnn.irreps.paths import Layouts, kernel_shape, layouts_in, product_layout, terms_of
from refnn.kernels.dropout import Drop
from refnn.kernels.irrep_tensor import TENSOR_STEPS
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.initializers import lecun_normal, tensor_lecun_normal, zeros
from refnn.layers.irrep_dense import IrrepDense
from refnn.layers.layer import FLOAT32, Layer, Plan, Saved

VALUES_PER_BLOCK = 2**19  # of the widest intermediate
POINTS_PER_BLOCK = 256  # with fewer, building W costs more than the cache saves


class IrrepTensor(Layer):
    """`layer(x1, x2)` multiplies two arrays of irrep features, feature by feature.

    Each block of x1 and each of x2 give several blocks of the output, and "kernel" has a weight
    for each such path. Both inputs have the same features, and leading axes that broadcast.

    max_degree: of the output, up to the sum of the inputs'. By default, the larger of those.
    include_pseudotensors: whether the output has P = 2. It has P = 1 anyway if both inputs do and
        one of the three degrees is 0, as no pseudotensor can then arise.
    dtype, param_dtype, precision: as for `IrrepDense`.
    kernel_init: a function of (rng, shape, dtype).
    """

    max_degree: int | None = None
    include_pseudotensors: bool = True
    _: dataclasses.KW_ONLY
    precision: Any = None
    kernel_init: Initializer = tensor_lecun_normal
    kernel: Array = Parameter(
        lambda self, shapes: (*kernel_shape(self._layouts(shapes)), shapes[0][-1]),
        init_for=lambda self, _: self.kernel_init,
    )
    _operands: ClassVar[tuple[str, ...]] = ("x1", "x2")

    def __call__(self, x1: ArrayLike, x2: ArrayLike) -> Array:  # type: ignore[override]
        return self._call(self._inputs(x1, x2))

    def forward(self, x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Saved]:  # type: ignore[override]
        """The output, and what `backward` needs to return `(dx1, dx2, grads)`."""
        return self._run({**self._inputs(x1, x2), **self._own})

    def init(self, x1: Any, x2: Any = None, rng: Seed = None) -> Self:  # type: ignore[override]
        """The layer with its kernel drawn, for two arrays or shapes. By default x2 is like x1."""
        if isinstance(x2, int | np.integer | np.random.Generator):  # as in any module's init(x, 0)
            x2, rng = None, x2
        self._output_shape(shapes := _shapes(x1, x2))
        calls.draw(copy := tree.rebuilt(self), shapes, generator(rng))
        return copy

    def output_shape(self, shape: Sequence[int | None], other: Any = None) -> Shape:
        """The output's shape for inputs of these two. By default the other is like the first."""
        return self._output_shape(_shapes(shape, other))

    def _check_options(self) -> None:
        options.check(
            self,
            max_degree=options.optional_degree,
            include_pseudotensors=options.flag,
            precision=options.precision,
            kernel_init=options.initializer,
        )
        super()._check_options()

    def _shape_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = dict(zip(self._operands, args, strict=False), **kwargs)
        try:
            return real_array(given["x1"], "x1").shape, real_array(given["x2"], "x2").shape
        except KeyError as lacking:
            raise TypeError(f"{lacking.args[0]} is missing; expected layer(x1, x2)") from None

    def _layouts(self, shapes: Any) -> Layouts:
        first, second = layout_of(shapes[0], "x1"), layout_of(shapes[1], "x2")
        return (
            first,
            second,
            product_layout(first, second, self.max_degree, self.include_pseudotensors),
        )

    def _input_shape(self, parameters: Arrays) -> Any:
        if (kernel := parameters.get("kernel")) is None:
            return None
        if kernel.ndim != 7 or not kernel.size or max(kernel.shape[:6:2]) > 2:
            raise ValueError(
                f"kernel has shape {kernel.shape}; expected (P, max_degree + 1) of x1, of x2 and "
                "of the output, and then the features"
            )
        return tuple((p, (n + 1) ** 2, kernel.shape[-1]) for p, n in layouts_in(kernel.shape)[:2])

    def _output_shape(self, shape: Any) -> Shape:
        (first, second), (parities, degree) = shape, self._layouts(shape)[2]
        given = f"x1 and x2 have shapes {first} and {second}"
        if first[-1] != second[-1] or not first[-1]:
            raise ValueError(f"{given}; expected last axes of one known size, at least 1")
        fitting = self._input_shape(self._arrays)
        if fitting and fitting != (first[-3:], second[-3:]):
            raise ValueError(
                f"{given}; the kernel is for ones that end in {fitting[0]} and {fitting[1]}"
            )
        leading = []
        for sizes in itertools.zip_longest(first[-4::-1], second[-4::-1], fillvalue=1):
            if len(known := set(sizes) - {1, None}) > 1:
                raise ValueError(f"{given}; expected leading axes that broadcast")
            leading.append(known.pop() if known else None if None in sizes else 1)
        return (*leading[::-1], parities, (degree + 1) ** 2, first[-1])

    def _converted(self, arrays: Arrays, plan: Plan) -> Arrays:
        arrays = super()._converted(arrays, plan)
        shapes = [arrays[name].shape[:-3] for name in self._operands]
        if shapes[0] == shapes[1]:
            return arrays
        ones = np.ones((*np.broadcast_shapes(*shapes), 1, 1, 1), plan.working_dtype)
        return arrays | {name: arrays[name] * ones for name in self._operands}

    def _blocks(self, arrays: Arrays) -> tuple[list[Block], int]:
        """Features do not mix, so they can be cut as well as the longest leading axis."""
        *leading, _, components, features = arrays["x2"].shape
        width = max(components * arrays["kernel"].shape[5] ** 2, 32)
        points = math.prod(leading)
        load = width * max(points, arrays["x1"].shape[-2])  # of one feature: W x1, or W itself
        if load * features <= 3 * VALUES_PER_BLOCK or not points:
            return [], 0
        cuts = [[slice(None)] for _ in leading]
        if leading:
            axis = leading.index(max(leading))
            at_most = max(POINTS_PER_BLOCK, VALUES_PER_BLOCK // (width * features))
            cuts[axis] = even_slices(leading[axis], at_most * leading[axis] // points)
            load //= len(cuts[axis])
        at_most = VALUES_PER_BLOCK // load
        if all(len(each) == 1 for each in cuts):
            at_most = min(at_most, -(-features // 2))  # a block for each of two cores
        found: list[Block] = []
        for *rows, columns in itertools.product(*cuts, even_slices(features, at_most)):
            part = (*rows, ..., columns)
            found.append(
                Block(len(found), {"x1": part, "x2": part, "kernel": (..., columns)}, part)
            )
        return found, len(found)

    def _default_steps(self) -> Steps:
        return TENSOR_STEPS

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        kernel = arrays["kernel"]
        coupling = terms_of(layouts_in(kernel.shape), kernel.dtype)
        return tape.forward("tensor", arrays["x1"], arrays["x2"], kernel, coupling)

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        return dict(zip(("x1", "x2", "kernel"), tape.backward("tensor", dy), strict=True))


def _shapes(x1: Any, x2: Any) -> tuple[Shape, ...]:
    if x2 is None:
        x1, x2 = x1 if isinstance(x1, tuple) and len(x1) == 2 and not is_shape(x1) else (x1, x1)
    given = {"x1": x1, "x2": x2}.items()
    return tuple(
        checked_shape(x) if is_shape(x) else real_array(x, name).shape for name, x in given
    )


class IrrepTensorDense(Module):
    """The tensor product of two linear maps of the input: a layer that is quadratic in it.

    Its part `dense` gives 2 * `features` features, and its part `tensor` multiplies their halves.
    The options are those of `IrrepDense` and `IrrepTensor`.
    """

    features: int
    max_degree: int | None = None
    include_pseudotensors: bool = True
    use_bias: bool = True
    _: dataclasses.KW_ONLY
    dtype: Any = None
    param_dtype: Any = FLOAT32
    precision: Any = None
    dense_kernel_init: Initializer = lecun_normal
    dense_bias_init: Initializer = zeros
    tensor_kernel_init: Initializer = tensor_lecun_normal
    dense: IrrepDense = dataclasses.field(default_factory=lambda: IrrepDense(2))
    tensor: IrrepTensor = dataclasses.field(default_factory=IrrepTensor)

    def __call__(self, x: ArrayLike) -> Array:
        both = self.dense(x)
        halves = np.s_[..., : self.features], np.s_[..., self.features :]
        return self.tensor(*(sliced(both, half) for half in halves))

    def _check_options(self) -> None:
        options.check(
            self,
            features=options.positive_integer,
            dtype=options.optional_float_dtype,
            param_dtype=options.float_dtype,
            precision=options.precision,
            dense_kernel_init=options.initializer,
            dense_bias_init=options.initializer,
            tensor_kernel_init=options.initializer,
        )
        shared = {name: getattr(self, name) for name in ("dtype", "param_dtype", "precision")}
        vars(self)["dense"] = dataclasses.replace(
            self.dense,
            features=2 * self.features,
            use_bias=self.use_bias,
            kernel_init=self.dense_kernel_init,
            bias_init=self.dense_bias_init,
            **shared,
        )
        vars(self)["tensor"] = dataclasses.replace(
            self.tensor,
            max_degree=self.max_degree,
            include_pseudotensors=self.include_pseudotensors,
            kernel_init=self.tensor_kernel_init,
            **shared,
        )
