"""Infer sizes by calling a model, so that a composite module needs no shape code.

A private copy of the tree is called on the input. In it, each module draws its parameters when
first reached, and refnn's layers return zeros of the right shape instead of computing.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refnn.core import tree
from refnn.core.arrays import (
    Array,
    Arrays,
    Seed,
    Shape,
    checked_shape,
    generator,
    is_shape,
    own_parameter,
    read_only,
    real_array,
)

Initializer: TypeAlias = Callable[["np.random.Generator", tuple[int, ...], Any], ArrayLike]
Specs: TypeAlias = dict[str, tuple[Any, Initializer]]  # name -> (shape, initialiser)


@dataclass
class _Probe:
    rng: "np.random.Generator | None"  # None when only shapes matter
    draw_again: bool


def is_probing(module: Any) -> bool:
    return "_probe" in vars(module)


def require_parameters(module: Any, x: Any = None) -> None:
    """Draw the module's parameters if it is being probed; else insist that it has them."""
    probe = vars(module).get("_probe")
    if probe is not None and (probe.draw_again or not module._is_ready()):
        kept = {} if probe.draw_again else module._own()
        module._set_own(drawn(module, getattr(x, "shape", None), probe.rng) | kept)
        probe.draw_again = False
    if not module._is_ready():
        raise ValueError(
            f"this {type(module).__name__} has no parameters yet; call init(x, rng=0) or "
            "with_parameters(...), and use the module that it returns"
        )


def drawn(module: Any, input_shape: Any, rng: "np.random.Generator | None") -> Arrays:
    dtype = getattr(module, "param_dtype", np.dtype(np.float32))
    arrays = {}
    for name, (shape, initializer) in module._specs(input_shape).items():
        if rng is None:
            arrays[name] = read_only(np.zeros(shape, dtype))
            continue
        array = real_array(initializer(rng, tuple(shape), dtype), f"the initial {name}")
        if array.shape != tuple(shape):
            raise ValueError(
                f"the initialiser of {name} gave shape {array.shape}; expected {shape}"
            )
        arrays[name] = own_parameter(array.astype(dtype, copy=False), name)
    return arrays


def initialized(model: tree.Root, x: Any, rng: Seed, kwargs: dict[str, Any]) -> tree.Root:
    again = all(part._is_ready() for _, part in tree.walk(model))
    copy, _ = _probed(model, x, kwargs, generator(rng), again)
    return tree.rebuilt(copy, lambda _, part: vars(part).pop("_probe"))


def output_shape(model: tree.Node, shape: Sequence[int | None]) -> Shape:
    shape = checked_shape(shape)
    _, outputs = _probed(model, shape, {}, None, False)
    if unknown := shape.count(None):
        # A slice or a stride can give one size for both 2 and 3. A model may have a longest input.
        larger = tuple(max(64 // unknown, 4) if size is None else size for size in shape)
        with contextlib.suppress(ValueError, IndexError):
            outputs += _probed(model, larger, {}, None, False)[1]
    axes = zip(*map(np.shape, outputs), strict=True)
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)


def _probed(model: Any, x: Any, kwargs: Any, rng: Any, again: bool) -> tuple[Any, list[Array]]:
    copy = tree.rebuilt(model, lambda _, part: vars(part).update(_probe=_Probe(rng, again)))
    for _, part in tree.walk(copy):
        # Fixed shapes need no input, and a parent may use such a module without calling it.
        if part._has_fixed_shapes():
            require_parameters(part)
    if is_shape(x):
        shapes = dict.fromkeys(
            tuple(n if s is None else s for s in checked_shape(x)) for n in (2, 3)
        )
        inputs: list[Any] = [np.zeros(shape, np.float32) for shape in shapes]
    else:
        inputs = [x if isinstance(x, tuple | Mapping) else real_array(x, "x")]  # or a whole batch
    try:
        with np.errstate(all="ignore"):
            return copy, [copy(each, **kwargs) for each in inputs]
    except (ValueError, IndexError) as error:
        if is_shape(x):
            error.add_note(
                f"The shape {x} was tried as float32 zeros, with each None as 2, then as 3. "
                "If the model needs more, pass init an example."
            )
        raise
