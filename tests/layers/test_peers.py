"""Outputs, gradients and second derivatives against PyTorch and e3x."""

import autograd
import numpy as np
import pytest
import scipy.stats
from hypothesis import example, given, settings

import refnn
from tests.layers.helpers import (
    assert_close,
    dense_case,
    dense_cases,
    encoder_case,
    encoder_cases,
    randomized,
    tensor_cases,
)
from tests.layers.peers import e3x_answers, torch_answers, torch_layer


@settings(max_examples=200)
@given(encoder_cases())
def test_encoder_matches_torch(case):
    y, grads, second = torch_answers(case, second=True)
    assert_close(case.output(), y)
    assert_close(case.gradients(), grads)
    assert_close(case.results(), {"y": y} | {n: g for n, g in grads.items() if "mask" not in n})
    assert_close(case.hessian_product(), second, 1e-10)


@pytest.fixture(scope="module")
def e3x():
    """Skips before Hypothesis starts, which would print its example as a failing one."""
    return pytest.importorskip("e3x")


@pytest.mark.usefixtures("e3x")
@settings(max_examples=12)
@given(dense_cases())
@example(dense_case((2, 2, 16, 3)))
@example(dense_case((2, 1, 16, 3), use_bias=False))
def test_dense_matches_e3x(case):
    y, grads, second = e3x_answers(case)
    assert_close(case.results(), {"y": y, **grads})
    assert_close(case.gradients(), grads)
    assert_close(case.hessian_product(), second, 1e-10)


@pytest.mark.parametrize("parities", [1, 2])
def test_dense_takes_the_parameters_of_e3x(e3x, parities):
    jax = pytest.importorskip("jax")
    x = np.random.default_rng(0).normal(size=(parities, 9, 3)).astype(np.float32)
    y, variables = e3x.nn.Dense(4).init_with_output(jax.random.key(0), x)
    assert_close(refnn.IrrepDense(4).with_parameters(variables)(x), np.asarray(y), 1e-6)


def test_sequential_loads_a_torch_encoder():
    torch = pytest.importorskip("torch")
    case = encoder_case(src_mask="bool", padding="bool")
    peer = torch.nn.TransformerEncoder(torch_layer(case.layer, 8), 3, enable_nested_tensor=False)
    stack = randomized(refnn.Sequential([case.layer] * 3), np.random.default_rng(0))
    assert list(stack.parameters()) == list(peer.state_dict())
    peer.load_state_dict({name: torch.tensor(p) for name, p in stack.parameters().items()})
    loaded = refnn.Sequential([refnn.TransformerEncoderLayer(2, 6)] * 3)
    loaded = loaded.with_parameters(peer.state_dict())
    expected = peer(*map(torch.tensor, (case.x, *case.keywords.values())))
    assert_close(loaded(case.x, **case.keywords), expected.detach().numpy())


def assert_matches_e3x(layer, peer, inputs, dy):
    """In outputs, gradients and second derivatives, with the weights handed over by `to_flax`."""
    jax = pytest.importorskip("jax")

    def derivatives(grad, call, dot):
        def loss(arguments):
            return (dy * call(*arguments) ** 2).sum()

        return grad(loss), grad(lambda arguments: dot(grad(loss)(arguments)))

    def squares(arrays):
        return sum((array**2).sum() for array in arrays)

    ours = derivatives(
        autograd.grad,
        lambda layer, *x: layer(*x),
        lambda g: squares([*g[0].parameters().values(), *g[1:]]),
    )
    theirs = derivatives(jax.grad, peer.apply, lambda g: squares(jax.tree.leaves(g)))
    with jax.enable_x64():
        arguments = refnn.to_flax(layer), *inputs
        assert_close(layer(*inputs), np.asarray(jax.jit(peer.apply)(*arguments)))
        for own, other, bound in zip(ours, theirs, (1e-12, 1e-10), strict=True):
            (grads, *dx), (tree, *expected) = own((layer, *inputs)), jax.jit(other)(arguments)
            wanted = refnn.load(tree, layer).parameters() | dict(
                enumerate(map(np.asarray, expected))
            )
            assert_close(grads.parameters() | dict(enumerate(dx)), wanted, bound)


@pytest.mark.usefixtures("e3x")
@settings(max_examples=12)
@given(tensor_cases())
def test_tensor_matches_e3x(case):
    layer, *inputs, dy = case
    peer = pytest.importorskip("e3x").nn.Tensor(layer.max_degree, layer.include_pseudotensors)
    assert_matches_e3x(layer, peer, inputs, dy)


@pytest.mark.parametrize(
    ("parities", "options"),
    [(2, {}), (1, {"max_degree": 3, "use_bias": False}), (1, {"include_pseudotensors": False})],
)
def test_tensor_dense_matches_e3x(e3x, parities, options):
    jax, rng = pytest.importorskip("jax"), np.random.default_rng(0)
    x, peer = rng.normal(size=(2, parities, 9, 3)), e3x.nn.TensorDense(2, **options)
    layer = refnn.load(peer.init(jax.random.key(0), x), refnn.IrrepTensorDense(2, **options))
    layer = randomized(layer, rng)
    assert_matches_e3x(layer, peer, [x], rng.normal(size=layer(x).shape))


@pytest.mark.parametrize("shapes", [((2, 9), (2, 4)), ((1, 9), (1, 9))])
def test_the_tensor_kernel_starts_as_in_e3x(e3x, shapes):
    jax, inputs = pytest.importorskip("jax"), [np.zeros((*s, 3000), np.float32) for s in shapes]
    theirs = np.asarray(e3x.nn.Tensor().init(jax.random.key(0), *inputs)["params"]["kernel"])
    ours = refnn.IrrepTensor().init(*inputs, rng=0).kernel
    assert np.array_equal(ours == 0, theirs == 0)
    for path in map(tuple, np.argwhere(ours.any(-1))):
        assert scipy.stats.ks_2samp(ours[path], theirs[path]).pvalue > 1e-5


def test_the_coefficients_are_those_of_e3x(e3x):
    with pytest.importorskip("jax").enable_x64():
        theirs = np.asarray(e3x.so3.clebsch_gordan(10, 9, 10))
    assert_close(refnn.irreps.clebsch_gordan(10, 9, 10), theirs, 1e-15)
