import autograd
import numpy as np
import pytest

import refnn

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
MODEL = refnn.Linear(2).init(X, rng=0)
CASES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.3}),
    ("SGD", {"lr": np.float64(0.1), "momentum": np.float64(0.8), "weight_decay": 0.3}),
    ("AdamW", {}),
    ("AdamW", {"lr": np.float64(0.1), "betas": (0.5, 0.7), "eps": 0.01, "weight_decay": 0.3}),
]


class Model(refnn.Module):
    linear: refnn.Linear
    scale: refnn.Parameter


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-14), ("float32", 1e-6)])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_equal_to_pytorch_step_for_step(name, options, dtype, tolerance):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    model, state = Model(MODEL, np.array(0.5)).map(lambda w: w.astype(dtype)), {}
    theirs = {n: torch.tensor(w) for n, w in model.parameters().items()}
    optimizer = getattr(torch.optim, name)(theirs.values(), **options)
    for _ in range(20):
        grads = model.map(lambda w: rng.normal(size=w.shape).astype(dtype))
        for n, g in grads.parameters().items():
            theirs[n].grad = torch.tensor(g)
        optimizer.step()
        model, state = getattr(refnn, name.lower())(model, grads, state, **options)
        for n, w in model.parameters().items():
            np.testing.assert_allclose(w, theirs[n].numpy(), tolerance, tolerance, strict=True)
    assert all(x.dtype == dtype for key, x in state.items() if key != "step")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_keeps_its_dtype_and_survives_a_zero_gradient(dtype):
    model = refnn.Linear(2, param_dtype=dtype).init(X, rng=0)
    stepped, state = refnn.adamw(model, model.map(np.zeros_like), {}, weight_decay=0)
    assert stepped == model
    assert state["exp_avg_sq.weight"].dtype == np.float32


def test_either_kind_of_gradient_serves_and_no_argument_changes():
    y, saved = MODEL.forward(X)
    _, by_hand = MODEL.backward(saved, np.ones_like(y))
    _, state = refnn.adamw(MODEL, by_hand, {})
    before = {name: x.copy() for name, x in state.items()}
    traced = autograd.grad(lambda model: model(X).sum())(MODEL)
    assert refnn.adamw(MODEL, traced, state)[0] == refnn.adamw(MODEL, by_hand, state)[0] != MODEL
    np.testing.assert_equal(state, before)


def test_momentum_may_start_late_and_stop():
    model, state, ones = MODEL, {}, MODEL.map(np.ones_like)
    for momentum in 0, 0.5, 0.5, 0:
        model, state = refnn.sgd(model, ones, state, lr=1, momentum=momentum)
    np.testing.assert_allclose(MODEL.bias - model.bias, 1 + 1 + 1.5 + 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": -1}, "lr is -1"),
        ({"betas": (0.9, 1)}, "betas is"),
        ({"betas": 0.9}, "betas is"),
        ({"state": None}, "state is a NoneType"),
        ({"state": {"step": np.array(3)}}, "no averages"),
        ({"state": refnn.sgd(MODEL, MODEL, {}, momentum=0.9)[1]}, "(?s)in state.*momentum_buffer"),
        ({"grads": {"weight": X}}, "(?s)in grads.*missing: bias.*misshapen: weight"),
        ({"grads": (1.0, MODEL)}, "grads is a tuple"),
        ({"model": {}}, "model is a dict"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        refnn.adamw(**{"model": MODEL, "grads": MODEL, "state": {}} | change)
