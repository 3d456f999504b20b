"""A module with a hand-written backward pass: dtypes, and one kernel behind three ways to call."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from autograd.tracer import box_types
from numpy.typing import ArrayLike

from refnn.core import calls, tree
from refnn.core.arrays import (
    Array,
    Arrays,
    Seed,
    Shape,
    checked_dy,
    checked_shape,
    generator,
    is_float,
    is_shape,
    real_array,
)
from refnn.core.module import Module
from refnn.core.pairs import call_pair
from refnn.execution.blocks import (
    Block,
    Blocked,
    blocked_backward,
    blocked_forward,
    keep_freed_memory,
)
from refnn.execution.threads import cores_for, gated
from refnn.execution.tracing import cast, empty, is_traced, summed_to
from refnn.kernels.dropout import NO_DROP, Drop
from refnn.kernels.steps import Step, Steps, Tape
from refnn.layers import options

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
DType = np.dtype[Any]


class Saved(NamedTuple):
    """What `forward` hands to `backward`."""

    module: "Layer"
    job: Blocked | None
    kernel: Any  # what the kernel saved, or a list with each block's
    tasks: int | None  # how many threads it could fill; None if it runs a user's code
    output_shape: tuple[int, ...]
    inputs: Arrays
    dtype: DType
    working_dtype: DType


class Plan(NamedTuple):
    """What the dtypes of a layer's inputs decide."""

    dtype: DType
    working_dtype: DType
    converts: bool  # whether any parameter is in another dtype
    steps: Steps
    is_custom: bool  # whether it runs a user's code


@functools.cache
def promoted(default: DType, *dtypes: DType) -> DType:
    floats = {dtype for dtype in dtypes if is_float(dtype)} or {default}
    if len(floats) == 1:
        return floats.pop()
    return FLOAT64 if FLOAT64 in floats else FLOAT32  # float32 holds both half types


