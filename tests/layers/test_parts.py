"""The encoder's parts on their own, and its steps replaced or recorded."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import refnn
from refnn.kernels.steps import Step
from tests.layers.helpers import Case, assert_close, assert_same, encoder_case, randomized, silu

IDENTITY = Step(lambda x, *_: (x, None), lambda _, dy: (dy, None, None))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"bias": False, "norm_scale": True}])
def test_the_parts_compose_to_the_layer(options):
    case = encoder_case((2, 5, 8), "causal", "bool", activation="gelu", **options)

    def composed(layer):
        x = layer.norm1(case.x + layer.self_attn(case.x, **case.keywords))
        return layer.norm2(x + layer.linear2(refnn.Activation("gelu")(layer.linear1(x))))

    pullback, y = autograd.make_vjp(composed)(case.layer)
    expected = case.results()
    del expected["x"]
    assert_close({"y": y, **pullback(case.dy).parameters()}, expected)


@pytest.mark.parametrize(
    "part",
    [
        refnn.Linear(4),
        refnn.Linear(4, use_bias=False),
        refnn.LayerNorm(),
        refnn.LayerNorm(use_scale=False),
        refnn.LayerNorm(0.0, use_bias=False),
        refnn.SelfAttention(2),
        refnn.SelfAttention(1, bias=False, is_causal=True),
        refnn.Activation(silu),
    ],
)
def test_backward_matches_the_trace_of_forward(part):
    rng = np.random.default_rng(0)
    x, dy = rng.normal(size=(2, 2, 3, 4))
    case = Case(randomized(part.init(x, rng), rng), x, dy, {})
    assert_close(case.results(), {"y": case.output(), **case.gradients(by_hand=False)})


def test_a_python_float_can_be_differentiated():
    assert autograd.grad(refnn.Activation("relu"))(0.0) == 0
    assert autograd.grad(refnn.Activation("gelu"))(0.0) == 0.5
    second = autograd.grad(autograd.grad(refnn.Activation("gelu")))(0.0)
    assert second == pytest.approx((2 / np.pi) ** 0.5, rel=1e-14)


def test_an_activation_may_be_a_module_and_cannot_promote():
    case = encoder_case(activation="gelu", dtype="float32")
    assert_same(case.options(activation=refnn.Activation("gelu")).results(), case.results())
    widening = case.options(activation=lambda x: anp.tanh(x * np.float64(2)))
    assert widening.layer.intermediates(case.x)["activation"].dtype == np.float32


def test_intermediates_come_in_order():
    case = encoder_case()
    steps = case.layer.intermediates(case.x)
    assert " ".join(steps) == (
        "in_proj scores mask softmax attention out_proj residual1 norm1 "
        "linear1 activation linear2 residual2 norm2"
    )
    assert_same(steps["norm2"], case.output())


def test_with_steps_accumulates_and_leaves_the_original():
    case = encoder_case(bias=False)
    once = case.layer.with_steps({"norm2": IDENTITY})
    assert_same(once(case.x), case.layer.intermediates(case.x)["residual2"])
    both = case.layer.with_steps({"norm1": IDENTITY, "norm2": IDENTITY})
    assert once.with_steps({"norm1": IDENTITY}) == both
    assert case.layer.steps["norm2"] != IDENTITY


def test_replaced_steps_do_not_pin_the_activation():
    def without_norm2(case):
        return case._replace(layer=case.layer.with_steps({"norm2": IDENTITY}))

    changed_later = without_norm2(encoder_case()).options(activation="gelu")
    assert_same(changed_later.output(), without_norm2(encoder_case(activation="gelu")).output())
