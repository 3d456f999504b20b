"""`refnn.attention` against its definition in 50-digit arithmetic, and against PyTorch."""

import autograd
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings

import refnn
from refnn.conformance import TARGETS

mp = mpmath.MPContext()
mp.dps = 50
SMALL = {name: range(1, 6) for name in ("queries", "keys", "head_dim", "value_dim")} | {
    "batch": [1, 2]
}
cases = TARGETS["attention"].cases("float64", SMALL, "plain")


def attend(case, q, k, v, mask):
    options = {
        n: getattr(case.config, n) for n in ("scale", "is_causal", "align", "window", "softcap")
    }
    return refnn.attention(q, k, v, mask, key_lengths=case.key_lengths, **options)


def bias_of(case):
    """(batch, head, query, key), with −∞ where the query does not see the key."""
    config, (batch, heads, queries, _), keys = case.config, case.q.shape, case.k.shape[2]
    bias = np.zeros((batch, heads, queries, keys))
    if case.mask is not None:
        bias += np.where(case.mask, -np.inf, 0) if case.mask.dtype == bool else case.mask
    for b, i, j in np.ndindex(batch, queries, keys):
        n = keys if case.key_lengths is None else case.key_lengths[b]
        p = i + n - queries if config.align == "bottom_right" else i
        left, right = config.window or (np.inf, np.inf)
        if j >= n or (config.is_causal and j > p) or not p - left <= j <= p + right:
            bias[b, :, i, j] = -np.inf
    return bias


@settings(max_examples=60)
@given(cases)
def test_the_definition(case):
    y, bias, cap = (
        attend(case, case.q, case.k, case.v, case.mask),
        bias_of(case),
        case.config.softcap,
    )
    for b, h, i in np.ndindex(y.shape[:3]):
        group, weights = h // (case.q.shape[1] // case.k.shape[1]), {}
        for j in np.flatnonzero(bias[b, h, i] > -np.inf):
            score = case.config.scale * mp.fdot(case.q[b, h, i], case.k[b, group, j])
            weights[j] = mp.exp((cap * mp.tanh(score / cap) if cap else score) + bias[b, h, i, j])
        if weights and bias[b, h, i].max() < -1e300:
            continue  # the lowest number swallows the scores in float64
        total = sum(weights.values()) or 1
        expected = [
            float(sum(w * column[j] for j, w in weights.items()) / total)
            for column in case.v[b, group].T
        ]
        np.testing.assert_allclose(y[b, h, i], expected, rtol=0, atol=1e-13)


@settings(max_examples=60, deadline=None)
@given(TARGETS["attention"].cases("float64", SMALL | {"softcap": False}, "plain"))
def test_outputs_and_gradients_equal_pytorchs(case):
    torch = pytest.importorskip("torch")
    arrays = case.q, case.k, case.v, bias_of(case)
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *tensors, scale=case.config.scale, enable_gqa=True
    )
    pullback, y = autograd.make_vjp(attend, (1, 2, 3, 4))(case, *arrays)
    expected = theirs, *torch.autograd.grad(theirs, tensors, torch.tensor(case.dy))
    for got, want in zip((y, *pullback(case.dy)), expected, strict=True):
        np.testing.assert_allclose(got, want.detach(), rtol=0, atol=1e-12)


def test_an_alignment_is_asked_for_only_where_it_matters():
    q, k = np.ones((1, 1, 2, 3)), np.ones((1, 1, 4, 3))
    refnn.attention(k, k, k, is_causal=True)
    with pytest.raises(ValueError, match="align is None"):
        refnn.attention(q, k, k, is_causal=True)
