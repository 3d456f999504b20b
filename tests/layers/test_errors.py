"""Bad input gets one error that says what to change."""

import dataclasses
import re

import autograd
import numpy as np
import pytest

from refnn import Activation, Dropout, IrrepDense, LayerNorm, Linear, SelfAttention
from refnn import TransformerEncoderLayer as Encoder
from tests.layers.helpers import dense_case, encoder_case

ENCODER, X = encoder_case()[:2]  # (2, 5, 8), with 2 heads
DENSE, FEATURES = dense_case()[:2]  # (3, 2, 9, 4) -> 5
CAUSAL = dataclasses.replace(ENCODER, is_causal=True)


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        (Encoder, "nhead", [0, -1, 2.0, True, "2", None]),
        (Encoder, "dim_feedforward", [0, 1.5, np.nan]),
        (Encoder, "dropout", [-0.1, 1.1, np.nan, True, None]),
        (Encoder, "activation", ["swish", None, Activation, Linear(2)]),
        (Encoder, "layer_norm_eps", [-1e-5, np.nan, np.inf]),
        *[(Encoder, flag, [1, "no"]) for flag in ("norm_first", "bias", "is_causal", "norm_scale")],
        (Encoder, "dtype", [int, complex, "float8", np.longdouble(1)]),
        (IrrepDense, "param_dtype", [None, int]),
        (IrrepDense, "features", [0, 2.5]),
        (IrrepDense, "use_bias", [None]),
        (IrrepDense, "precision", ["HIGHEST", 1]),
        (IrrepDense, "kernel_init", ["lecun"]),
        (IrrepDense, "bias_init", [0]),
        (Linear, "features", [0]),
        (LayerNorm, "eps", [-1]),
        (Dropout, "rate", [2]),
        (SelfAttention, "nhead", [0]),
    ],
)
def test_options(kind, name, values):
    required = {Encoder: {"nhead": 2}, IrrepDense: {"features": 2}}.get(kind, {})
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} is .*expected"):
            kind(**required | {name: value})


def learned_activation():
    autograd.grad(lambda slope: Activation(lambda x: slope * x)(X).sum())(1.0)


ERRORS = {
    "call init": lambda: Encoder(2)(X),
    "IrrepDense has no parameters yet": lambda: IrrepDense(2).forward(FEATURES),
    "linear2 has no parameters yet": lambda: Encoder(2).linear2,
    "pass x[None]": lambda: ENCODER(X[0]),
    "expected 3 axes": lambda: ENCODER.output_shape((None, 8)),
    "so 4 features; the parameters are for 8": lambda: ENCODER(X[..., :4]),
    "such as 2 or 4": lambda: Encoder(3).init(X),
    "nhead is 5": lambda: Encoder(5, 6).with_parameters(ENCODER.parameters()),
    "nhead is 7": lambda: dataclasses.replace(ENCODER, nhead=7),
    "last axis of known size": lambda: Encoder(2).init((2, 5, None)),
    "write None for an unknown": lambda: Encoder(2).init((-1, 5, 8)),
    "shape is an array": lambda: ENCODER.output_shape(X),
    "x has dtype complex128": lambda: ENCODER(X + 0j),
    "x is not an array of numbers": lambda: ENCODER([[1], [2, 3]]),
    "(4, 5, 5)": lambda: ENCODER(X, np.zeros((2, 5, 5))),
    "(batch, sequence) = (2, 5)": lambda: ENCODER(X, None, np.zeros((5, 2))),
    "True means blocked": lambda: ENCODER(X, np.zeros((5, 5), int)),
    "`mask == 0`": lambda: ENCODER(X, None, np.ones((2, 5), np.uint8)),
    "src_mask holds nan": lambda: ENCODER(X, np.full((5, 5), np.nan)),
    "src_key_padding_mask holds inf": lambda: ENCODER(X, None, np.full((2, 5), np.inf)),
    "pass no src_mask": lambda: CAUSAL(X, np.zeros((5, 5))),
    "pass a seed": lambda: ENCODER(X, training=True),
    "rng is -1": lambda: ENCODER(X, training=True, rng=-1),
    "training is 'no'": lambda: ENCODER(X, training="no"),
    "expected the output's shape": lambda: ENCODER.backward(ENCODER.forward(X)[1], X[0]),
    "second result of forward": lambda: ENCODER.backward(ENCODER.forward(X), X),
    "saved is from another module": lambda: ENCODER.backward(CAUSAL.forward(X)[1], X),
    "nearest valid sizes are 4 and 9": lambda: DENSE(FEATURES[:, :, :5]),
    "got (9, 4)": lambda: DENSE(FEATURES[0, 0]),
    "got (3, 9, 4)": lambda: IrrepDense(2).init((3, 9, 4)),
    "so P = 1 and max_degree = 2": lambda: DENSE(FEATURES[:, :1]),
    "so P = 2 and max_degree = 1": lambda: DENSE(FEATURES[:, :, :4]),
    "so 3 features": lambda: DENSE(FEATURES[..., :3]),
    "surplus: 0+.bias": lambda: IrrepDense(5, False).with_parameters(DENSE.parameters()),
    "surplus: 3+.kernel": lambda: DENSE.with_parameters(DENSE.parameters() | {"3+.kernel": X}),
    "missing: 1-.kernel": lambda: IrrepDense(5).with_parameters(
        {name: p for name, p in DENSE.parameters().items() if name != "1-.kernel"}
    ),
    "linear1.weight is (6, 8), expected (7, 8)": lambda: Encoder(2, 7).with_parameters(
        ENCODER.parameters()
    ),
    "surplus: self_attn.in_proj_bias": lambda: dataclasses.replace(ENCODER, bias=False),
    "parameter 'weight' has dtype complex": lambda: Linear(1).with_parameters({"weight": [[1j]]}),
    "expected a dict of arrays": lambda: ENCODER.with_parameters(ENCODER),
    "gave shape ()": lambda: IrrepDense(2, bias_init=lambda *_: 0).init(FEATURES),
    "activation returned shape ()": lambda: Activation(lambda x: x.sum())(X),
    "activation returned complex": lambda: Activation(lambda x: 1j * x)(X),
    "floats, from autograd.numpy": lambda: Activation(lambda x: np.where(x > 0, x, 0))(X),
    "write it with autograd.numpy": lambda: Activation(lambda x: np.array(x, float))(X),
    "function of its input alone": learned_activation,
    "steps has ['norm3']": lambda: ENCODER.with_steps({"norm3": ENCODER.steps["norm1"]}),
    "expected Step(forward, backward)": lambda: ENCODER.with_steps({"activation": np.tanh}),
}


@pytest.mark.filterwarnings("ignore:Output seems independent of input")
@pytest.mark.parametrize("message", ERRORS)
def test_calls(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        ERRORS[message]()
