"""The tensor product against its formula, and how it takes its arguments."""

import dataclasses

import autograd
import numpy as np
import pytest
from autograd.test_util import check_grads
from hypothesis import given, settings

import refnn
from refnn import irreps
from refnn.layers import irrep_tensor
from tests.layers.helpers import assert_close, randomized, tensor_cases

X = np.random.default_rng(0).normal(size=(5, 2, 9, 3))


def by_the_formula(x1, x2, kernel):
    """Block by block, with nothing but the table of coefficients."""
    p1, n1, p2, n2, p3, n3 = kernel.shape[:6]
    table = irreps.clebsch_gordan(n1 - 1, n2 - 1, n3 - 1)
    leading = np.broadcast_shapes(x1.shape[:-3], x2.shape[:-3])
    y = np.zeros((*leading, p3, n3**2, x1.shape[-1]))
    for a in irreps.blocks(p1, n1 - 1):
        for b in irreps.blocks(p2, n2 - 1):
            for c in (c for c in irreps.blocks(p3, n3 - 1) if c.sign == a.sign * b.sign):
                y[..., c.parity, c.components, :] += np.einsum(
                    "abc,...af,...bf,f->...cf",
                    table[a.components, b.components, c.components],
                    x1[..., a.parity, a.components, :],
                    x2[..., b.parity, b.components, :],
                    kernel[a.parity, a.degree, b.parity, b.degree, c.parity, c.degree],
                )
    return y


@given(tensor_cases())
def test_the_output_is_the_formulas_and_backward_is_its_transpose(case):
    layer, x1, x2, dy = case
    y, saved = layer.forward(x1, x2)
    assert_close(y, by_the_formula(x1, x2, layer.kernel))
    assert y.shape == layer.output_shape(x1.shape, x2.shape)
    dx1, dx2, grads = layer.backward(saved, dy)
    arrays = x1, x2, layer.kernel
    for n, gradient in enumerate([dx1, dx2, grads["kernel"]]):
        direction = np.random.default_rng(n).normal(size=arrays[n].shape)
        moved = by_the_formula(*arrays[:n], direction, *arrays[n + 1 :])
        assert gradient.shape == direction.shape
        assert np.vdot(gradient, direction) == pytest.approx(np.vdot(moved, dy), abs=1e-11)


@settings(max_examples=15)
@given(tensor_cases())
def test_second_derivatives_in_both_modes(case):
    check_grads(lambda arguments: arguments[0](*arguments[1:]))(case[:3])
    check_grads(lambda x2: case[0](case[1], x2) ** 2)(case[2])


@pytest.mark.parametrize("leading", [(), (40,), (3, 17)])
def test_blocks_change_nothing(leading, monkeypatch):
    rng = np.random.default_rng(0)
    x1, x2 = rng.normal(size=(*leading, 2, 9, 5)), rng.normal(size=(*leading[1:], 1, 4, 5))
    layer = randomized(refnn.IrrepTensor().init(x1, x2, rng=0), rng)
    gradient = autograd.grad(lambda both: (both[0](*both[1:]) ** 2).sum())

    def results():
        grads, dx1, dx2 = gradient((layer, x1, x2))
        second = autograd.grad(lambda x2: (gradient((layer, x1, x2))[1] ** 2).sum())(x2)
        return {"y": layer(x1, x2), "dx1": dx1, "dx2": dx2, "second": second, **grads.parameters()}

    whole = results()
    monkeypatch.setattr(irrep_tensor, "VALUES_PER_BLOCK", 300)
    monkeypatch.setattr(irrep_tensor, "POINTS_PER_BLOCK", 16)
    assert len(layer.forward(x1, x2)[1].job.blocks) > 1
    assert_close(results(), whole)


def test_every_way_to_init_gives_the_same_layer():
    blank, other = refnn.IrrepTensor(), X[:, :1, :4]
    layer = blank.init(X, other, rng=0)
    assert layer.kernel.shape == (2, 3, 1, 2, 2, 3, 3)
    assert layer == blank.init((X, other), rng=0) == blank.init(X, x2=other, rng=0)
    assert layer == blank.init((None, 2, 9, 3), (None, 1, 4, 3), 0)
    assert blank.init(X, 0) == blank.init(X, rng=0) == blank.init(X, X, 0)
    assert layer.output_shape((None, 1, 2, 9, 3), (7, 1, 4, 3)) == (None, 7, 2, 9, 3)

    class Product(refnn.Module):
        tensor: refnn.IrrepTensor

        def __call__(self, x):
            return self.tensor(x2=x[:, :1, :4], x1=x)

    assert Product(blank).init((None, 2, 9, 3), rng=0).tensor == layer


def test_dtypes_promote_over_both_inputs():
    layer, single = refnn.IrrepTensor().init(X, rng=0), X.astype(np.float32)
    assert layer(single, single).dtype == np.float32
    y, saved = layer.forward(single, X)
    dx1, dx2, grads = layer.backward(saved, y)
    assert [a.dtype.itemsize for a in (y, dx1, dx2, grads["kernel"])] == [8, 4, 8, 4]
    exact = layer(*[single.astype(float)] * 2).astype(np.float32)
    assert np.array_equal(dataclasses.replace(layer, precision="highest")(single, single), exact)


def test_tensor_dense_is_saved_whole_and_keeps_its_weights_under_other_options(tmp_path):
    layer = refnn.IrrepTensorDense(4, max_degree=1).init(X, rng=0)
    assert layer.output_shape((None, 2, 9, 3)) == (None, 2, 4, 4)
    refnn.save(tmp_path / "layer", layer)
    assert refnn.load(tmp_path / "layer", refnn.IrrepTensorDense(4, max_degree=1)) == layer
    assert dataclasses.replace(layer, dtype="float32")(X).dtype == np.float32
    check_grads(lambda both: both[0](both[1]))((layer.map(np.float64), X))


def test_scalars_learn_from_higher_degrees_only_through_the_product():
    def gradient(layer):
        model = refnn.Sequential(layer, irreps.gate, refnn.IrrepDense(1)).init(X, rng=0)
        return autograd.grad(lambda m: m(X)[:, 0, 0].sum())(model)[0]

    assert not gradient(refnn.IrrepDense(4)).parameters()["1-.kernel"].any()
    assert gradient(refnn.IrrepTensorDense(4)).parameters()["dense.1-.kernel"].all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer(X), "x2 is missing"),
        (lambda layer: layer(X, X[..., :2]), "last axes of one known size"),
        (lambda layer: layer(X, X[:2]), "leading axes that broadcast"),
        (lambda layer: layer(X, X[:, :1]), "the kernel is for"),
        (lambda layer: layer(X, X[:, :, :5]), "x2 must have shape"),
        (lambda layer: layer.reset()(X, X), "no parameters yet"),
        (
            lambda layer: refnn.IrrepTensor(5).init(X, rng=0),
            "max_degree is 5; expected at most 2 . 2",
        ),
        (lambda layer: refnn.IrrepTensor(-1), "max_degree is -1"),
        (lambda layer: refnn.IrrepTensor().init((1, 10**4, 1), rng=0), "the limit is"),
        (lambda layer: refnn.IrrepTensor(1).with_parameters(layer.parameters()), "misshapen"),
        (lambda layer: layer.reset().with_parameters({"kernel": X}), "kernel has shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(refnn.IrrepTensor().init(X, rng=0))
