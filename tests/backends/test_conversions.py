"""The public conversions go there and back, and the masks mean what refnn's mean."""

import numpy as np
import pytest

from refnn.backends.masks import four_dimensional, merged
from refnn.conformance import replay
from refnn.conformance.calling.loading import load_backend
from tests.conformance.samples import dense_case, encoder_case

each_bias = pytest.mark.parametrize("bias", [False, True])


def adapter(name):
    pytest.importorskip(name)
    return pytest.importorskip(f"refnn.backends.{name}")


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-15, err_msg=name)


@pytest.mark.parametrize("padding", ["bool", "float"])
@pytest.mark.parametrize("mask", ["none", "causal", "bool_2d", "float_3d"])
def test_one_merged_mask_blocks_the_same_keys(mask, padding):
    case = encoder_case(f"mask={mask},padding={padding}")
    one = merged(four_dimensional(4, 2, case.config.is_causal, **case.masks))
    blocked = one if one.dtype == bool else one < -1e30
    assert blocked.any()
    np.testing.assert_array_equal(np.broadcast_to(blocked, (2, 2, 4, 4)), case.target.blocked(case))


@each_bias
def test_flax_variables(bias):
    flax, params = adapter("flax"), encoder_case(f"bias={bias}").params
    assert_same(flax.from_variables(flax.to_variables(params, nhead=2)), params)


@each_bias
def test_mlx_weights(bias):
    mlx, case = adapter("mlx"), encoder_case(f"bias={bias}")
    assert_same(mlx.from_weights(mlx.to_module(case.config, case.params).parameters()), case.params)


@each_bias
def test_e3nn_weights_and_features(bias):
    e3nn, case = adapter("e3nn"), dense_case(f"use_bias={bias}")
    assert_same(e3nn.from_weights(e3nn.to_weights(case.params, 2, 2), 2, 2, 3), case.params)
    flat = e3nn.to_features(case.x)
    assert flat.shape == (2, e3nn.to_irreps(2, 2, 3).dim)
    np.testing.assert_array_equal(e3nn.from_features(flat, 2, 2), case.x)


def test_flax_takes_a_long_float16_softmax_in_float32():
    pytest.importorskip("flax")
    case = "encoder.gradients,dtype=float16,family=attention,seed=6,length=515,nhead=2,head_dim=3"
    assert replay("flax", case).passed
    assert not replay(load_backend("flax", float16_softmax=True), case).passed
