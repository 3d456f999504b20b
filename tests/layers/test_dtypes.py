"""Which dtype a layer computes in and returns."""

import autograd
import numpy as np
import pytest
from ml_dtypes import bfloat16

import refnn
from tests.layers.helpers import assert_close, assert_same, dense_case, encoder_case, silu

both = pytest.mark.parametrize("make", [encoder_case, dense_case])


def cast(case, x, parameters):
    layer = case.layer.map(lambda p: p.astype(parameters))
    return case._replace(layer=layer, x=case.x.astype(x))


@both
@pytest.mark.parametrize(
    ("x", "parameters", "option", "expected"),
    [
        ("f4", "f4", None, "f4"),
        ("f8", "f4", None, "f8"),
        ("f4", "f8", None, "f8"),
        ("f2", "f4", None, "f4"),
        ("f2", "f2", None, "f2"),
        (bfloat16, bfloat16, None, bfloat16),
        (bfloat16, "f2", None, "f4"),
        ("i8", "f4", None, "f4"),
        ("i8", "f2", None, "f2"),
        ("u1", "f8", None, "f8"),
        ("f8", "f8", "float32", "f4"),
        ("f4", "f4", np.float64, "f8"),
        ("f4", "f4", "bfloat16", bfloat16),
    ],
)
def test_promotion(make, x, parameters, option, expected):
    case = make(dtype=option)
    results = cast(case._replace(x=np.abs(3 * case.x)), x, parameters).results()
    assert results.pop("y").dtype == expected
    assert results.pop("x").dtype == (expected if np.dtype(x).kind in "iu" else x)
    assert {grad.dtype for grad in results.values()} == {np.dtype(parameters)}


@pytest.mark.parametrize("kind", [refnn.TransformerEncoderLayer, refnn.IrrepDense])
@pytest.mark.parametrize("dtype", [None, "float64", "float16", "bfloat16"])
def test_param_dtype(kind, dtype):
    layer = kind(2, **({"param_dtype": dtype} if dtype else {})).init((2, 4, 4), 0)
    assert {p.dtype.name for p in layer.parameters().values()} == {dtype or "float32"}


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", silu])
def test_float32_stays_float32_in_every_step_despite_float64_masks_and_options(activation):
    options = {"layer_norm_eps": np.float64(1e-5), "dropout": np.float64(0.1)}
    exact = encoder_case((2, 5, 8), "float", "float", activation=activation, **options)
    case = cast(exact, "f4", "f4")
    steps = case.layer.intermediates(case.x, **case.keywords)
    case, exact = (each.given(training=True, rng=0) for each in (case, exact))
    second = autograd.elementwise_grad(autograd.elementwise_grad(case.layer))(case.x)
    for array in second, case.gradients()["x"], *steps.values(), *case.results().values():
        assert array.dtype == np.float32
    assert_close(case.results(), exact.results(), 1e-5)


@both
def test_float32_parameters_lose_no_bit_in_float64(make):
    case = cast(make(), "f8", "f4")
    assert_same(case.output(), cast(case, "f8", "f8").output())


@both
@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_half_types_compute_in_float32_and_round_once(make, half):
    case = cast(make(), half, half)
    wide = cast(case, "f4", "f4").results()
    assert_same(case.results(), {name: array.astype(half) for name, array in wide.items()})
    assert_same(make(dtype=half).output(), case.output())


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_autograd_differentiates_a_sum_in_half_types(half):
    case = cast(dense_case(), half, half)
    _, expected = case.layer.backward(case.layer.forward(case.x)[1], np.ones(case.dy.shape))
    assert_same(autograd.grad(lambda m: m(case.x).sum())(case.layer).parameters(), expected)


def test_precision():
    case = cast(dense_case((8, 2, 4, 300)), "f4", "f4")
    case = case._replace(dy=case.dy.astype("f4"))
    for precision in "default", "high":
        assert_same(case.options(precision=precision).results(), case.results())
    rounded = {name: a.astype("f4") for name, a in cast(case, "f8", "f8").results().items()}
    assert_same(case.options(precision="highest").results(), rounded)
    assert not np.array_equal(case.output(), rounded["y"])


def test_second_derivatives_with_an_integer_input():
    case = encoder_case(activation="gelu")

    def second(x):
        product = autograd.make_hvp(lambda m: (m(x) ** 3).sum())(case.layer)[0]
        return product(case.layer).parameters()

    assert_same(second((3 * case.x).astype(int)), second(np.trunc(3 * case.x)))
