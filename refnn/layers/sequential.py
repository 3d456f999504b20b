"""A stack of layers, each of which is handed the keywords that it takes."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

from autograd.tracer import getval
from numpy.typing import ArrayLike

from refnn.core import calls
from refnn.core.arrays import Array, Seed, Shape, checked_shape, is_shape
from refnn.core.module import Module


class Sequential(Module):
    """Apply modules and plain functions in turn: `Sequential(a, b)` or `Sequential([a, b])`.

    Parameters are named as in `torch.nn.TransformerEncoder`: "layers.0.", "layers.1.", ...
    """

    layers: Sequence[Callable[..., Array]]

    def __init__(
        self, *stacked: Any, layers: Sequence[Callable[..., Array]] = (), **inherited: Any
    ) -> None:
        super().__init__(**inherited)
        if len(stacked) == 1 and isinstance(stacked[0], list | tuple):
            stacked = tuple(stacked[0])
        vars(self)["layers"] = (*stacked, *layers)

    def _check_options(self) -> None:
        for position, layer in enumerate(self.layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"layer {position} is {layer!r}; expected a module or a function")
            if isinstance(getattr(layer, "func", getattr(layer, "__self__", None)), Module):
                raise TypeError(
                    f"layer {position} wraps a module, which hides its parameters; expected the "
                    "module itself, with its keywords given to this Sequential's call"
                )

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
        if unused := [
            name for name in given if not any(_takes(layer, name) for layer in self._stacked())
        ]:
            raise TypeError(f"{unused[0]} was given, but no layer of this Sequential takes it")
        # One generator for all, or a seed would give every layer the same dropout masks.
        given |= {"training": training, "rng": None if rng is None else calls.stream(rng)}
        unset = {"training": training is False, "rng": rng is None}
        needed = [name for name in given if name != "rng" and not unset.get(name)]
        y: Any = x
        for position, layer in enumerate(self._stacked()):
            names = [name for name in given if _takes(layer, name, named=unset.get(name, False))]
            withheld = [name for name in needed if name not in names]
            with calls.withholding(withheld, f"layer {position} of a {type(self).__name__}"):
                y = layer(y, **{name: given[name] for name in names})
        return y

    def _stacked(self) -> Sequence[Callable[..., Array]]:
        return self.layers

    def _needs(self, keyword: str) -> bool:
        return any(isinstance(layer, Module) and layer._needs(keyword) for layer in self._stacked())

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
        for position, layer in enumerate(self._stacked()):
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


def _takes(layer: Callable[..., Array], keyword: str, named: bool = False) -> bool:
    """With `named`, a module's **kwargs do not count."""
    layer = getval(layer)  # its signature needs no tracing
    if isinstance(layer, Sequential) and type(layer).__call__ is Sequential.__call__:
        return any(_takes(inner, keyword, named) for inner in layer._stacked())
    if isinstance(layer, functools.partial):
        return keyword not in layer.keywords and _takes(layer.func, keyword, named)
    function = (
        getattr(layer, "__func__", layer) if inspect.isroutine(layer) else type(layer).__call__
    )
    kinds = _parameter_kinds(function) if inspect.isfunction(function) else {}
    # A function must name the keyword, as autograd's wrappers all take **kwargs.
    takes_any = isinstance(layer, Module) and inspect.Parameter.VAR_KEYWORD in kinds.values()
    return keyword in kinds or (takes_any and not named)


@functools.lru_cache(maxsize=256)
def _parameter_kinds(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: p.kind for name, p in inspect.signature(function).parameters.items()}
