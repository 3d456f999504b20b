"""A fused attention kernel in Triton, and the ten lines that let refnn check it.

    refnn check triton_attention.py                       # on a GPU
    TRITON_INTERPRET=1 refnn check triton_attention.py --effort 0.1   # on a CPU

Set FAULT=1 to plant a common bug, and see it named.
"""

import os

import torch
import triton
import triton.language as tl

TILE = 32
FAULT = os.environ.get("FAULT") == "1"


@triton.jit
def kernel(
    Q,
    K,
    V,
    Out,
    queries,
    keys,
    scale,
    CAUSAL: tl.constexpr,
    D: tl.constexpr,
    TILE: tl.constexpr,
    FAULT: tl.constexpr,
):
    """One program takes a tile of queries of one head through all the keys."""
    head, rows, d = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, D)
    at_rows = (head * queries + rows[:, None]) * D + d
    q = tl.load(Q + at_rows, rows[:, None] < queries, 0.0)
    peak = tl.full([TILE], -float("inf"), tl.float32)
    total, out = tl.zeros([TILE], tl.float32), tl.zeros([TILE, D], tl.float32)
    for start in range(0, keys, TILE):
        columns = start + tl.arange(0, TILE)
        at_columns = (head * keys + columns[:, None]) * D + d
        k = tl.load(K + at_columns, columns[:, None] < keys, 0.0)
        v = tl.load(V + at_columns, columns[:, None] < keys, 0.0)
        seen = columns[None, :] < keys
        if CAUSAL:
            seen = seen & (columns[None, :] <= rows[:, None])
        scores = tl.where(seen, scale * tl.dot(q, tl.trans(k)), -float("inf"))
        # The online softmax: what was summed under the old peak shrinks to the new one.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        if not FAULT:
            out *= shrink[:, None]
        out += tl.dot(weights.to(v.dtype), v)
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
    tl.store(Out + at_rows, out / total[:, None], rows[:, None] < queries)


def attention(q, k, v, scale, is_causal):
    (batch, heads, queries, d), out = q.shape, torch.empty_like(q)
    grid = triton.cdiv(queries, TILE), batch * heads
    kernel[grid](q, k, v, out, queries, k.shape[2], scale, is_causal, d, TILE, FAULT)
    return out


# The adapter.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
products = "tf32"  # what tl.dot makes of float32
limits = {"head_dim": [16, 64], "value_dim": "head_dim", "groups": 1, "align": "top_left"}
limits |= {"mask": "none", "key_lengths": False, "window": False, "softcap": False}


def attention_forward(case):
    dtype = getattr(torch, case.dtype)
    q, k, v = (torch.tensor(x).to(DEVICE, dtype).contiguous() for x in (case.q, case.k, case.v))
    return attention(q, k, v, case.config.scale, case.config.is_causal)
