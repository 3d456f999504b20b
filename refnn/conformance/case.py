"""A case: everything that a backend needs to compute one result."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from refnn.conformance.formats import Format, format_of
from refnn.core.arrays import Array, Arrays

MASK_NAMES = ("src_mask", "src_key_padding_mask")
# A float mask blocks at or below this: −∞ and the lowest finite number of every format.
BLOCKING = float(np.finfo(np.float16).min)


@dataclass(frozen=True)
class EncoderConfig:
    """The options of `refnn.TransformerEncoderLayer`."""

    nhead: int
    dim_feedforward: int
    dropout: float = 0.0
    activation: Any = "relu"
    layer_norm_eps: float = 1e-5
    norm_first: bool = False
    bias: bool = True
    is_causal: bool = False
    norm_scale: bool = False


@dataclass(frozen=True)
class DenseConfig:
    """The options of `refnn.IrrepDense`."""

    features: int
    use_bias: bool = True
    precision: str | None = None


CONFIGS: dict[str, Any] = {"encoder": EncoderConfig, "dense": DenseConfig}


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs, parameters and options. Every value is exact in `dtype`.

    `dy` is the output's gradient, for a backward pass. `seed` feeds the random choices that a
    property makes about the case, and the judge's noise.
    """

    dtype: str
    config: Any
    x: Array
    params: Arrays
    src_mask: Array | None = None
    src_key_padding_mask: Array | None = None
    dy: Array | None = None
    seed: int = 0

    @property
    def layer(self) -> str:
        """Either "encoder" or "dense"."""
        return "dense" if isinstance(self.config, DenseConfig) else "encoder"

    @property
    def format(self) -> Format:
        return format_of(self.dtype)

    @property
    def output_shape(self) -> tuple[int, ...]:
        shape = self.x.shape
        return (*shape[:-1], self.config.features) if self.layer == "dense" else shape

    @property
    def masks(self) -> Arrays:
        """The masks that are present, as keywords for a layer."""
        return {name: mask for name in MASK_NAMES if (mask := getattr(self, name)) is not None}

    @property
    def arrays(self) -> Arrays:
        """Every array, under the name that it has in a case file."""
        gradient = {} if self.dy is None else {"dy": self.dy}
        params = {f"params.{name}": value for name, value in self.params.items()}
        return {"x": self.x, **params, **self.masks, **gradient}

    def but(self, **changes: Any) -> Self:
        """A copy with some fields, or some options of `config`, replaced."""
        options = {name: changes.pop(name) for name in vars(self.config) if name in changes}
        config = dataclasses.replace(self.config, **options)
        return dataclasses.replace(self, config=config, **changes)

    def mapped(self, function: Callable[[Array], Array]) -> Self:
        """A copy with `function` applied to every array."""
        present = [name for name in ("x", "dy", *MASK_NAMES) if getattr(self, name) is not None]
        return self.but(
            params={name: function(value) for name, value in self.params.items()},
            **{name: function(getattr(self, name)) for name in present},
        )

    def padded(self) -> Array:
        """(batch, sequence), True at padded positions."""
        mask = self.src_key_padding_mask
        return np.zeros(self.x.shape[:2], bool) if mask is None else blocks(mask)

    def blocked(self) -> Array:
        """(batch, head, query, key), True where any mask hides the key from the query."""
        batch, length, _ = self.x.shape
        hidden = self.padded()[:, None, None]
        if self.config.is_causal:
            hidden = hidden | causal_mask(length)
        if self.src_mask is not None:
            hidden = hidden | blocks(self.per_head(self.src_mask))
        return np.broadcast_to(hidden, (batch, self.config.nhead, length, length))

    def keyless(self) -> Array:
        """(batch, query), True where some head leaves the query no key."""
        return np.asarray(np.any(self.blocked().all(-1), axis=1))

    def per_head(self, src_mask: Array) -> Array:
        """A 2-D or 3-D mask as (batch, head, query, key)."""
        batch, length, _ = self.x.shape
        shape = (batch, self.config.nhead, length, length)
        return src_mask.reshape(shape) if src_mask.ndim == 3 else np.broadcast_to(src_mask, shape)

    def core_rows(self) -> Array:
        """The output rows that the specs define: not padded, and with a key in every head."""
        if self.layer == "dense":
            return np.ones(self.x.shape[:-1], bool)
        if self.src_mask is None:  # a token that is not padded sees itself
            return ~self.padded()
        return ~self.padded() & ~self.keyless()

    def __repr__(self) -> str:
        shown = {"x": self.x, **self.masks}
        arrays = ", ".join(f"{name}={a.dtype}{list(a.shape)}" for name, a in shown.items())
        return f"Case({self.dtype}, {self.config}, {arrays}, seed={self.seed})"


def blocks(mask: Array) -> Array:
    """Where a boolean or float mask blocks."""
    return mask if mask.dtype == bool else mask <= BLOCKING


def additive(mask: Array, dtype: Any) -> Array:
    """A boolean or float mask as a float one."""
    return (np.where(mask, -np.inf, 0) if mask.dtype == bool else mask).astype(dtype)


def causal_mask(length: int) -> Array:
    return np.triu(np.ones((length, length), bool), 1)
