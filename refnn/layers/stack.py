"""A stack of encoder layers with a final norm, which pre-norm models need."""

from collections.abc import Callable, Sequence
from typing import Any

from refnn.core import tree
from refnn.core.arrays import Array
from refnn.core.module import Module
from refnn.layers.sequential import Sequential


class TransformerEncoder(Sequential):
    """`layers` in turn, then `norm` if given: `TransformerEncoder([layer] * 6, LayerNorm())`.

    Each position in the list has parameters of its own. Their names are those of
    `torch.nn.TransformerEncoder`: "layers.0.", "layers.1.", ... and "norm.".
    """

    norm: Module | None = None

    def _check_options(self) -> None:
        if not isinstance(self.layers, list | tuple):
            got = type(self.layers).__name__
            raise TypeError(f"layers is a {got}; expected a list, such as [layer] * 6")
        if not isinstance(self.norm, Module | None):
            raise TypeError(
                f"norm is {self.norm!r}; expected a module such as LayerNorm(), or None"
            )
        super()._check_options()
        if len(set(map(id, self.layers))) < len(self.layers):  # as PyTorch clones its layer
            copies = (tree.rebuilt(x) if isinstance(x, Module) else x for x in self.layers)
            vars(self)["layers"] = tuple(copies)

    def _stacked(self) -> Sequence[Callable[..., Array]]:
        return self.layers if self.norm is None else (*self.layers, self.norm)

    def __getitem__(self, index: int | slice) -> Any:
        """A slice that has the last layer has the norm too."""
        if isinstance(index, slice) and len(self) - 1 in range(len(self))[index]:
            return TransformerEncoder(self.layers[index], self.norm)
        return super().__getitem__(index)
