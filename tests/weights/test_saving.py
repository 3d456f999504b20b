import dataclasses
import functools
from pathlib import Path

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import refnn
from refnn.weights.files import read_tensors, write_tensors

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
LAYER = refnn.TransformerEncoderLayer(nhead=2, dim_feedforward=6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "un modèle.safetensors"


def bits(arrays):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_round_trip_is_bit_for_bit(path, dtype):
    layer = dataclasses.replace(LAYER, param_dtype=dtype).init(X, rng=0)
    refnn.save(path, layer)
    for template in LAYER, LAYER.init(X, rng=1):
        assert bits(refnn.load(path, template).parameters()) == bits(layer.parameters())


@pytest.mark.parametrize("optimizer", [refnn.adamw, functools.partial(refnn.sgd, momentum=0.9)])
def test_a_resumed_run_equals_an_unbroken_one(path, optimizer):
    def train(model, state, steps):
        for _ in range(steps):
            seed = int(state.get("step", 0))
            grads = autograd.grad(lambda m, s: anp.sum(m(X, training=True, rng=s) * X))(model, seed)
            model, state = optimizer(model, grads, state, lr=0.1)
        return model, state

    start = LAYER.init(X, rng=0)
    unbroken, unbroken_state = train(start, {}, 5)
    refnn.save(path, *train(start, {}, 2))
    resumed, resumed_state = train(refnn.load(path, LAYER), refnn.load_state(path), 3)
    assert bits(resumed.parameters()) == bits(unbroken.parameters()) != bits(start.parameters())
    assert bits(resumed_state) == bits(unbroken_state)


@pytest.mark.parametrize(
    "change",
    [
        {"nhead": 4},
        {"norm_first": True},
        {"is_causal": True},
        {"layer_norm_eps": 1e-6},
        {"activation": anp.tanh},
        {"dropout": 0},
        {"dtype": "float16"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_options_are_refused_unless_ignored(path, change):
    saved = refnn.Sequential(LAYER, LAYER).init(X, rng=0)
    refnn.save(path, saved)
    template = refnn.Sequential(LAYER, dataclasses.replace(LAYER, **change))
    with pytest.raises(ValueError, match=rf"layers\.1\.{next(iter(change))} is .* in the file"):
        refnn.load(path, template)
    loaded = refnn.load(path, template, ignore=list(change))
    assert loaded == template.with_parameters(saved.parameters())


class Own(refnn.Module):
    option: object
    weight: refnn.Parameter


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("saved", "same", "other"),
    [
        (2, np.float64(2), 3),
        (np.arange(3), np.arange(3), np.arange(3)[::-1]),
        (anp.tanh, np.tanh, anp.sin),
        (functools.partial(np.clip, min=0), functools.partial(np.clip, min=0.0), np.clip),
        ({"a": (1, 2)}, {"a": [1, 2]}, {"a": (1, 2, 3)}),
        (None, None, refnn.Activation()),
    ],
)
def test_options_of_ones_own_module_are_compared(path, saved, same, other):
    refnn.save(path, Own(saved, np.ones(2)))
    assert refnn.load(path, Own(same, np.zeros(2))).weight.tolist() == [1, 1]
    with pytest.raises(ValueError, match="other options"):
        refnn.load(path, Own(other, np.zeros(2)))


def test_a_lambda_cannot_be_compared_and_says_so(path):
    refnn.save(path, refnn.Activation(lambda x: 2 * x))
    with pytest.warns(UserWarning, match="cannot confirm.*function"):
        refnn.load(path, refnn.Activation(lambda x: 3 * x))


def test_a_prefix_picks_a_part_and_checks_its_options(path):
    stack = refnn.Sequential(LAYER, LAYER).init(X, rng=0)
    refnn.save(path, stack)
    assert refnn.load(path, LAYER, prefix="layers.1.") == stack[1]
    with pytest.raises(ValueError, match="nhead is 2 in the file and 1"):
        refnn.load(path, dataclasses.replace(LAYER, nhead=1), prefix="layers.1.")
    with pytest.raises(ValueError, match=r"prefix is 'layers\.2\.'"):
        refnn.load(path, LAYER, prefix="layers.2.")


@pytest.mark.parametrize(
    ("key", "value", "message"), [("version", "2", "version 2.*newer"), ("options", "[", "damaged")]
)
def test_a_newer_or_damaged_file_is_refused(path, key, value, message):
    refnn.save(path, LAYER.init(X, rng=0), {"step": np.array(1)})
    arrays, metadata = read_tensors(path)
    write_tensors(path, arrays, metadata | {f"refnn.module.{key}": value})
    for read in refnn.load_state, functools.partial(refnn.load, template=LAYER):
        with pytest.raises(ValueError, match=message):
            read(path)


def test_save_replaces_only_its_own_files(path):
    first, second = LAYER.init(X, rng=0), LAYER.init(X, rng=1)
    write_tensors(path, first.parameters(), {})
    for foreign in path.read_bytes(), b"notes", b"":
        path.write_bytes(foreign)
        with pytest.raises(FileExistsError, match="did not write"):
            refnn.save(path, second)
        assert path.read_bytes() == foreign
    path.unlink()
    refnn.save(path, first)
    refnn.save(path, second)
    assert refnn.load(path, LAYER) == second


def test_misuse_is_explained(path):
    layer = LAYER.init(X, rng=0)
    with pytest.raises(ValueError, match=r"layers\.1 has no parameters"):
        refnn.save(path, refnn.Sequential(layer, LAYER))
    with pytest.raises(TypeError, match=r"save\(path, module\)"):
        refnn.save(layer, path)
    with pytest.raises(TypeError, match=r"load\(source, module\)"):
        refnn.load(layer, path)
    with pytest.raises(ValueError, match="ends in a dot"):
        refnn.save(path, layer, prefix="layer")
    refnn.save(path, layer)
    with pytest.raises(ValueError, match="no optimiser state"):
        refnn.load_state(path)


def test_a_version_1_file_still_loads():
    stored = Path(__file__).with_name("version-1.safetensors")
    model = refnn.load(stored, refnn.Sequential(LAYER, refnn.IrrepDense(2)))
    state = refnn.load_state(stored)
    assert (state["step"], len(state)) == (1, 1 + len(model.parameters()))
    for name, x in model.parameters().items():
        np.testing.assert_array_equal(x.ravel(), np.arange(x.size, dtype="f4"), strict=True)
        np.testing.assert_array_equal(state[f"momentum_buffer.{name}"], x)


def test_a_run_resumes_from_before_its_first_step(tmp_path):
    refnn.save(tmp_path / "run", refnn.Linear(2).init((3,), rng=0), {})
    assert refnn.load_state(tmp_path / "run") == {}


def test_one_part_of_a_saved_layer_loads(tmp_path):
    layer = refnn.TransformerEncoderLayer(2, 3).init((1, 1, 4), rng=0)
    refnn.save(tmp_path / "layer", layer)
    part = refnn.load(tmp_path / "layer", refnn.Linear(3), prefix="linear1.")
    assert np.array_equal(part.weight, layer.linear1.weight)
