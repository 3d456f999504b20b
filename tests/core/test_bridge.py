"""Autograd through modules: both modes, in every mix, and in unusual places."""

import dataclasses

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd import grad, make_jvp

import refnn
from tests.core.models import NET, Affine, Net, X
from tests.layers.helpers import assert_close, assert_same, finite_difference

RNG = np.random.default_rng(2)
V, W = (NET.map(lambda p: RNG.normal(size=p.shape)) for _ in range(2))
U = RNG.normal(size=X.shape)


def energy(model, x=X):
    return anp.sum(model(x))


def dot(a, b):
    a, b = a.parameters(), b.parameters()
    return sum(anp.sum(a[name] * b[name]) for name in a)


def differences(function, direction=V):
    def of_arrays(arrays):
        return function(NET.with_parameters(arrays))

    return finite_difference(of_arrays, NET.parameters(), direction.parameters(), step=2e-5)


def reverse(function, direction):
    return lambda model: dot(grad(function)(model), direction)


def forward(function, direction):
    return lambda model: make_jvp(function)(model)(direction)[1]


MODES = [reverse, forward]


def test_the_gradient_has_the_shape_of_the_model():
    grads = grad(energy)(NET)
    assert type(grads) is Net
    assert (grads.power, grads.heads["b"][1]) == (2, "a label")
    by_name = grad(lambda arrays: energy(NET.with_parameters(arrays)))(NET.parameters())
    assert_close(grads.parameters(), by_name)


@pytest.mark.parametrize("mode", MODES)
def test_first_order(mode):
    assert_close(mode(energy, V)(NET), differences(energy), 1e-8)


@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("outer", MODES)
def test_second_order(inner, outer):
    assert_close(outer(inner(energy, W), V)(NET), differences(inner(energy, W)), 1e-8)


def test_third_order():
    second = reverse(reverse(energy, W), W)
    assert_close(reverse(second, V)(NET), differences(second), 1e-8)


def on_forces(model):
    return anp.sum(grad(energy, 1)(model, X) ** 2)


def on_a_tangent(model):
    return anp.sum(make_jvp(model)(X)(U)[1] ** 2)


def after_a_step(model):
    return energy(model.map(lambda p, g: p - 0.01 * g, grad(energy)(model)))


def through_a_rebuilt_model(model):
    return dot(grad(energy)(NET.with_parameters(model.parameters())), W)


def through_backward(model):
    y, saved = model.forward(X)
    return anp.sum(model.backward(saved, y)[0] ** 2)


def through_a_layers_backward(model):
    y, saved = model.blocks[1].forward(model.first(X))
    return anp.sum(model.blocks[1].backward(saved, y)[0] ** 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "loss",
    [
        on_forces,
        on_a_tangent,
        after_a_step,
        through_a_rebuilt_model,
        through_backward,
        through_a_layers_backward,
    ],
)
def test_a_loss_that_takes_a_derivative(mode, loss):
    assert_close(mode(loss, V)(NET), differences(loss), 1e-8)


def test_the_input_gradient_of_a_parameter_gradient():
    mixed = grad(lambda x: dot(grad(energy)(NET, x), V))(X)
    assert_close(mixed, differences(lambda model: grad(energy, 1)(model, X)), 1e-8)


def test_modules_inside_containers_and_passed_twice():
    once = grad(energy)(NET)
    grads = grad(lambda d: energy(d["a"][0]) + energy(d["a"][0]))({"a": [NET], "unused": NET})
    assert grads == {"a": [once.map(np.add, once)], "unused": NET.map(np.zeros_like)}
    assert grad(lambda a, b: energy(a) + energy(b), (0, 1))(NET, NET) == (once, once)


def test_a_traced_module_acts_like_the_module():
    def loss(model):
        assert isinstance(model, Net)
        assert repr(model) == repr(NET)
        return energy(refnn.Sequential(dataclasses.replace(model, power=3)))

    expected = grad(energy)(dataclasses.replace(NET, power=3))
    assert_same(grad(loss)(NET).parameters(), expected.parameters())


def test_a_module_built_from_traced_values():
    assert grad(lambda w: Affine(w, w * w)(3.0))(5.0) == 13


def test_float32_gradients_survive_operations_that_promote():
    class Pool(refnn.Module):
        weight: refnn.Parameter

        def __call__(self, x):
            return anp.mean(anp.maximum(x * self.weight, 0), axis=0)

    model, x = Pool(np.float32([1, 2])), np.ones((2, 2), np.float32)
    dx, grads = model.backward(model.forward(x)[1], np.ones(2))
    assert_same(dx, np.float32([[0.5, 1]] * 2))
    assert_same(grads, {"weight": np.ones(2, np.float32)})
    assert autograd.elementwise_grad(lambda m: m(x))(model).weight.dtype == np.float32


def test_indices_have_no_gradient():
    dx, grads = Affine(2.0).backward(Affine(2.0).forward([1, 2])[1], [1, 1])
    assert (dx, grads) == (None, {"weight": 3})
