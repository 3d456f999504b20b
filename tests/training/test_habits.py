"""Freezing, decay by name, clipping, flat vectors, pooling and initialisers."""

import dataclasses

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
import scipy.optimize

import refnn
from refnn import initializers
from tests.core.models import BLANK, NET, X
from tests.layers.helpers import assert_close, assert_same, dense_case, encoder_case

PATTERNS = "first.*", "blocks.1.norm?.weight", "blocks.0.weight"
FROZEN = {"first.weight", "first.bias", "blocks.0.weight"} | {
    f"blocks.1.norm{n}.weight" for n in (1, 2)
}


def grads_of(model):
    return autograd.grad(lambda m: anp.sum(m(X)))(model)


def test_frozen_parameters_have_no_gradient_and_change_no_other():
    expected = {n: g * (n not in FROZEN) for n, g in grads_of(NET).parameters().items()}
    assert_same(grads_of(NET.frozen(*PATTERNS)).parameters(), expected)
    assert NET.frozen(*PATTERNS).unfrozen() == NET


@pytest.mark.parametrize(
    ("case", "pattern"), [(encoder_case(), "linear1.*"), (dense_case(), "*.kernel")]
)
def test_a_mark_survives_loading_and_replacing_and_reaches_backward(case, pattern):
    layer = refnn.load(case.layer.parameters(), case.layer.reset().frozen(pattern))
    results = case._replace(layer=dataclasses.replace(layer, dtype=np.float64)).results()
    zero = {name for name, g in results.items() if not g.any()}
    assert zero == {name for name in layer.parameters() if pattern.strip("*") in name}


@pytest.mark.parametrize("optimizer", [refnn.sgd, refnn.adamw])
def test_no_optimiser_moves_a_frozen_parameter(optimizer):
    model, state = NET.frozen(*PATTERNS), {}
    for _ in range(2):
        model, state = optimizer(model, grads_of(NET), state, weight_decay=0.1)
    before = NET.parameters()
    assert {n for n, p in model.parameters().items() if (p == before[n]).all()} == FROZEN


def test_a_thawed_parameter_starts_at_its_own_first_step():
    grads = grads_of(NET)
    model, state = refnn.adamw(NET.frozen("first.*"), grads, {})
    assert (
        refnn.adamw(model.unfrozen(), grads, state)[0].first == refnn.adamw(NET, grads, {})[0].first
    )


def test_a_pattern_must_match():
    with pytest.raises(ValueError, match=r"such as 'first\.\*'"):
        BLANK.frozen("first")


@pytest.mark.parametrize("optimizer", [refnn.sgd, refnn.adamw])
def test_weight_decay_by_name(optimizer):
    def step(decay):
        return optimizer(NET, grads_of(NET), {}, weight_decay=decay)[0].parameters()

    expected = {name: step(0.5 * ("bias" not in name))[name] for name in NET.parameters()}
    assert_same(step(lambda name: 0 if "bias" in name else 0.5), expected)


@pytest.mark.parametrize("size", [1, 1e30])
def test_clipping(size):
    grads = {"a": np.float32([3 * size]), "b": np.float32([[-4 * size]])}
    clipped = refnn.clip_by_global_norm(grads, 1)
    assert_close(clipped, {"a": np.array([0.6]), "b": np.array([[-0.8]])}, 1e-7)
    assert clipped["a"].dtype == np.float32
    assert_same(refnn.clip_by_global_norm(grads, 6 * size), grads)
    vector, _ = refnn.flatten(refnn.clip_by_global_norm(grads_of(NET), 0.1))
    assert np.linalg.norm(vector) == pytest.approx(0.1)
    with pytest.raises(ValueError, match="NaN"):
        refnn.clip_by_global_norm(grads | {"c": np.nan}, 1)


def test_updated_replaces_some():
    model = NET.updated({"first.bias": np.zeros(4)})
    assert_same(model.parameters(), NET.parameters() | {"first.bias": np.zeros(4)})
    for given, message in ({"firts.bias": 0}, "surplus"), ({"first.bias": [0]}, "misshapen"):
        with pytest.raises(ValueError, match=message):
            NET.updated(given)


def test_scipy_fits_a_flat_model():
    model = (
        refnn.Linear(1)
        .init(X, rng=0)
        .map(lambda p: p.astype(float))
        .updated({"bias": [1]})
        .frozen("bias")
    )
    vector, unflatten = refnn.flatten(model)
    loss = autograd.value_and_grad(lambda v: anp.sum((unflatten(v)(X) - 1 - X[..., :1]) ** 2))
    fitted = unflatten(scipy.optimize.minimize(loss, vector, jac=True).x)
    assert_close(fitted.parameters(), {"weight": np.eye(1, 5), "bias": np.ones(1)}, 1e-5)


def test_flatten_is_differentiable():
    grads = autograd.grad(lambda m: anp.sum(refnn.flatten(m)[0] ** 2) / 2)(NET)
    assert grads == NET


@pytest.mark.parametrize("blocked", [True, -np.inf, np.finfo(np.float32).min])
def test_masked_mean(blocked):
    padded = np.array([[0, 1, 0], [1, 1, 1]], bool)
    mask = padded if blocked is True else np.where(padded, blocked, 0)
    x = np.where(padded[..., None], np.nan, X).astype(np.float32)
    pullback, y = autograd.make_vjp(refnn.masked_mean)(x, mask)
    assert_same(y, np.stack([(x[0, 0] + x[0, 2]) / 2, np.zeros(5, np.float32)]))
    assert (pullback(np.ones_like(y)) == ~padded[..., None] / 2).all()
    assert_same(refnn.Sequential(refnn.masked_mean)(x, src_key_padding_mask=mask), y)
    with pytest.raises(TypeError, match="mask == 0"):
        refnn.masked_mean(x, padded * 1.0)


def test_initialisers_of_linear_and_embedding():
    linear = refnn.Linear(10, weight_init=initializers.lecun_normal, bias_init=initializers.ones)
    linear = linear.init((400,), rng=0)
    assert linear.weight.std() == pytest.approx(1 / 20, rel=0.05)
    assert (linear.bias == 1).all()
    table = refnn.Embedding(100, 40, weight_init=initializers.normal(0.02)).init((1,), rng=0)
    assert table.weight.std() == pytest.approx(0.02, rel=0.05)


def test_dense_takes_jaxs_precisions():
    precision = pytest.importorskip("jax").lax.Precision
    for given in precision.HIGHEST, "float32", (precision.DEFAULT, "highest"):
        assert refnn.IrrepDense(2, precision=given) == refnn.IrrepDense(2, precision="highest")