class Layer(Module):
    """A module whose kernel is a chain of steps. Autograd uses the chain's own backward pass.

    A subclass declares its parameters as any module does, and gives `_default_steps`, `_chain` and
    `_chain_backward`.
    """

    _: dataclasses.KW_ONLY
    dtype: Any = None
    param_dtype: Any = FLOAT32
    _steps: Steps | None = dataclasses.field(default=None, repr=False)  # the replaced ones
    _local: bool = dataclasses.field(default=True, repr=False)  # whether they allow blocks
    _operands: ClassVar[tuple[str, ...]] = ("x",)  # the inputs that `backward` has gradients for

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        if "__call__" in vars(cls) and "forward" not in vars(cls):  # the chain is not all it does
            cls.forward, cls.backward = Module.forward, Module.backward
            cls.init, cls.output_shape = Module.init, Module.output_shape
        super().__init_subclass__(**kwargs)

    def __call__(self, x: ArrayLike) -> Array:
        return self._call(self._inputs(x))

    def forward(self, x: ArrayLike) -> tuple[Array, Saved]:
        """The output, and what `backward` needs."""
        return self._run({**self._inputs(x), **self._own})

    def backward(self, saved: Saved, dy: ArrayLike) -> tuple[Any, ...]:
        """The gradients of the input and of the parameters, given that of the output."""
        self._require_saved(saved, Saved)
        dy = checked_dy(dy, saved.output_shape)
        grads = self._pull(saved, dy, [*self._operands, *self._trainable()])
        dx = [g * 1 if g is dy else g for g in map(grads.pop, self._operands)]
        if self._frozen:
            grads = {n: grads.get(n, np.zeros(p.shape, p.dtype)) for n, p in self._own.items()}
        return *dx, grads

    def init(self, x: Any, rng: Seed = None, **kwargs: Any) -> Self:
        """The layer with its missing parameters drawn, for `x`: an array, or a shape with None."""
        inspect.signature(self.__call__).bind(x, **kwargs)  # refuses a misspelt keyword
        shape = checked_shape(x) if is_shape(x) else real_array(x, "x").shape
        self._output_shape(shape)
        calls.draw(copy := tree.rebuilt(self), shape, generator(rng))
        return copy

    def output_shape(self, shape: Sequence[int | None]) -> Shape:
        """Check an input's shape, where None is an unknown size, and return the output's."""
        return self._output_shape(checked_shape(shape))

    @property
    def steps(self) -> Steps:
        """The named forward/backward pairs that the layer chains together."""
        return {**self._default_steps(), **(self._steps or {})}

    def with_steps(self, steps: Steps, *, local: bool = False) -> Self:
        """A new layer with some of its steps replaced. Each then gets its whole input, once.

        `local=True` promises that the new steps treat every sequence, query and key alike,
        wherever it lies. They may then run on blocks of a large input, which saves memory.
        """
        if unknown := sorted(steps.keys() - self._default_steps().keys()):
            raise ValueError(f"steps has {unknown}; expected names among {list(self.steps)}")
        if odd := [name for name, step in steps.items() if not hasattr(step, "backward")]:
            raise TypeError(f"step {odd[0]!r} is no Step; expected Step(forward, backward)")
        layer = tree.copied(self, self._own, {})
        local = self._local and (local or not steps)
        vars(layer).update(_steps={**(self._steps or {}), **steps}, _local=local)
        return layer

    # What a subclass gives.

    def _check_options(self) -> None:
        options.check(self, dtype=options.optional_float_dtype, param_dtype=options.float_dtype)

    def _output_shape(self, shape: Shape) -> Shape:
        """Refuse an input's shape, or return the output's."""
        return shape

    def _default_steps(self) -> Steps:
        raise NotImplementedError

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        """The kernel. `arrays` holds "x", the parameters and any masks, in the working dtype."""
        raise NotImplementedError

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        raise NotImplementedError

    def _blocks(self, arrays: Arrays) -> tuple[list[Block], int]:
        """The blocks of a large input, and how many threads it can fill."""
        return [], 0

    def _custom_steps(self) -> Collection[str]:
        """The names of the steps that are not refnn's own."""
        return self._steps or ()

    def _allows_blocks(self) -> bool:
        return self._local

    # One way through the kernel, for a call, for `forward` and for autograd.

    def _inputs(self, *operands: ArrayLike) -> Arrays:
        inputs = dict(zip(self._operands, map(real_array, operands, self._operands), strict=True))
        if (shape := self._shape_of((), inputs)) != self._fits:
            calls.prepare(self, shape)
        return inputs

    def _call(self, inputs: Arrays, drop: Drop = NO_DROP) -> Array:
        own = self._own
        if type(own) is not dict or not box_types.isdisjoint(
            map(type, (arrays := inputs | own).values())
        ):
            return call_pair(lambda arrays: self._run(arrays, drop), self._pull, inputs, own)
        if calls.is_probing():
            shape: Any = self._output_shape(self._shape_of((), inputs))
            return np.zeros(shape, self._dtypes(inputs)[0])
        return self._run(arrays, drop, keep=False)[0]

    def _dtypes(self, inputs: Arrays) -> tuple[DType, DType]:
        """The dtype of the result, and the dtype to compute in."""
        dtype = self.dtype
        if dtype is None:
            arrays = *map(inputs.__getitem__, self._operands), *self._arrays.values()
            dtype = promoted(self.param_dtype, *[x.dtype for x in arrays])
        is_wide = dtype == FLOAT64 or vars(self).get("precision") == "highest"
        return dtype, (FLOAT64 if is_wide else FLOAT32)

    def _plan(self, inputs: Arrays, keep: bool) -> Plan:
        key = keep, *[inputs[name].dtype for name in self._operands]
        if (plan := self._plans.get(key)) is None:
            keep_freed_memory()
            dtype, working = self._dtypes(inputs)
            converts = any(not x.dtype is dtype is working for x in self._arrays.values())
            steps, is_custom = self._running_steps(keep), bool(self._custom_steps())
            plan = self._plans[key] = Plan(dtype, working, converts, steps, is_custom)
        return plan

    def _converted(self, arrays: Arrays, plan: Plan) -> Arrays:
        """Round the input and the parameters to the result's dtype, and hold them in the other."""
        converted, dtype, working = dict(arrays), plan.dtype, plan.working_dtype
        for name in (*self._operands, *self._own) if plan.converts else self._operands:
            rounded = cast(arrays[name], dtype)
            converted[name] = rounded if working is dtype else cast(rounded, working)
        return converted

    def _running_steps(self, keep: bool) -> dict[str, Step]:
        steps, custom = dict(self.steps), self._custom_steps()
        return {n: s if n in custom else gated(s) for n, s in steps.items()} if custom else steps

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        return self._chain(tape, arrays, drop), tape

    def _backward(self, saved: Any, dy: Array) -> Arrays:
        return self._chain_backward(saved, dy)

    @np.errstate(all="ignore")  # as in the frameworks, NaN and ∞ just propagate
    def _run(self, inputs: Arrays, drop: Drop = NO_DROP, keep: bool = True) -> tuple[Array, Saved]:
        dtype, working, _, steps, is_custom = plan = self._plan(inputs, keep)
        blocks, count = self._blocks(arrays := self._converted(inputs, plan))
        if count and any(type(x) is not np.ndarray for x in arrays.values()):  # traced or watched
            count = 0
        tasks = None if is_custom else count

        def forward(arrays: Arrays, number: int) -> tuple[Array, Any]:
            return self._forward(Tape(steps, keep), arrays, drop.fork(number))

        job = Blocked(forward, arrays, blocks) if blocks and self._allows_blocks() else None
        with _cores(tasks):
            if job is None:
                y, saved = forward(arrays, 0)
            else:
                shape: Any = self._output_shape(self._shape_of((), arrays))
                y, saved = empty(shape, arrays[self._operands[0]]), [None] * len(blocks)
                if not (keep and "_only_gradients" in vars(self)):  # then `_pull` runs each block
                    y, saved = blocked_forward(job, y, keep)
        y = y if working is dtype else cast(y, dtype)
        y = y * 1 if y is inputs[self._operands[0]] else y  # a caller may change a result in place
        return y, Saved(self, job, saved, tasks, y.shape, inputs, dtype, working)

    @np.errstate(all="ignore")
    def _pull(self, saved: Saved, dy: Array, wanted: Collection[str]) -> Arrays:
        dy = cast(dy, saved.working_dtype)
        with _cores(saved.tasks and (0 if is_traced(dy) else saved.tasks)):
            if saved.job is None:
                found = self._backward(saved.kernel, dy)
            else:
                found = blocked_backward(saved.job, saved.kernel, dy, self._backward)
        grads = {}
        for name in wanted:
            given, gradient = saved.inputs[name], found.get(name)
            dtype = saved.dtype if given.dtype.kind in "biu" else given.dtype
            if gradient is None:  # a subclass's parameter, which the chain does not read
                gradient = np.zeros(given.shape, dtype)
            gradient = summed_to(gradient, given.shape)
            grads[name] = gradient if gradient.dtype is dtype else cast(gradient, dtype)
        return grads


def _cores(tasks: int | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if tasks is None else cores_for(tasks)


def checked_width(shape: Shape, fitting: Shape | None) -> int:
    """The size of the last axis, which must be known, and that of any `fitting` shape."""
    if not shape or not shape[-1]:
        raise ValueError(f"x has shape {shape}; expected a last axis of known size, at least 1")
    if fitting and fitting[-1] != shape[-1]:
        raise ValueError(
            f"x has shape {shape}, so {shape[-1]} features; the parameters are for {fitting[-1]}"
        )
    return shape[-1]


def dropout_for(rate: float, training: bool, rng: Seed) -> Drop:
    if not options.flag("training", training) or rate == 0:
        return NO_DROP
    if rng is None:
        raise ValueError(
            f"rng is None, but training=True with dropout {rate} needs random numbers; "
            "pass a seed or a numpy.random.Generator"
        )
    return Drop(rate, tuple(calls.stream(rng).integers(2**32, size=4).tolist()))
