"""refnn's masks in the form that attention kernels take: (batch, head, query, key)."""

import functools
from collections.abc import Sequence

import numpy as np

from refnn.conformance.cases.case import Case, additive, causal_mask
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


def attention_mask(case: Case, as_float: bool = False) -> Array | None:
    """One mask of 4 axes for all that an attention case hides, or None. True still blocks."""
    masks = [] if case.mask is None else [case.mask]
    shape = (1, 1, case.q.shape[2], case.k.shape[2])
    for mask in case.target.additive_masks(case.but(mask=None)).values():  # type: ignore[attr-defined]
        masks.append(np.broadcast_to(mask < 0, np.broadcast_shapes(mask.shape, shape)))
    if not masks:
        return None
    return additive(merged(masks), np.float64) if as_float else merged(masks)
