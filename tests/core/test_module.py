"""Modules as values: their parameters, init, and repr."""

import copy
import dataclasses
import functools
from typing import Generic, TypeVar

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import refnn
from refnn import initializers
from tests.core.models import BLANK, NET, Affine, Net, Scale, X
from tests.layers.helpers import assert_same


def test_parameters_are_found_in_fields_tuples_and_dicts():
    shapes = {name: p.shape for name, p in NET.parameters().items() if "blocks.1" not in name}
    assert shapes == {
        "first.weight": (4, 5),
        "first.bias": (4,),
        "blocks.0.weight": (4,),
        "heads.a.weight": (1, 4),
        "heads.a.bias": (1,),
        "heads.b.0.weight": (2, 4),
        "heads.b.0.bias": (2,),
    }
    assert BLANK.with_parameters(NET.parameters()) == NET
    assert NET.map(lambda a, b: a - b, NET) == NET.map(np.zeros_like) != NET


def test_a_module_owns_its_arrays():
    weight = np.ones(2)
    module = Affine(weight)
    weight[0] = 5
    assert module.weight.tolist() == [1, 1]
    for each in module, copy.deepcopy(module), module.map(np.negative):
        assert not each.weight.flags.writeable
    with pytest.raises(dataclasses.FrozenInstanceError):
        module.weight = weight


def test_a_parameter_of_none_is_omitted():
    module = Affine(3.0)
    assert list(module.parameters()) == ["weight"]
    assert module.init(X).with_parameters({"weight": 2.0})(4.0) == 8
    assert autograd.grad(lambda m: m(4.0))(module) == Affine(4.0)


def test_init_infers_sizes_through_a_composite():
    assert BLANK.init((None, None, 5), rng=0) == BLANK.init(X, rng=0) != BLANK.init(X, rng=1)
    assert not BLANK.parameters()
    for model in BLANK, NET:
        assert model.output_shape((None, 7, 5)) == (None, 7, 2)


def test_init_fills_gaps_and_never_replaces():
    grown = dataclasses.replace(NET, heads=BLANK.heads).init(X, rng=0)
    assert (grown.first, grown.blocks) == (NET.first, NET.blocks)
    assert grown(X).shape == (2, 3, 2)
    assert NET.init(X, rng=0) == NET
    assert NET.first.init(X, rng=0) == NET.first
    assert NET.reset() == BLANK
    half = dataclasses.replace(NET.first, bias=None).init(X, rng=0)
    assert_same(half.weight, NET.first.weight)
    assert half.bias.shape == (4,)


def test_init_reaches_a_module_that_is_never_called():
    class Table(refnn.Module):
        rows: np.ndarray = refnn.Parameter((3, 5), initializers.ones)

    class Positions(refnn.Module):
        table: Table

        def __call__(self, x):
            return x + self.table.rows

    assert_same(Positions(Table()).init(X)(X), X + 1)


@pytest.mark.filterwarnings("error")
def test_init_through_a_model_that_takes_a_gradient():
    class Forces(refnn.Module):
        energy: refnn.Module

        def __call__(self, x):
            return -autograd.grad(lambda x: self.energy(x).sum())(x)

    model = Forces(refnn.Linear(1)).init((None, 5), rng=0)
    assert_same(model(np.ones((1, 5), np.float32)), -model.energy.weight)


def test_a_module_may_be_generic():
    part = TypeVar("part")

    class Wrapper(refnn.Module, Generic[part]):
        inner: part

    assert list(Wrapper[Affine](Affine(1.0)).parameters()) == ["inner.weight"]


def test_repr_shows_options_shapes_and_functions():
    model = refnn.Sequential(refnn.Linear(2).init((3,)), anp.tanh, Scale())
    assert repr(model).splitlines() == [
        "Sequential()",
        "  layers.0: Linear(features=2, use_bias=True, dtype=None, param_dtype=float32)",
        "    weight: float32[2, 3]",
        "    bias: float32[2]",
        "  layers.1: tanh",
        "  layers.2: Scale()",
        "    (no parameters yet)",
    ]
    assert repr(refnn.Sequential(anp.tanh)) == "Sequential(layers=(tanh,))"
    assert repr(NET).startswith("Net(power=2)\n  first: Linear(")
    assert "<td>layers.0.weight</td><td>(2, 3)</td>" in model._repr_html_()


def cached():
    class Cached(refnn.Module):
        total = functools.cached_property(lambda self: 0)


def test_init_takes_a_whole_batch_and_a_table_that_is_only_read():
    class Model(refnn.Module):
        positions: refnn.Module
        scale: refnn.Module

        def __call__(self, batch):
            return self.scale(x=batch["x"] + self.positions.weight[:3])

    batch = {"x": X}
    assert Model(refnn.Embedding(10, 5), Scale()).init(batch, rng=0)(batch).shape == X.shape


@pytest.mark.parametrize("module", [refnn.Activation(anp.exp), refnn.Sequential(anp.exp)])
def test_changing_an_output_changes_no_gradient(module):
    y, saved = module.forward(np.zeros(2))
    y -= 1
    assert module.backward(saved, np.ones(2))[0].tolist() == [1, 1]


def test_a_model_trains_beside_a_part_that_init_skipped():
    model = dataclasses.replace(NET, heads=NET.heads | {"unused": refnn.Linear(1)})
    stepped, _ = refnn.sgd(model, autograd.grad(lambda m: m(X).sum())(model), {})
    assert stepped.first != model.first


def table(rows):
    class Table(refnn.Module):
        rows: np.ndarray = refnn.Parameter((3,), initializers.ones)

    return Table(rows)


scaled = refnn.differentiable(lambda x, k: (x * k, k), lambda k, dy: dy * k)

ERRORS = {
    "misshapen: rows": lambda: table([1.0]),
    "The width is inferred": lambda: refnn.LayerNorm(8),
    "keyword argument 'seed'": lambda: refnn.Linear(2).init(X, seed=0),
    "differentiating the keyword k": lambda: autograd.grad(lambda k: scaled(k, k=k))(3.0),
    "model has no parameters": lambda: refnn.adamw(BLANK, BLANK, {}),
    "call init": lambda: Scale()(X),
    "both shape and init": lambda: refnn.Parameter((3,)),
    "shape is 3": lambda: refnn.Parameter(3, initializers.ones),
    "key without a dot": lambda: Net(Scale(), (), {"a.b": Scale()}),
    "needs a plain property": cached,
    "missing: first.weight": lambda: NET.with_parameters({}),
    "misshapen: weight": lambda: Affine([1.0]).map(np.add, Affine([1.0, 2.0])),
    "map takes modules": lambda: NET.map(np.add, NET.parameters()),
    "use its parameters": lambda: np.asarray(NET),
    "second result of forward": lambda: NET.backward(NET.forward(X), X),
    "saved is from another module": lambda: Affine(1.0).backward(Affine(2.0).forward(X)[1], X),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()
