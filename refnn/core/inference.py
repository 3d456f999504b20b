"""Infer sizes by calling a model, so that a composite module needs no shape code.

A private copy of the tree is called on the input. In it, each module draws its missing parameters
when first reached, and refnn's layers return zeros of the right shape instead of computing.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refnn.core import calls, tree
from refnn.core.arrays import Array, Seed, Shape, checked_shape, generator, is_shape, real_array


def initialized(model: tree.Root, x: Any, rng: Seed, kwargs: dict[str, Any]) -> tree.Root:
    copy, _ = _probed(model, x, kwargs, generator(rng))
    return tree.rebuilt(copy)  # which lets each `__post_init__` see its parts complete


def output_shape(model: tree.Node, shape: Sequence[int | None]) -> Shape:
    shape = checked_shape(shape)
    _, outputs = _probed(model, shape, {}, None)
    if unknown := shape.count(None):
        # A slice or a stride can give one size for both 2 and 3. A model may have a longest input.
        larger = tuple(max(64 // unknown, 4) if size is None else size for size in shape)
        with contextlib.suppress(ValueError, IndexError):
            outputs += _probed(model, larger, {}, None)[1]
    axes = zip(*map(np.shape, outputs), strict=True)
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)


def _probed(model: Any, x: Any, kwargs: Any, rng: Any) -> tuple[Any, list[Array]]:
    copy = tree.rebuilt(model)
    for _, part in tree.walk(copy):
        # A parent may use a module without calling it, so what needs no input is drawn now.
        if not any(d.is_needed(part) and d.shapes(part, None) is None for d in part._declared):
            calls.draw(part, None, rng)
    if is_shape(x):
        shapes = dict.fromkeys(
            tuple(n if s is None else s for s in checked_shape(x)) for n in (2, 3)
        )
        inputs: list[Any] = [np.zeros(shape, np.float32) for shape in shapes]
    else:
        inputs = [x if isinstance(x, tuple | Mapping) else real_array(x, "x")]  # or a whole batch
    scope = calls.Scope(copy, kwargs)
    scope.is_probing, scope.rng = True, rng
    token = calls.SCOPE.set(scope)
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
    finally:
        calls.SCOPE.reset(token)
