"""The default initialisers have the distributions of PyTorch's and e3x's."""

import numpy as np
import pytest
from scipy import stats

import refnn
from refnn import initializers
from tests.layers.helpers import assert_same

ENCODER = refnn.TransformerEncoderLayer(4, 300).init((None, None, 128), rng=0).parameters()
DENSE = refnn.IrrepDense(200).init((2, 4, 100), rng=0).parameters()


def test_encoder_follows_the_formulas():
    bounds = {
        "self_attn.in_proj_weight": (6 / (4 * 128)) ** 0.5,
        **dict.fromkeys(["self_attn.out_proj.weight", "linear1.weight", "linear1.bias"], 128**-0.5),
        **dict.fromkeys(["linear2.weight", "linear2.bias"], 300**-0.5),
    }
    for name, array in ENCODER.items():
        if name in bounds:
            unit = array.ravel() / bounds[name]
            assert stats.kstest(unit, stats.uniform(-1, 2).cdf).pvalue > 1e-3, name
            assert 0.95 < np.abs(unit).max() <= 1 + 1e-6, name
        else:
            assert (array == name.endswith("weight")).all(), name


def test_dense_follows_the_formula():
    cut = stats.truncnorm(-2, 2)
    kernels = [array for name, array in DENSE.items() if "kernel" in name]
    unit = np.ravel(kernels) * 100**0.5 * cut.std()
    assert stats.kstest(unit, cut.cdf).pvalue > 1e-3
    assert 1.99 < np.abs(unit).max() <= 2 + 1e-6
    assert len({kernel.tobytes() for kernel in kernels}) == 4
    assert not DENSE["0+.bias"].any()


def assert_alike(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        assert (array.shape, array.dtype) == (theirs[name].shape, theirs[name].dtype)
        assert stats.ks_2samp(array.ravel(), theirs[name].ravel(), method="asymp").pvalue > 1e-3


def test_encoder_draws_like_torch():
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        peer = torch.nn.TransformerEncoderLayer(128, 4, 300)
    assert_alike(ENCODER, {name: p.numpy() for name, p in peer.state_dict().items()})


def test_dense_draws_like_e3x():
    jax, e3x = pytest.importorskip("jax"), pytest.importorskip("e3x")
    params = e3x.nn.Dense(200).init(jax.random.key(0), np.zeros((2, 4, 100), np.float32))["params"]
    assert_alike(DENSE, {f"{b}.{n}": np.asarray(a) for b in params for n, a in params[b].items()})


def test_custom_initialisers_get_rng_shape_and_dtype():
    def kernel_init(rng, shape, dtype):
        assert isinstance(rng, np.random.Generator)
        assert (shape, dtype) == ((3, 2), np.float16)
        return np.full(shape, 7)

    layer = refnn.IrrepDense(
        2, param_dtype="float16", kernel_init=kernel_init, bias_init=initializers.ones
    )
    expected = {"0+.kernel": np.full((3, 2), 7, np.float16), "0+.bias": np.ones(2, np.float16)}
    assert_same(layer.init((1, 1, 3)).parameters(), expected)


def test_normal():
    values = initializers.normal(3.0)(np.random.default_rng(0), (10_000,), np.float32)
    assert values.dtype == np.float32
    assert stats.kstest(values, stats.norm(0, 3).cdf).pvalue > 1e-3


def test_rng_is_whatever_default_rng_takes():
    def drawn(rng):
        return refnn.Linear(3).init((4,), rng)

    assert drawn(5) == drawn(np.random.default_rng(5)) == drawn(np.random.SeedSequence(5))
    assert drawn(5) != drawn([5, 1]) != drawn(None) != drawn(None)


def test_float64_parameters_are_drawn_in_float64():
    for layer in refnn.TransformerEncoderLayer, refnn.IrrepDense:
        first = next(iter(layer(2, param_dtype=float).init((2, 4, 4), 0).parameters().values()))
        assert (first != first.astype(np.float32)).all()
