"""What self-attention and the encoder layer share: masks, dropout, and a batch of sequences."""

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array, Arrays, Seed, Shape
from refnn.kernels.attention import ATTENTION
from refnn.kernels.dropout import NO_DROP, Drop
from refnn.kernels.padding import forward_past_padding
from refnn.kernels.sequences import sequences_backward, sequences_forward
from refnn.kernels.steps import Tape, recording
from refnn.kernels.traceable import is_traced
from refnn.layers.layer import Layer, Saved, checked_width, dropout_for
from refnn.layers.masks import additive_masks


class SequenceLayer(Layer):
    """A layer from (batch, sequence, feature) to the same shape, with attention inside.

    A subclass has the options `nhead`, `dropout` and `is_causal`, and gives `_chain` and
    `_chain_backward`.
    """

    _IN_PROJ: ClassVar[str]  # the name of the (3 D, D) weight

    def __call__(
        self,
        x: ArrayLike,
        src_mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        training: bool = False,
        rng: Seed = None,
    ) -> Array:
        """Apply the layer to `x` of shape (batch, sequence, feature).

        In both masks True blocks, and floats are added to the scaled scores. `src_mask` is
        (sequence, sequence) or (batch * nhead, sequence, sequence); `src_key_padding_mask` is
        (batch, sequence). Dropout runs only with `training=True`, and draws from `rng`.
        """
        arrays = self._masked_inputs(x, src_mask, src_key_padding_mask)
        return self._call(arrays, dropout_for(self.dropout, training, rng))

    def forward(
        self,
        x: ArrayLike,
        src_mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        training: bool = False,
        rng: Seed = None,
    ) -> tuple[Array, Saved]:
        """Like a call, but also returns what `backward` needs."""
        arrays = self._masked_inputs(x, src_mask, src_key_padding_mask)
        return self._run(arrays, dropout_for(self.dropout, training, rng))

    def intermediates(
        self,
        x: ArrayLike,
        src_mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
    ) -> Arrays:
        """The output of each step in the order that they run, with dropout off.

        "scores", "mask" and "softmax" are (batch, nhead, sequence, sequence), held whole.
        """
        arrays = self._masked_inputs(x, src_mask, src_key_padding_mask)
        outputs: Arrays = {}
        tape = Tape(recording({**self.steps, "attention": ATTENTION}, outputs), keep=False)
        with np.errstate(all="ignore"):
            forward_past_padding(
                lambda inputs: (self._chain(tape, inputs, NO_DROP), None),
                self._converted(arrays, *self._dtypes(arrays["x"])),
            )
        return {name: y for name, y in outputs.items() if "dropout" not in name and name != "mix"}

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        raise NotImplementedError

    def _chain_backward(self, tape: Tape, dy: Array, wanted: Collection[str]) -> Arrays:
        raise NotImplementedError

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        threads = self._may_use_threads() and not any(map(is_traced, arrays.values()))
        return sequences_forward(self._chain, tape, arrays, drop, threads)

    def _may_use_threads(self) -> bool:
        return self._steps is None

    def _backward(self, saved: Any, dy: Array, wanted: Collection[str]) -> Arrays:
        return sequences_backward(lambda tape, d: self._chain_backward(tape, d, wanted), saved, dy)

    def _masked_inputs(self, x: ArrayLike, src_mask: Any, src_key_padding_mask: Any) -> Arrays:
        arrays = self._inputs(x)
        if self.is_causal or src_mask is not None or src_key_padding_mask is not None:
            batch, length, _ = arrays["x"].shape
            arrays |= additive_masks(
                (batch, self.nhead, length),
                self._dtypes(arrays["x"])[1],
                self.is_causal,
                src_mask,
                src_key_padding_mask,
            )
        return arrays

    def _output_shape(self, shape: Shape) -> Shape:
        if len(shape) != 3:
            raise ValueError(
                f"x has shape {shape}; expected 3 axes, (batch, sequence, feature)"
                + ("; for one sequence, pass x[None]" if len(shape) == 2 else "")
            )
        weight = self._weights.get(self._IN_PROJ)
        self._check_heads(checked_width(shape, None if weight is None else weight.shape[1]))
        return shape

    def _best_fit(self, given: Arrays) -> Any:
        shapes = super()._best_fit(given)
        if self._IN_PROJ in given and given[self._IN_PROJ].shape == shapes[self._IN_PROJ]:
            self._check_heads(given[self._IN_PROJ].shape[1])
        return shapes

    def _check_heads(self, width: int) -> None:
        if width % self.nhead:
            divisors = [n for n in range(1, width + 1) if width % n == 0]
            nearest = sorted(sorted(divisors, key=lambda n: abs(n - self.nhead))[:2])
            raise ValueError(
                f"nhead is {self.nhead}, which does not divide the {width} features; expected a "
                f"divisor, such as {' or '.join(map(str, nearest))}"
            )
