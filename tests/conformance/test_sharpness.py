"""Faults below rounding are caught and named, and honest arithmetic is not."""

import numpy as np
import pytest

import refnn
from refnn.backends.numpy import Numpy
from refnn.conformance import assert_gradients_match, assert_matches, check, replay
from tests.ports.hardware import HARDWARE


def layer_and_input(dtype, width=192):
    x = np.random.default_rng(0).normal(size=(2, 128, width)).astype(dtype)
    layer = refnn.TransformerEncoderLayer(4, 2 * width, activation="gelu", param_dtype=x.dtype)
    return layer.init(x, rng=0), x


def test_tanh_gelu_is_named_in_float16_from_one_output():
    layer, x = layer_and_input("float16", 384)
    assert 0.9 < assert_matches(layer(x), layer, x).accuracy < 1.2
    theirs = refnn.TransformerEncoderLayer(4, 768, activation="gelu_tanh", param_dtype=x.dtype)
    with pytest.raises(AssertionError, match=r"\[gelu_tanh\]"):
        assert_matches(theirs.with_parameters(layer.parameters())(x), layer, x)


def test_two_percent_too_much_is_named_in_bfloat16():
    layer, x = layer_and_input("bfloat16")
    with pytest.raises(AssertionError, match=r"multiplied by 1\.02"):
        assert_matches((layer(x.astype("float32")) * 1.02).astype(x.dtype), layer, x)
    dx, grads = layer.backward(layer.forward(x)[1], x[::-1])
    assert_gradients_match(dx, grads, layer, x, x[::-1])
    with pytest.raises(AssertionError):
        assert_gradients_match(
            (dx.astype("float32") * 1.02).astype(x.dtype), grads, layer, x, x[::-1]
        )


def test_a_wrong_attention_scale_is_named_in_bfloat16():
    layer, x = layer_and_input("bfloat16")
    weight = layer.parameters()["self_attn.in_proj_weight"].copy()
    weight[:192] /= 4
    with pytest.raises(AssertionError, match=r"scores multiplied by 0\.25"):
        assert_matches(layer.updated({"self_attn.in_proj_weight": weight})(x), layer, x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_sum_kept_in_a_half_type_is_a_finding(dtype):
    class Backend:
        def linear_forward(self, case):
            y = np.zeros(1, dtype) + case.params.get("bias", np.zeros(1)).astype(dtype)
            for n, column in enumerate(case.params["weight"].T):
                y = (y + case.x[..., n, None].astype("float32") * column).astype(dtype)
            return y

    assert not check(Backend(), dtype, only="linear.output", effort=0.3).passed


def test_nan_never_passes_where_a_step_may_overflow():
    x = np.random.default_rng(0).normal(size=(4, 6, 16)).astype(np.float16)
    x[:2] *= 100
    layer = refnn.TransformerEncoderLayer(4, 32, param_dtype=np.float16).init(x, rng=0)
    with pytest.warns(UserWarning, match="no verdict|says little"):
        assert_matches(y := layer(x), layer, x)
    y[:2] = np.nan
    with pytest.raises(AssertionError):
        assert_matches(y, layer, x)


@pytest.mark.parametrize("name", HARDWARE)
def test_honest_arithmetic_passes(name):
    dtype = "float16" if "flush" in name else "float32"
    report = check(HARDWARE[name](), dtype, effort=0.1, only=["*.output", "*.gradients"])
    assert report.passed, str(report)


@pytest.mark.parametrize("products", ["tf32", "bfloat16"])
@pytest.mark.parametrize("target", ["linear", "attention"])
def test_narrow_products_are_named_and_pass_once_declared(target, products):
    options = {"effort": 0.1, "only": f"{target}.output"}
    assert check(Numpy(f"{products}_products"), **options).diagnoses == [f"{products}_products"]
    assert check(Numpy(f"{products}_products"), products=products, **options).passed
    assert not check(Numpy([f"{products}_products", "result_scaled"]), products=products, **options)


def test_pytorchs_autocast_is_named_and_passes_once_declared():
    torch = pytest.importorskip("torch")
    from refnn.backends.torch import to_module

    layer, x = layer_and_input("float32", 96)
    with torch.autocast("cpu", torch.bfloat16):
        y = to_module(layer, layer.parameters()).eval()(torch.tensor(x, requires_grad=True))
    assert_matches(y, layer, x, dtype="float32", products="bfloat16")
    with pytest.raises(AssertionError, match="with bfloat16 products"):
        assert_matches(y, layer, x, dtype="float32")


@pytest.mark.parametrize(
    "reference", [refnn.IrrepDense(64), refnn.Linear(64)], ids=["dense", "linear"]
)
def test_an_accumulator_may_start_at_a_large_bias(reference):
    rng = np.random.default_rng(0)
    x, weight, bias = (
        rng.normal(size=shape).astype("float32") for shape in ((64, 1, 1, 512), (512, 64), 64)
    )
    y = (bias := 60 * bias)
    for n in range(512):
        y = y + x[..., n, None] * weight[n]
    is_dense = isinstance(reference, refnn.IrrepDense)
    params = (
        {"0+.kernel": weight, "0+.bias": bias} if is_dense else {"weight": weight.T, "bias": bias}
    )
    assert_matches(y, reference.with_parameters(params), x)


def test_values_that_all_round_one_way_are_no_fault():
    case = "layer_norm.output,dtype=bfloat16,family=offset,seed=409436,features=2,weight=False"
    assert replay("numpy", f"{case},leading_axes=2,rows=5003").passed


def test_pytorchs_gelu_near_zero_is_no_fault():
    pytest.importorskip("torch")
    case = "activation.output,family=tiny,seed=442788,features=106,activation=gelu,leading_axes=3"
    case += ",rows=2"
    assert replay("torch-kernels", case).passed


def test_truncation_does_not_excuse_a_slip_of_five_parts_in_a_million():
    x = np.random.default_rng(0).normal(size=(2, 10, 32)).astype("float32")
    layer = refnn.TransformerEncoderLayer(4, 64).init(x, rng=0)
    with pytest.raises(AssertionError):
        assert_matches(layer(x) * np.float32(1 - 5e-6), layer, x)


def test_pytorchs_fused_gradient_at_sharp_logits_is_no_fault():
    pytest.importorskip("torch")
    case = (
        "attention.gradients,family=sharp_logits,seed=974261,batch=2,groups=3,queries=151,keys=72"
    )
    assert replay("torch-flash", f"{case},head_dim=8,value_dim=8,mask=float,mask_axes=BTS").passed
