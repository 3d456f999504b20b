"""Options, names and shapes, and layers as immutable values."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import refnn
from tests.layers.helpers import assert_same, dense_case, encoder_case
from tests.layers.peers import nested

both = pytest.mark.parametrize("case", [encoder_case(), dense_case()])


def shapes(layer):
    return {name: array.shape for name, array in layer.parameters().items()}


def test_defaults():
    assert refnn.TransformerEncoderLayer(4) == refnn.TransformerEncoderLayer(
        4, 2048, 0.1, "relu", 1e-5, False, True, False, False, dtype=None, param_dtype="float32"
    )
    assert refnn.IrrepDense(4) == refnn.IrrepDense(
        4, True, dtype=None, param_dtype="float32", precision=None
    )


def test_bias_false_removes_biases_and_scales():
    weights = {
        "self_attn.in_proj_weight": (24, 8),
        "self_attn.out_proj.weight": (8, 8),
        "linear1.weight": (6, 8),
        "linear2.weight": (8, 6),
    }
    scales = {"norm1.weight": (8,), "norm2.weight": (8,)}
    assert shapes(encoder_case(bias=False).layer) == weights
    assert shapes(encoder_case(bias=False, norm_scale=True).layer) == weights | scales


def test_dense_names():
    kernels = dict.fromkeys(["0+.kernel", "1-.kernel", "2+.kernel"], (4, 5))
    assert shapes(dense_case((1, 9, 4)).layer) == kernels | {"0+.bias": (5,)}
    every = {f"{degree}{parity}.kernel": (4, 5) for degree in "012" for parity in "+-"}
    assert shapes(dense_case((2, 9, 4), use_bias=False).layer) == every


@pytest.mark.parametrize("layout", [(1, 1, 5), (2, 1, 3), (1, 4, 3), (2, 16, 5), (1, 144, 1)])
@pytest.mark.parametrize("use_bias", [True, False])
def test_dense_reads_its_layout_from_flat_or_nested_parameters(layout, use_bias):
    case = dense_case(layout, use_bias=use_bias)
    flat = case.layer.parameters()
    for given in flat, nested(flat), nested(flat)["params"]:
        assert_same(refnn.IrrepDense(5, use_bias).with_parameters(given)(case.x), case.output())


def test_with_parameters_works_before_init_and_keeps_the_dtype():
    layer = encoder_case().layer
    loaded = refnn.TransformerEncoderLayer(2, 6).with_parameters(layer.parameters())
    assert_same(loaded.parameters(), layer.parameters())


@both
def test_a_layer_cannot_be_changed(case):
    given = {name: array.copy() for name, array in case.layer.parameters().items()}
    layer = case.layer.with_parameters(given)
    for array in given.values():
        array[...] = 0
    layer.parameters().clear()
    layer.steps.clear()
    assert_same(layer(case.x), case.output())
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.dtype = np.float32


@both
@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, dataclasses.replace, lambda m: pickle.loads(pickle.dumps(m))],
)
def test_copies_are_equal_and_read_only(case, duplicate):
    layer = duplicate(case.layer)
    assert layer == case.layer
    assert hash(layer) == hash(case.layer)
    assert_same(layer(case.x), case.output())
    assert not any(array.flags.writeable for array in layer.parameters().values())


@both
def test_no_global_random_state_is_used(case):
    before = pickle.dumps(np.random.get_state())
    refnn.Sequential(case.layer, refnn.Dropout()).init(case.x)(case.x, training=True, rng=0)
    assert pickle.dumps(np.random.get_state()) == before


def test_init_and_output_shape_take_unknown_sizes():
    encoder, dense = refnn.TransformerEncoderLayer(4, 6), refnn.IrrepDense(16)
    assert encoder.init((None, None, 8), 0) == encoder.init(np.ones((2, 3, 8)), 0)
    assert dense.init((None, 2, 9, 8), 0) == dense.init(np.ones((2, 9, 8)).tolist(), 0)
    assert encoder.output_shape((None, None, 32)) == (None, None, 32)
    assert dense.output_shape((None, 7, 2, 9, 8)) == (None, 7, 2, 9, 16)
    assert not encoder.parameters()
