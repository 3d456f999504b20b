"""The forward passes against the formulas, written out again in 50-digit arithmetic."""

import mpmath
import numpy as np
from hypothesis import given, settings

from tests.layers.helpers import PADDING, assert_close, dense_cases, encoder_cases, silu

mp = mpmath.MPContext()
mp.dps = 50
exact = np.frompyfunc(mp.mpf, 1, 1)
ACTIVATIONS = {
    "relu": lambda x: max(x, 0),
    "gelu": lambda x: x * mp.ncdf(x),
    "gelu_tanh": lambda x: (
        x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))
    ),
    silu: lambda x: x / (1 + mp.exp(-x)),
}


def encoder(case, b):
    """The output for sequence b."""
    layer, (length, width) = case.layer, case.x[b].shape
    p = {name: exact(array) for name, array in layer.parameters().items()}
    size = width // layer.nhead

    def linear(name, x):
        return x @ p[name + "weight"].T + p.get(name + "bias", 0)

    def norm(name, x):
        centered = x - x.sum(1, keepdims=True) / width
        std = [[mp.sqrt(row @ row / width + layer.layer_norm_eps)] for row in centered]
        return centered / np.array(std) * p.get(name + "weight", 1) + p.get(name + "bias", 0)

    def added(h, i, j):
        entries = [np.bool_(layer.is_causal and j > i)]
        if (mask := case.keywords.get("src_mask")) is not None:
            entries.append(mask[i, j] if mask.ndim == 2 else mask[b * layer.nhead + h, i, j])
        if PADDING in case.keywords:
            entries.append(case.keywords[PADDING][b, j])
        return sum((-mp.inf if e else 0) if e.dtype == bool else mp.mpf(e) for e in entries)

    def attention(x):
        q, k, v = np.split(linear("self_attn.in_proj_", x), 3, axis=1)
        out = np.zeros((length, width), object)
        for h, i in np.ndindex(layer.nhead, length):
            head = slice(h * size, (h + 1) * size)
            scores = k[:, head] @ q[i, head] / mp.sqrt(size)
            weights = np.array([mp.exp(s + added(h, i, j)) for j, s in enumerate(scores)])
            out[i, head] = weights @ v[:, head] / (weights.sum() or 1)
        return linear("self_attn.out_proj.", out)

    def feed_forward(x):
        activation = np.frompyfunc(ACTIVATIONS[layer.activation], 1, 1)
        return linear("linear2.", activation(linear("linear1.", x)))

    x = exact(case.x[b])
    for name, block in ("norm1.", attention), ("norm2.", feed_forward):
        x = x + block(norm(name, x)) if layer.norm_first else norm(name, x + block(x))
    return x


@settings(max_examples=30)
@given(encoder_cases())
def test_encoder(case):
    with np.errstate(invalid="ignore"):  # mpmath compares its input with NaN
        expected = encoder(case, len(case.x) - 1).astype(float)
    assert_close(case.output()[-1], expected, 1e-14)


@settings(max_examples=20)
@given(dense_cases())
def test_dense(case):
    x, p = exact(case.x), {name: exact(a) for name, a in case.layer.parameters().items()}
    y = np.zeros(case.dy.shape)
    for slot, component in np.ndindex(x.shape[-3:-1]):
        degree = int(component**0.5)
        name = f"{degree}{'+-'[slot if x.shape[-3] == 2 else degree % 2]}"
        row = x[..., slot, component, :] @ p[name + ".kernel"]
        y[..., slot, component, :] = row + p.get(name + ".bias", 0)
    assert_close(case.output(), y, 1e-14)
