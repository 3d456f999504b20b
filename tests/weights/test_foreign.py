import numpy as np
import pytest
import safetensors.numpy

import refnn

X = np.random.default_rng(0).normal(size=(2, 5, 8))
LAYER = refnn.TransformerEncoderLayer(2, 12)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def torch_model(torch, stack=False, **options):
    model = torch.nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, **options)
    if stack:
        model = torch.nn.TransformerEncoder(model, 2, torch.nn.LayerNorm(8), False)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_pytorch_there_and_back(torch, tmp_path, dtype, stack, bias):
    from safetensors.torch import load_file, save_file

    theirs = torch_model(torch, stack, bias=bias, norm_first=True).to(getattr(torch, dtype))
    template = refnn.TransformerEncoderLayer(2, 12, norm_first=True, bias=bias, norm_scale=True)
    if stack:
        template = refnn.TransformerEncoder([template] * 2, refnn.LayerNorm())
    save_file(theirs.state_dict(), tmp_path / "theirs")
    ours = refnn.load(dict(theirs.named_parameters()), template)
    assert ours == refnn.load(tmp_path / "theirs", template)
    assert {x.dtype.name for x in ours.parameters().values()} == {dtype}

    refnn.save(tmp_path / "ours", ours)
    torch.testing.assert_close(load_file(tmp_path / "ours"), theirs.state_dict(), rtol=0, atol=0)

    padding = np.arange(5) >= np.array([[5], [3]])
    expected = theirs.double()(torch.tensor(X), src_key_padding_mask=torch.tensor(padding))
    got = ours(X, src_key_padding_mask=padding)
    np.testing.assert_allclose(got, expected.detach(), rtol=0, atol=1e-12)


def test_mismatches_point_to_their_cause(torch):
    weights = torch_model(torch, bias=False).state_dict()
    for template in LAYER, refnn.TransformerEncoderLayer(2, 12, bias=False):
        with pytest.raises(ValueError, match="norm_scale=True"):
            refnn.load(weights, template)
    with pytest.raises(ValueError, match=r"(?s)surplus: norm\.weight.*refnn\.TransformerEncoder\("):
        refnn.load(torch_model(torch, stack=True).state_dict(), refnn.Sequential(LAYER, LAYER))
    with pytest.raises(TypeError, match="state_dict"):
        refnn.load(torch_model(torch), LAYER)


def test_a_mismatch_lists_every_kind_together():
    weights = LAYER.init(X, rng=0).parameters() | {"extra": X, "linear1.bias": np.zeros(3)}
    del weights["norm2.bias"]
    with pytest.raises(ValueError, match=r"(?s)missing: norm2.*surplus: extra.*misshapen: linear1"):
        refnn.load(weights, LAYER)


def test_mlr3torch_there_and_back(tmp_path):
    layer = LAYER.init(X, rng=0)
    refnn.save(tmp_path / "ours", layer, prefix="layer.")
    theirs = safetensors.numpy.load_file(tmp_path / "ours")
    assert theirs.keys() == {f"layer.{name}" for name in layer.parameters()}
    for source in theirs, tmp_path / "ours":
        assert refnn.load(source, LAYER, prefix="layer.") == layer
        with pytest.raises(ValueError, match=r"prefix='layer\.'"):
            refnn.load(source, LAYER)


@pytest.mark.parametrize("parities", [1, 2])
def test_e3x_there_and_back(parities):
    jax, e3x = pytest.importorskip("jax"), pytest.importorskip("e3x")
    x = np.random.default_rng(0).normal(size=(3, parities, 4, 5)).astype(np.float32)
    theirs = e3x.nn.Dense(2, bias_init=jax.nn.initializers.ones)
    params = theirs.init(jax.random.key(0), x)
    ours = refnn.load(params, refnn.IrrepDense(2))
    np.testing.assert_allclose(ours(x), theirs.apply(params, x), rtol=0, atol=1e-5)
    np.testing.assert_equal(refnn.to_flax(ours), jax.tree.map(np.asarray, params))
    outer = {"params": {"Dense_0": params["params"], "other": {"kernel": x}}}
    assert refnn.load(outer, refnn.IrrepDense(2), prefix="Dense_0.") == ours


def test_a_stack_draws_each_layer_apart_and_refuses_pytorchs_signature():
    stack = refnn.TransformerEncoder([LAYER] * 2, refnn.LayerNorm()).init((None, None, 8), rng=0)
    assert stack[0] != stack[1]
    np.testing.assert_array_equal(stack(X), stack.norm(stack[1](stack[0](X))))
    with pytest.raises(TypeError, match=r"\[layer\] \* 6"):
        refnn.TransformerEncoder(LAYER, 6)
