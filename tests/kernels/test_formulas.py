"""Single kernels at the values where a naive formula goes wrong."""

import mpmath
import numpy as np
import pytest

from refnn.execution.tracing import normal_cdf
from refnn.kernels.activations import ACTIVATIONS
from refnn.kernels.dropout import Drop, dropout_forward
from refnn.kernels.layer_norm import layer_norm_backward, layer_norm_forward
from refnn.kernels.softmax import softmax_forward


def value_and_slope(name, x):
    y, saved = ACTIVATIONS[name].forward(x)
    return y, ACTIVATIONS[name].backward(saved, np.ones_like(x))


def test_relu_has_slope_0_at_0():
    assert value_and_slope("relu", np.array([-1.0, 0.0, 1e-300]))[1].tolist() == [0, 0, 1]


def test_gelu_keeps_its_negative_tail():
    x = np.array([-30.0, -10.0, -6.0])
    with mpmath.workdps(50):
        expected = [float(v * mpmath.ncdf(v)) for v in x.tolist()]
    np.testing.assert_allclose(value_and_slope("gelu", x)[0], expected, rtol=1e-12)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_right_where_the_square_overflows(name):
    x = np.float32([1e20, 3e38, -1e20, -3e38])
    with np.errstate(over="ignore"):
        y, slope = value_and_slope(name, x)
    assert y.tolist() == [x[0], x[1], 0, 0]
    assert slope.tolist() == [1, 1, 0, 0]


def test_softmax_survives_large_scores_and_empty_rows():
    scores = np.float32([[1e30, 1e30, 0], [-1e30, -np.inf, -1e30], [-np.inf] * 3])
    assert softmax_forward(scores)[0].tolist() == [[0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0, 0]]


def test_layer_norm_survives_a_large_mean():
    x = np.float32([1e6 - 1, 1e6 + 1])
    assert layer_norm_forward(x, None, None, 0.0)[0].tolist() == [-1, 1]


def test_layer_norm_of_a_constant_row():
    y, saved = layer_norm_forward(np.full(2, 3.0), None, None, 0.25)
    assert y.tolist() == [0, 0]
    assert layer_norm_backward(saved, np.array([1.0, 0.0]))[0].tolist() == [1, -1]


def test_every_fork_of_a_seed_is_a_new_stream():
    root = Drop(0.5, (7,))
    drops = [root, root.fork(0), root.fork(1), root.fork(0).fork(0), root.fork(0).fork(1)]
    assert len({dropout_forward(np.ones(64), drop)[0].tobytes() for drop in drops}) == len(drops)


def test_the_normal_cdf_in_float32_is_good_to_a_few_last_places():
    x = np.linspace(-12.5, 8, 400_001, dtype=np.float32)
    exact = normal_cdf(x.astype(np.float64))
    error = np.abs(normal_cdf(x) - exact) / 2.0**-24
    assert error.max() < 4
    assert (error / exact / (1 + x * x / 2)).max() < 8  # the tail magnifies a rounding of x so
    with np.errstate(over="ignore"):
        extremes = normal_cdf(np.float32([-np.inf, -3e38, 3e38, np.inf, np.nan]))
    np.testing.assert_array_equal(extremes, [0, 0, 1, 1, np.nan])


@pytest.mark.parametrize("offset", [-1e4, -100, -21, -19, 0, 57, 61, 100, 1e4])
def test_softmax_is_right_with_and_without_its_shift(offset):
    row = np.float32([0, -1, 2, -30, -np.inf])
    weights = softmax_forward(np.stack([row, row + np.float32(offset)]))[0]
    exact = np.exp(row.astype(float)) / np.exp(row.astype(float)).sum()
    np.testing.assert_allclose(weights, [exact, exact], rtol=5e-7)
    np.testing.assert_array_equal(weights[0], softmax_forward(np.stack([row, row]))[0][0])
