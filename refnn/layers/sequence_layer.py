"""What self-attention and the encoder layer share: masks, dropout, and a batch of sequences."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array, Arrays, Seed, Shape
from refnn.execution.attention import SCORES_PER_BLOCK, executed_attention
from refnn.execution.blocks import Block, batch_blocks
from refnn.execution.padding import forward_past_padding
from refnn.execution.tracing import replace
from refnn.kernels.attention import ATTENTION_STEPS
from refnn.kernels.dropout import NO_DROP, Drop
from refnn.kernels.steps import Step, Tape, recording
from refnn.layers import options
from refnn.layers.layer import Layer, Saved, checked_width, dropout_for
from refnn.layers.masks import additive_masks
from refnn.layers.parts import commonest_width

VALUES_PER_BLOCK = 2**15  # of x; the widest intermediate is several times that
FEWEST_TOKENS = 512  # below this, reading the weights again costs more than the cache saves


class SequenceLayer(Layer):
    """A layer from (batch, sequence, feature) to the same shape, with attention inside.

    A subclass has the options `nhead`, `dropout` and `is_causal`.
    """

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...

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
        arrays = {**self._masked_inputs(x, src_mask, src_key_padding_mask), **self._own}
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
        arrays = {**self._masked_inputs(x, src_mask, src_key_padding_mask), **self._own}
        outputs: Arrays = {}
        steps = self._running_steps(keep=False, in_blocks=False)
        with np.errstate(all="ignore"):
            arrays = self._converted(arrays, self._plan(arrays, keep=False))
            self._forward(Tape(recording(steps, outputs), keep=False), arrays, NO_DROP)
        return {name: y for name, y in outputs.items() if "dropout" not in name and name != "mix"}

    def _check_options(self) -> None:
        options.check(
            self,
            nhead=options.positive_integer,
            dropout=options.probability,
            is_causal=options.flag,
        )
        super()._check_options()

    def _needs(self, keyword: str) -> bool:
        return super()._needs(keyword) and (keyword != "training" or self.dropout > 0)

    def _running_steps(self, keep: bool, in_blocks: bool = True) -> dict[str, Step]:
        steps, replaced = super()._running_steps(keep), self._steps or {}
        if "attention" not in replaced:
            in_blocks &= self._local or ATTENTION_STEPS.keys().isdisjoint(replaced)
            steps["attention"] = executed_attention(in_blocks, keep)
        return steps

    def _blocks(self, arrays: Arrays) -> tuple[list[Block], int]:
        batch, length, width = arrays["x"].shape
        if batch * length <= FEWEST_TOKENS > length:
            return [], 0
        masks = [n for n, mask in arrays.items() if n.endswith("_mask") and len(mask) > 1]
        at_most = max(FEWEST_TOKENS, VALUES_PER_BLOCK // width) // max(length, 1)
        blocks = batch_blocks(batch, at_most, masks)
        # Where attention is most of the work, its own blocks keep the cores busy.
        is_long = length >= max(FEWEST_TOKENS, 2 * width)
        return blocks, max(len(blocks), length * length // SCORES_PER_BLOCK * 4 if is_long else 0)

    def _forward(self, tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
        y, swapped = forward_past_padding(lambda inputs: self._chain(tape, inputs, drop), arrays)
        return y, (tape, swapped)

    def _backward(self, saved: Any, dy: Array) -> Arrays:
        tape, swapped = saved
        grads = self._chain_backward(tape, dy)
        return grads if swapped is None else grads | {"x": replace(grads["x"], swapped)}

    def _masked_inputs(self, x: ArrayLike, src_mask: Any, src_key_padding_mask: Any) -> Arrays:
        arrays = self._inputs(x)
        if self.is_causal or src_mask is not None or src_key_padding_mask is not None:
            batch, length, _ = arrays["x"].shape
            arrays |= additive_masks(
                (batch, self.nhead, length),
                self._dtypes(arrays)[1],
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
        self._check_heads(checked_width(shape, self._input_shape(self._arrays)))
        return shape

    def _input_shape(self, parameters: Arrays) -> Any:
        shape = commonest_width({n: x for n, x in parameters.items() if n.endswith("weight")})
        if shape:
            self._check_heads(shape[0])
        return shape

    def _check_heads(self, width: int) -> None:
        if width % self.nhead:
            divisors = [n for n in range(1, width + 1) if width % n == 0]
            nearest = sorted(sorted(divisors, key=lambda n: abs(n - self.nhead))[:2])
            raise ValueError(
                f"nhead is {self.nhead}, which does not divide the {width} features; expected a "
                f"divisor, such as {' or '.join(map(str, nearest))}"
            )
