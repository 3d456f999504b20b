"""The assertions pass right results in every dtype, and catch wrong ones."""

import numpy as np
import pytest

import refnn
from refnn import irreps
from refnn.conformance import assert_equivariant, assert_gradients_match, assert_matches
from refnn.conformance.cases.formats import DTYPES

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
PADDING = np.arange(7) >= np.array([[7], [4]])


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def with_weights(template, x):
    rng = np.random.default_rng(1)
    model = template.init(x.shape, rng=0)
    return model.map(lambda w: (w + 0.2 * rng.normal(size=w.shape)).astype(x.dtype))


def encoder(dtype):
    x = normal((2, 7, 8), dtype)
    return with_weights(refnn.TransformerEncoderLayer(nhead=2, dim_feedforward=12), x), x


def stack(x):
    dense = refnn.IrrepDense(x.shape[-1])
    return with_weights(refnn.Sequential(dense, irreps.gate, dense, irreps.gate, dense), x)


def squares(x):
    return (x * x).sum(-2, keepdims=True)[:, :1]


@each_dtype
def test_numpy_outputs(dtype):
    layer, x = encoder(dtype)
    assert_matches(layer(x, None, PADDING), layer, x, None, PADDING)
    with pytest.raises(AssertionError, match=rf"wrong, judged in {dtype}: y\[1, "):
        assert_matches(layer(x), layer, x, None, PADDING)


@each_dtype
def test_numpy_gradients_of_dense(dtype):
    x, dy = normal((3, 2, 4, 5), dtype), normal((3, 2, 4, 6), dtype, 1)
    layer = with_weights(refnn.IrrepDense(6), x)
    dx, grads = layer.backward(layer.forward(x)[1], dy)
    assert_gradients_match(dx, grads, layer, x, dy)
    with pytest.raises(AssertionError, match=r"grads.1-.kernel\["):
        assert_gradients_match(dx, grads | {"1-.kernel": grads["1+.kernel"]}, layer, x, dy)
    with pytest.raises(AssertionError, match=r"missing: no grads.0\+.bias"):
        assert_gradients_match(dx, grads | {"0+.bias": None}, layer, x, dy)


@each_dtype
def test_torch_tensors_that_require_gradients(dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    kind, padding = getattr(torch, dtype), torch.from_numpy(PADDING)
    theirs = torch.nn.TransformerEncoderLayer(16, 4, 32, 0.0, "gelu", batch_first=True, dtype=kind)
    layer = refnn.TransformerEncoderLayer(nhead=4, dim_feedforward=32, activation="gelu")
    layer = layer.with_parameters({n: p.double().numpy() for n, p in theirs.state_dict().items()})
    x = torch.randn(2, 7, 16, dtype=kind, requires_grad=True)
    y = theirs(x, src_key_padding_mask=padding)
    y.backward(dy := torch.randn_like(y))
    grads = {name: p.grad for name, p in theirs.named_parameters()}
    assert_matches(y, layer, x, None, padding)
    assert_gradients_match(x.grad, grads, layer, x, dy, None, padding)
    with pytest.raises(AssertionError, match=dtype):
        assert_matches(y, layer, x)
    with pytest.raises(AssertionError, match="dx"):
        assert_gradients_match(-x.grad, grads, layer, x, dy, None, padding)

    features = torch.randn(3, 2, 9, 4, dtype=kind, requires_grad=True)
    assert_equivariant(lambda a: a * torch.sigmoid(a[..., :1, :1, :]), features)
    with pytest.raises(AssertionError, match="rotation"):
        assert_equivariant(torch.relu, features)


def test_padded_positions_count_only_when_strict():
    layer, x = encoder("float32")
    zeroed = layer(x, None, PADDING) * ~PADDING[..., None]
    assert_matches(zeroed, layer, x, None, PADDING)
    with pytest.raises(AssertionError, match="wrong"):
        assert_matches(zeroed, layer, x, None, PADDING, strict=True)
    with pytest.raises(AssertionError, match="no verdict"):
        assert_matches(zeroed, layer, x, None, np.ones((2, 7), bool))


def test_dtype_says_what_a_widened_result_was_computed_in():
    layer, x = encoder("float32")
    y = layer(x).astype("float16").astype("float32")
    assert_matches(y, layer, x, dtype="float16")
    with pytest.raises(AssertionError, match="float32"):
        assert_matches(y, layer, x)


def test_nan_and_a_wrong_shape_fail():
    layer, x = encoder("float32")
    y = np.array(layer(x))
    with pytest.raises(AssertionError, match="wrong shape"):
        assert_matches(y[0], layer, x)
    y[1, 2, 3] = np.nan
    with pytest.raises(AssertionError, match=r"y\[1, 2, 3\] is nan"):
        assert_matches(y, layer, x)


def test_a_wrong_layer_is_refused():
    x = normal((2, 7, 8), "float32")
    with pytest.raises(TypeError, match="expected a refnn module"):
        assert_matches(x, "layer", x)
    with pytest.raises(ValueError, match="no parameters"):
        assert_matches(x, refnn.TransformerEncoderLayer(nhead=2, dim_feedforward=4), x)


@each_dtype
@pytest.mark.parametrize("shape", [(6, 2, 9, 4), (200, 1, 4, 1), (2, 1, 49, 3)])
@pytest.mark.filterwarnings("ignore:rounding in")
def test_equivariant_functions_pass(dtype, shape):
    x = normal(shape, dtype)
    model = stack(x)

    def nonlinear(a):
        h = np.array(model(a))
        h[:, :1, :1] += squares(h[:, :, 1:4])
        return model(irreps.gate(h, lambda s: 1.0 * (s > 0)))

    for function in (model, nonlinear, squares, lambda a: a * np.cos(3 * squares(a))):
        assert_equivariant(function, x)


@each_dtype
def test_functions_that_are_not_equivariant_fail(dtype):
    x = normal((6, 2, 9, 4), dtype)
    model = stack(x)

    def biased(rows):
        bias = np.zeros(x.shape[1:], dtype)
        bias[rows] = 0.25 if x.itemsize == 2 else 1e-3
        return lambda a: model(a) + bias

    for function in (np.tanh, biased(np.s_[1, 1:4]), lambda a: a[:, :, ::-1]):
        with pytest.raises(AssertionError, match="does not commute with rotation"):
            assert_equivariant(function, x)
    assert_equivariant(biased(np.s_[1, 0]), x, reflection=False)
    with pytest.raises(AssertionError, match="does not commute with reflection"):
        assert_equivariant(biased(np.s_[1, 0]), x)


def test_equivariance_keeps_its_input_and_refuses_nan():
    x = normal((6, 1, 4, 2), "float32")
    assert_equivariant(lambda a: np.multiply(a, 2, out=a), x)
    np.testing.assert_array_equal(x, normal(x.shape, "float32"))
    with pytest.raises(AssertionError, match="NaN"):
        assert_equivariant(lambda a: np.concatenate([a, np.nan * a[:1]]), x)
