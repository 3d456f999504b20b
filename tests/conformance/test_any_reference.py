"""Any module or NumPy function is a reference, and the noise reaches all of it or refuses it."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
import scipy.special

import refnn
from refnn.conformance import assert_equivariant, assert_gradients_match, assert_matches
from refnn.conformance.cases.formats import DTYPES, format_of

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(3, 8, 16)), RNG.normal(size=(16, 16)) / 4


def rotary(x, np=np):
    angles = np.arange(x.shape[-2])[:, None] * 1e4 ** (-np.arange(8) / 8)
    a, b = x[..., :8], x[..., 8:]
    return np.concatenate(
        [a * np.cos(angles) - b * np.sin(angles), a * np.sin(angles) + b * np.cos(angles)], -1
    )


def filled(x):
    y = np.zeros(x.shape, x.dtype)
    y[..., 1:] = np.asarray(x)[..., 1:] - x[..., :-1]
    return np.exp(y)


DIFFERENTIABLE = {
    "rms_norm": lambda x, np=np: x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6),
    "rotary": rotary,
    "gated": lambda x, np=np: (x @ W) / (1 + np.exp(-(x @ W))) * (x @ W.T),
    "variance": lambda x, np=np: (
        (x - x.mean(-1, keepdims=True)) / np.std(x, axis=-1, keepdims=True)
    ),
    "einsum": lambda x, np=np: np.einsum("btd,bsd->bts", x, np.tanh(x)),
    "cumsum": lambda x, np=np: np.cumsum(np.maximum(x, 0), axis=1),
}
FUNCTIONS = DIFFERENTIABLE | {
    "erf": lambda x: x * scipy.special.erf(x),
    "buffer": filled,
    "norm": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
    "sorted": lambda x: np.sort(np.where(x > 0, x, x / 3), -1),
    "dot": lambda x: np.stack([np.dot(row, W) for row in x]),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gets_a_tolerance_that_is_neither_tight_nor_loose(name, dtype):
    function, format = FUNCTIONS[name], format_of(dtype)
    x = X.astype(format.dtype)
    y = function(x.astype(np.promote_types(format.carrier, "float32"))).astype(format.dtype)
    assert_matches(y, function, x)
    y[1, 2, -1] += 400 * 2.0**-format.bits * np.abs(y).max()
    with pytest.raises(AssertionError, match=r"y\[1, 2, "):
        assert_matches(y, function, x)


@pytest.mark.parametrize("module", [np, anp], ids=["numpy", "autograd"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_come_from_autograd(name, module):
    x = X.astype("float32")
    pullback, y = autograd.make_vjp(lambda x: DIFFERENTIABLE[name](x, anp))(x)
    dx = pullback(dy := np.sin(y * 9).astype("float32")).astype("float32")
    assert_gradients_match(dx, {}, lambda x: DIFFERENTIABLE[name](x, module), x, dy)
    with pytest.raises(AssertionError, match=r"multiplied by 1\.01"):
        assert_gradients_match(dx * 1.01, {}, lambda x: DIFFERENTIABLE[name](x, module), x, dy)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: np.fft.rfft(x).real, "rfft"),
        (lambda x: np.linalg.inv(x[..., :8]), "inv"),
        (lambda x: np.array(x.tolist()) * 3, "tolist"),
    ],
)
def test_what_the_noise_cannot_follow_is_refused_by_name(function, name):
    with pytest.raises((TypeError, ValueError), match=name):
        assert_matches(function(X), function, X)


def test_several_inputs_and_keywords():
    def function(a, b, *, power):
        return a * b**power

    a, b = X.astype("float32"), X[::-1].astype("float32")
    assert_matches(function(a, b, power=2), function, a, b, power=2)
    assert_gradients_match((b**2 * a, 2 * a * b * a), {}, function, (a, b), a, power=2)
    with pytest.raises(AssertionError, match="x1 and x2 swapped"):
        assert_matches(function(b, a, power=2), function, a, b, power=2)


def test_attention_is_a_reference_with_its_own_deviations():
    q, k, v = RNG.normal(size=(3, 2, 2, 9, 8)).astype("float32")
    assert_matches(
        refnn.attention(q, k, v, is_causal=True), refnn.attention, q, k, v, is_causal=True
    )
    with pytest.raises(AssertionError, match=r"\[causal_ignored\]"):
        assert_matches(refnn.attention(q, k, v), refnn.attention, q, k, v, is_causal=True)
    grads = autograd.make_vjp(refnn.attention, (0, 1, 2))(q, k, v)[0](q)
    assert_gradients_match(grads, {}, refnn.attention, (q, k, v), q)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stack_is_a_reference(dtype):
    def stack(eps):
        layer = refnn.TransformerEncoderLayer(2, 24, layer_norm_eps=eps, param_dtype=dtype)
        return refnn.Sequential(refnn.Linear(16, param_dtype=dtype), layer, layer.reset()).init(
            x, rng=0
        )

    x, padding = X.astype(dtype), np.arange(8) >= np.array([[8], [5], [3]])
    model = stack(1e-5)
    y = model(x, src_key_padding_mask=padding)
    assert_matches(y * ~padding[..., None], model, x, src_key_padding_mask=padding)
    assert_gradients_match(*model.backward(model.forward(x)[1], x), model, x, x)
    with pytest.raises(AssertionError, match=r"and 0\.3 used" if dtype == "float32" else "wrong"):
        assert_matches(stack(0.3 if dtype == "float32" else 3.0)(x), model, x)


def test_a_random_function_is_not_equivariant():
    with pytest.raises(AssertionError, match="two ways"):
        assert_equivariant(
            lambda x: x + 0.05 * RNG.normal(size=x.shape), RNG.normal(size=(5, 2, 9, 4))
        )


def test_a_gradient_through_a_maximum_is_judged():
    def scaled(x, gain):
        return gain * (x - x.max(-1, keepdims=True))

    x, gain, dy = np.random.default_rng(0).normal(size=(3, 4, 6))
    dx = dy * gain - (x == x.max(-1, keepdims=True)) * (dy * gain).sum(-1, keepdims=True)
    dgain = dy * scaled(x, 1)
    assert not assert_gradients_match((dx, dgain), {}, scaled, (x, gain), dy).unjudged
    with pytest.raises(AssertionError, match="a gradient is wrong"):
        assert_gradients_match((dy * gain, dgain), {}, scaled, (x, gain), dy)


def test_a_gradient_with_no_verdict_is_no_pass():
    a, b, dy = np.float16([[1e-3, 2e-3], [5e4, 6e4], [1, 1]])  # da is near float16's overflow
    with pytest.raises(AssertionError, match="no verdict"):
        assert_gradients_match((0 * b, a), {}, lambda a, b: a * b, (a, b), dy)
