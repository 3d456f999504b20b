"""The embedding, the cross-entropy, and the wrapper that hands their pairs to autograd."""

import autograd
import autograd.numpy as anp
import ml_dtypes
import numpy as np
import pytest

import refnn

RNG = np.random.default_rng(0)
TABLE, DIRECTION = RNG.normal(size=(2, 6, 4))
TOKENS, LABELS = RNG.integers(5, size=(3, 7)), RNG.integers(4, size=(3, 7))


def loss(table):
    embedding = refnn.Embedding(6, 4).with_parameters({"weight": table})
    return refnn.cross_entropy(embedding(TOKENS), LABELS) ** 2


def test_value_and_two_derivatives_equal_pytorch():
    torch = pytest.importorskip("torch")

    def theirs(table):
        logits = torch.nn.functional.embedding(torch.tensor(TOKENS), table)
        return torch.nn.functional.cross_entropy(logits.swapaxes(1, 2), torch.tensor(LABELS)) ** 2

    table, grad = torch.tensor(TABLE), torch.func.grad(theirs)
    hessian = torch.func.jacrev(grad)(table).numpy()
    for got, expected in [
        (loss(TABLE), theirs(table)),
        (autograd.grad(loss)(TABLE), grad(table)),
        (autograd.hessian(loss)(TABLE), hessian),
        (autograd.make_jvp(loss)(TABLE)(DIRECTION)[1], np.sum(grad(table).numpy() * DIRECTION)),
        (
            autograd.make_jvp(autograd.grad(loss))(TABLE)(DIRECTION)[1],
            np.tensordot(hessian, DIRECTION),
        ),
    ]:
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_dtypes_are_kept(dtype):
    model = refnn.Embedding(6, 4, weight=TABLE.astype(dtype))
    value, grads = autograd.value_and_grad(lambda m: refnn.cross_entropy(m(TOKENS), LABELS))(model)
    dlogits = autograd.grad(refnn.cross_entropy)(model(TOKENS), LABELS)
    assert value.dtype == grads.weight.dtype == dlogits.dtype == dtype
    assert float(value) == pytest.approx(np.sqrt(loss(TABLE)), rel=0.01)


def test_a_frequent_token_adds_up_in_half_precision():
    model = refnn.Embedding(1, 1, param_dtype="float16").init((None,), rng=0)
    y, saved = model.forward(np.zeros(4096, int))
    dx, grads = model.backward(saved, np.ones_like(y))
    assert (dx, grads["weight"].item()) == (None, 4096)


def test_extreme_logits():
    logits = np.array([[1e4, 0, -np.inf], [-1e30, -1e30, -np.inf]], np.float32)
    value, grad = autograd.value_and_grad(refnn.cross_entropy)(logits, [1, 0])
    assert value == pytest.approx((1e4 + np.log(2)) / 2, rel=1e-6)
    np.testing.assert_array_equal(grad, [[0.5, -0.5, 0], [-0.25, 0.25, 0]])
    assert refnn.cross_entropy([0, 0], 1) == pytest.approx(np.log(2))


def test_an_embedding_takes_part_in_shape_inference():
    model = refnn.Sequential(refnn.Embedding(6, 4), refnn.Linear(3))
    assert model.output_shape((None, 7)) == (None, 7, 3)
    assert model.init(TOKENS, rng=0) == model.init((None, 7), rng=0)
    assert model.init(TOKENS, rng=0)(TOKENS[:0]).shape == (0, 7, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: refnn.Embedding(6, 4, weight=TABLE)([0, -1]), "x holds -1; .* 0 to 5"),
        (lambda: refnn.Embedding(6, 4, weight=TABLE)([6]), "x holds 6"),
        (lambda: refnn.Embedding(6, 4, weight=TABLE)([True]), "x has dtype bool"),
        (lambda: refnn.Embedding(6, 4)([0]), "call init"),
        (lambda: refnn.Embedding(7, 4, weight=TABLE), "misshapen"),
        (lambda: refnn.Embedding(7, 4).with_parameters({"weight": TABLE}), "misshapen"),
        (lambda: refnn.Embedding(0, 4), "num_embeddings is 0"),
        (lambda: refnn.cross_entropy(TABLE, [0]), r"labels has shape \(1,\); expected \(6,\)"),
        (lambda: refnn.cross_entropy(TABLE, [-100] * 6), "labels holds -100"),
        (lambda: refnn.cross_entropy(TABLE, TABLE), "labels has dtype float64"),
        (lambda: refnn.cross_entropy(TABLE[:0], []), "not empty"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def product(a, b, scale=1):
    return scale * a * b, (a, b, scale)


def test_autograd_uses_the_backward_pass_that_it_is_given():
    f = refnn.differentiable(product, lambda s, dy: (dy * s[1] * s[2], 7 * dy))
    da, db = autograd.grad(lambda a, b: anp.sum(f(a, b, scale=2)), (0, 1))(TABLE, DIRECTION)
    np.testing.assert_array_equal(da, 2 * DIRECTION)
    np.testing.assert_array_equal(db, 7)


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (np.multiply, None, r"expected \(y, saved\)"),
        (product, lambda _, dy: dy, "1 gradients; expected 2"),
        (product, lambda _, dy: (dy, dy), r"shape \(6, 4\) for argument 1; expected \(4,\)"),
    ],
)
def test_a_faulty_pair_is_explained(forward, backward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        autograd.grad(lambda b: anp.sum(refnn.differentiable(forward, backward)(TABLE, b)))(
            TABLE[0]
        )


def test_a_pair_of_python_floats_has_second_derivatives():
    cube = refnn.differentiable(lambda x: (x**3, x), lambda x, dy: 3 * x * x * dy)
    assert autograd.grad(autograd.grad(cube))(2.0) == 12
