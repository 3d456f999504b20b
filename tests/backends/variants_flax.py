"""Flax, called in a way that isolates one of its behaviours."""

from typing import ClassVar

from refnn.backends.flax import Flax


class LongFloat16(Flax):
    """Flax's own float16 softmax, at one length: JAX compiles for each."""

    limits: ClassVar = Flax.limits | {"length": 515, "batch": 1, "nhead": 2}

    def __init__(self):
        super().__init__(float16_softmax=True)
