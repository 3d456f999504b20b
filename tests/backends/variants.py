"""PyTorch's fast path, called in ways that each isolate one of its behaviours."""

from typing import ClassVar

from refnn.backends.torch import TorchFastPath


class BooleanMasks(TorchFastPath):
    """Without float masks, whose fault would cover the others."""

    limits: ClassVar = TorchFastPath.limits | {"src_mask": ("none", "bool_2d", "bool_3d")}


class TanhGelu(BooleanMasks):
    limits: ClassVar = BooleanMasks.limits | {"activation": "gelu_tanh"}


class CausalFlagAlone(BooleanMasks):
    """`is_causal=True` with no `src_mask`, on which the training path raises."""

    def _prepared(self, case):
        module, call, x = super()._prepared(case.but(is_causal=False))
        return module, lambda x: call(x, is_causal=case.config.is_causal), x
