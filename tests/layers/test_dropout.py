"""Dropout's four sites, and when it runs."""

import numpy as np
import pytest

import refnn
from refnn.kernels.dropout import DROPOUT
from refnn.kernels.steps import Step
from tests.layers.helpers import assert_close, assert_same, encoder_case

SITES = ("attention_dropout", "dropout1", "activation_dropout", "dropout2")


def factors(case):
    """What each site multiplies its input by."""
    seen = {}

    def spy(name):
        def forward(x, drop):
            seen[name] = DROPOUT.forward(np.ones_like(x), drop)[0]
            return DROPOUT.forward(x, drop)

        return Step(forward, DROPOUT.backward)

    case.layer.with_steps({name: spy(name) for name in SITES})(case.x, **case.keywords)
    return seen


def test_the_sites_are_independent_and_have_the_rate_and_scale():
    case = encoder_case((4, 32, 32), dim_feedforward=32, dropout=0.25).given(training=True, rng=0)
    seen = factors(case)
    heads = seen.pop("attention_dropout")
    masks = np.reshape([heads[:, 0], heads[:, 1], *seen.values()], (5, -1))
    assert set(masks.flat) == {0, 1 / 0.75}
    assert np.abs((masks == 0).mean(1) - 0.25).max() < 0.03
    assert np.abs(np.corrcoef(masks) - np.eye(5)).max() < 0.07


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_sites_are_where_the_formula_has_them(norm_first):
    case = encoder_case(dropout=0.4, norm_first=norm_first).given(training=True, rng=0)
    layer, x, p = case.layer, case.x, case.layer.parameters()
    on_weights, after_attention, after_activation, after_block = factors(case).values()

    def attention(x):
        weights = layer.self_attn.intermediates(x)["softmax"] * on_weights
        v = (x @ p["self_attn.in_proj_weight"].T + p["self_attn.in_proj_bias"])[..., 16:]
        out = np.einsum("bhqk,bkhd->bqhd", weights, v.reshape(2, 5, 2, 4)).reshape(x.shape)
        out = out @ p["self_attn.out_proj.weight"].T + p["self_attn.out_proj.bias"]
        return out * after_attention

    def feed_forward(x):
        return layer.linear2(np.maximum(layer.linear1(x), 0) * after_activation) * after_block

    for norm, block in (layer.norm1, attention), (layer.norm2, feed_forward):
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    assert_close(case.output(), x)


def test_dropout_runs_only_in_training():
    case = encoder_case(dropout=0.5)
    off = case.options(dropout=0).given(training=True).output()  # which needs no rng
    assert_same(case.output(), off)
    assert_same(case.given(rng=0).output(), off)
    assert (case.given(training=True, rng=0).output() != off).all()


def test_a_seed_repeats_and_a_generator_moves_on():
    case = encoder_case(dropout=0.5).given(training=True, rng=0)
    assert_same(case.output(), case.results()["y"])
    moving = case.given(rng=np.random.default_rng(0))
    assert_same(moving.output(), case.output())
    assert not np.array_equal(moving.output(), case.output())


def test_dropout_1_leaves_only_the_residual_path():
    case = encoder_case(dropout=1, norm_first=True).given(training=True, rng=0)
    zeros = {name: 0 * p for name, p in case.layer.parameters().items()}
    assert_same(case.results(), {"y": case.x, "x": case.dy, **zeros})


def test_the_layer_on_its_own():
    layer, x = refnn.Dropout(0.75), np.ones(4000, np.float32)
    y, saved = layer.forward(x, training=True, rng=0)
    assert set(y) == {0, 4}
    assert abs(y.mean() - 1) < 0.1
    assert_same(layer(x, True, 0), y)
    assert_same(layer.backward(saved, x)[0], y)
    assert_same(layer(x), x)
