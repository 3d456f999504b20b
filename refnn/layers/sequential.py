"""A stack of layers, each of which is handed the keywords that it takes."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from refnn.core.arrays import Array, Seed, Shape, checked_shape, generator, is_shape
from refnn.core.module import Module


class Sequential(Module):
    """Apply modules and plain functions in turn: `Sequential(a, b)` or `Sequential([a, b])`.

    Parameters are named as in `torch.nn.TransformerEncoder`: "layers.0.", "layers.1.", ...
    """

    layers: tuple[Callable[..., Array], ...]

    def __init__(self, *stacked: Any, layers: Sequence[Callable[..., Array]] = ()) -> None:
        if len(stacked) == 1 and isinstance(stacked[0], list | tuple):
            stacked = tuple(stacked[0])
        vars(self)["layers"] = (*stacked, *layers)
        for position, layer in enumerate(self.layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"layer {position} is {layer!r}; expected a module or a function")

    def __call__(
        self,
        x: ArrayLike,
        src_mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        training: bool = False,
        rng: Seed = None,
        **others: Any,
    ) -> Array:
        given = {"src_mask": src_mask, "src_key_padding_mask": src_key_padding_mask, **others}
        given = {name: value for name, value in given.items() if value is not None}
        if unused := [name for name in given if not _takes(self, name)]:
            raise TypeError(f"{unused[0]} was given, but no layer of this Sequential takes it")
        # One generator for all, or a seed would give every layer the same dropout masks.
        given |= {"training": training, "rng": None if rng is None else generator(rng)}
        y: Any = x
        for layer in self.layers:
            y = layer(y, **{name: value for name, value in given.items() if _takes(layer, name)})
        return y

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    def init(self, x: Any, rng: Seed = None, **kwargs: Any) -> Self:
        if is_shape(x) and x and x[-1] is None and not self.parameters() and not kwargs:
            self.output_shape(x)  # says which layer needs the unknown size
        return super().init(x, rng, **kwargs)

    def output_shape(self, shape: Sequence[int | None]) -> Shape:
        shape = checked_shape(shape)
        for position, layer in enumerate(self.layers):
            module = layer if isinstance(layer, Module) else _Function(layer)
            try:
                shape = module.output_shape(shape)
            except ValueError as error:
                raise ValueError(f"layer {position} of this Sequential: {error}") from None
        return shape


class _Function(Module):
    function: Callable[[Array], Array]

    def __call__(self, x: Array) -> Array:
        return self.function(x)


def _takes(layer: Callable[..., Array], keyword: str) -> bool:
    if isinstance(layer, Sequential):
        return any(_takes(inner, keyword) for inner in layer.layers)
    if isinstance(layer, Module):
        kinds = _parameter_kinds(type(layer).__call__)
        return keyword in kinds or inspect.Parameter.VAR_KEYWORD in kinds.values()
    # A function must name the keyword, as autograd's wrappers all take **kwargs.
    return inspect.isfunction(layer) and keyword in _parameter_kinds(layer)


@functools.lru_cache(maxsize=256)
def _parameter_kinds(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: p.kind for name, p in inspect.signature(function).parameters.items()}
