"""Outputs, gradients and second derivatives against PyTorch and e3x."""

import numpy as np
import pytest
from hypothesis import example, given, settings

import refnn
from tests.layers.helpers import (
    assert_close,
    dense_case,
    dense_cases,
    encoder_case,
    encoder_cases,
    randomized,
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
