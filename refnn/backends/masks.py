"""refnn's masks in the form that attention kernels take: (batch, head, query, key)."""

import functools
from collections.abc import Sequence

import numpy as np

from refnn.conformance.case import additive, causal_mask
from refnn.core.arrays import Array


def four_dimensional(
    length: int,
    nhead: int,
    is_causal: bool = False,
    src_mask: Array | None = None,
    src_key_padding_mask: Array | None = None,
) -> list[Array]:
    """The masks that apply, each with four axes that broadcast. True still blocks."""
    masks = []
    if is_causal:
        masks.append(causal_mask(length)[None, None])
    if src_mask is not None:
        leading = (len(src_mask) // nhead, nhead) if src_mask.ndim == 3 else (1, 1)
        masks.append(src_mask.reshape(*leading, length, length))
    if src_key_padding_mask is not None:
        masks.append(src_key_padding_mask[:, None, None])
    return masks


def merged(masks: Sequence[Array]) -> Array:
    """One mask for all: boolean if every one is, and otherwise their sum, with −∞ for True."""
    floats = [mask for mask in masks if mask.dtype != bool]
    if not floats:
        return functools.reduce(np.logical_or, masks)
    with np.errstate(over="ignore"):  # two lowest numbers add up to −∞
        return functools.reduce(np.add, [additive(m, np.result_type(*floats)) for m in masks])
