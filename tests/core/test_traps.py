"""Habits that could lose weights or give a wrong gradient: each is right, or refused."""

import copy
import dataclasses
import pickle
import threading

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import refnn
from refnn import initializers
from tests.core.models import Affine, Scale
from tests.layers.helpers import assert_close, assert_same, encoder_case

LAYER, X, DY, _ = encoder_case(dropout=0.5)
OTHER = encoder_case(dropout=0.5, seed=1).layer
PADDED = np.arange(5) >= np.array([[3], [5]])


def gradient(loss, model):
    return autograd.grad(lambda m: anp.sum(loss(m) * DY))(model).parameters()


class Pair(refnn.Module):
    first: refnn.Module
    second: refnn.Module

    def __call__(self, x, seed):
        return self.second(self.first(x, True, seed), training=True, rng=seed)


class Noise(refnn.Module):
    def __call__(self, x, training, rng):
        return x * (np.random.default_rng(rng).random(x.shape) < 0.5)


@pytest.mark.parametrize("part", [refnn.Dropout(0.5), Noise()])
@pytest.mark.parametrize("seed", [3, [3, 4], np.int64(3), np.random.SeedSequence(3)])
def test_a_seed_that_is_handed_to_several_parts_is_one_stream(part, seed):
    y = Pair(part, part)(np.ones(4000), seed)
    assert abs((y > 0).mean() - 0.25) < 0.03
    assert_same(y, Pair(part, part)(np.ones(4000), np.random.default_rng(seed)))


class Wrapper(refnn.Module):
    inner: refnn.Module

    def __call__(self, x):
        return x + self.inner(x)


@pytest.mark.parametrize(
    ("part", "keywords"),
    [
        (Wrapper(LAYER), {"src_key_padding_mask": PADDED}),
        (Wrapper(Wrapper(refnn.Sequential(LAYER))), {"src_mask": np.eye(5) > 0}),
        (Wrapper(LAYER), {"training": True, "rng": 0}),
        (lambda x: refnn.Dropout(0.5)(x), {"training": True, "rng": 0}),
    ],
)
def test_a_stack_refuses_to_drop_a_keyword(part, keywords):
    with pytest.raises(TypeError, match=f"layer 0 .* does not take {next(iter(keywords))}"):
        refnn.Sequential(part, OTHER)(X, **keywords)


def test_a_wrapper_may_do_without_a_keyword_that_changes_nothing():
    class Own(Wrapper):
        def __call__(self, x):
            return self.inner(x, None, None, training=False)

    plain = Wrapper(refnn.Sequential(LAYER.norm1, refnn.Dropout(0)))
    stack = refnn.Sequential(plain, Own(LAYER), OTHER)
    keywords = {"src_key_padding_mask": PADDED, "training": True, "rng": 0}
    assert_same(stack(X, **keywords), OTHER(LAYER(plain(X)), **keywords))


@dataclasses.dataclass
class Plain:
    layer: refnn.Module

    def __call__(self, x):
        return self.layer(x)


class WithAttribute(refnn.Module):
    shared = LAYER

    def __call__(self, x):
        return self.shared(x)


@pytest.mark.parametrize(
    "part", [lambda x: LAYER(x), Plain(LAYER), Plain(LAYER.reset()), WithAttribute()]
)
def test_a_hidden_layer_is_refused(part):
    model = refnn.Sequential(part, OTHER)
    for use in model, model.init, lambda x: gradient(lambda m: m(x), model):
        with pytest.raises(TypeError, match="neither trained nor saved"):
            use(X)


def test_layers_that_are_arguments_or_made_in_the_call_are_not_hidden():
    class Model(refnn.Module):
        layer: refnn.Module

        def __call__(self, x, teacher):
            tied = refnn.Linear(8, False, weight=self.layer.linear1.weight.T)
            return tied(self.layer.linear1(teacher[0](x)))

    assert gradient(lambda m: m(X, [OTHER]), Model(LAYER))["layer.linear1.weight"].all()


TWINS = refnn.Sequential(LAYER, LAYER)


@pytest.mark.parametrize(
    "model",
    [TWINS, TWINS.map(np.float32), TWINS.init(X), pickle.loads(pickle.dumps(TWINS))],
)
def test_one_layer_in_two_places_is_not_untied(model):
    for update in (
        lambda: refnn.sgd(model, model, {}),
        lambda: model.map(np.subtract, model),
        lambda: refnn.flatten(model),
    ):
        with pytest.raises(ValueError, match=r"layers.0 and layers.1 are one layer"):
            update()


def test_copies_of_a_layer_train_apart():
    for model in refnn.Sequential(LAYER, copy.copy(LAYER)), refnn.TransformerEncoder([LAYER] * 2):
        first, second = refnn.sgd(model, gradient(lambda m: m(X), model), {})[0]
        assert first != second


class Derived(refnn.Module):
    weight: np.ndarray = refnn.Parameter((8,), initializers.normal())
    gain: float = 2.0

    def __post_init__(self):
        object.__setattr__(self, "gain", 3 * self.gain)
        object.__setattr__(self, "offset", np.random.default_rng().normal())
        if self.weight is not None:
            object.__setattr__(self, "square", self.weight**2)

    def __call__(self, x):
        return self.gain * self.square * x + self.offset


def test_values_from_post_init_follow_the_parameters(tmp_path):
    model = Derived().init(X, rng=0)
    doubled = model.map(lambda p: 2 * p)
    assert (doubled.gain, doubled.offset) == (6, model.offset)
    assert_same(doubled.square, 4 * model.square)
    expected = 12 * model.weight * (X * DY).sum((0, 1))
    assert_close(gradient(lambda m: m(X), model)["weight"], expected, 1e-6)
    refnn.save(tmp_path / "file", doubled)
    assert_same(refnn.load(tmp_path / "file", Derived()).square, doubled.square)


class Checkpointed(refnn.Module):
    blocks: tuple

    def __call__(self, x, rng, wrap):
        for block in self.blocks:
            x = wrap(lambda part, h: part(part(h, training=True, rng=rng), None, None, True, rng))(
                block, x
            )
        return x


@pytest.mark.parametrize("rng", [lambda: 0, lambda: np.random.default_rng(0)])
@pytest.mark.parametrize("depth", [1, 2])
def test_checkpoints_keep_gradients_and_dropout(rng, depth):
    def wrap(function):
        return autograd.checkpoint(function if depth == 1 else autograd.checkpoint(function))

    model = Checkpointed((LAYER, OTHER))
    expected = gradient(lambda m: m(X, rng(), lambda function: function), model)
    assert_close(gradient(lambda m: m(X, rng(), wrap), model), expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m: autograd.checkpoint(lambda h: m[1](h))(m[0](X)),
        lambda m: autograd.checkpoint(lambda rest, h: rest(h))(m[1:], m[0](X)),
    ],
)
def test_a_part_that_a_checkpoint_cannot_see_is_refused(loss):
    with pytest.raises(TypeError, match="argument of its own"):
        gradient(loss, refnn.Sequential(LAYER, OTHER))


@pytest.mark.parametrize("operator", [autograd.jacobian, autograd.hessian])
def test_jacobians_need_a_vector(operator):
    model = Affine([1.0, 2.0])
    with pytest.raises(TypeError, match=r"refnn\.flatten"):
        operator(lambda m: anp.sum(m(3.0) ** 2))(model)
    vector, unflatten = refnn.flatten(model)
    found = operator(lambda v: anp.sum(unflatten(v)(3.0) ** 2))(vector)
    assert found.tolist() in ([18, 36], [[18, 0], [0, 18]])


@pytest.mark.parametrize("shape", [(), (1,), (2, 1), (1, 3)])
def test_a_parameter_that_would_broadcast_is_refused(shape):
    with pytest.raises(ValueError, match="weight of this Scale has shape"):
        Scale().with_parameters({"weight": np.ones(shape)})(np.ones((2, 3)))


def test_a_layer_checks_shapes_that_map_changed():
    LAYER(X)
    with pytest.raises(ValueError, match="in_proj_bias"):
        LAYER.map(lambda p: p if p.ndim > 1 else p[:1])(X)


def test_a_table_may_be_longer_than_its_input():
    class Positions(refnn.Module):
        table: np.ndarray = refnn.Parameter(lambda _, shape: shape[1:], initializers.ones)

        def __call__(self, x):
            return x + self.table[: x.shape[1]]

    assert_same(Positions().init(X)(X[:, :1]), X[:, :1] + 1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, bool])
def test_integers_are_not_weights(dtype):
    with pytest.raises(TypeError, match=np.dtype(dtype).name):
        LAYER.with_parameters({n: p.astype(dtype) for n, p in LAYER.parameters().items()})


def test_an_update_keeps_the_dtype():
    model = LAYER.map(np.float32)
    for stepped in (
        model.map(lambda p, g: p - np.float64(0.1) * g, LAYER),
        model.updated({"norm1.bias": np.zeros(8)}),
    ):
        assert {p.dtype.name for p in stepped.parameters().values()} == {"float32"}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_reduction_whose_where_autograd_would_ignore_is_refused(reduction):
    with pytest.raises(TypeError, match="masked_mean"):
        gradient(lambda m: getattr(m(X), reduction)(where=~PADDED[..., None]), LAYER)


def test_nested_derivatives_survive_another_threads_trace():
    entered, leave = threading.Event(), threading.Event()
    other = threading.Thread(
        target=autograd.grad(lambda x: (entered.set(), leave.wait(), x)[2]), args=[1.0]
    )
    other.start()
    entered.wait()

    def outer(model):
        leave.set()
        other.join()
        return autograd.grad(lambda x: model(x) ** 2)(1.0)

    assert autograd.grad(outer)(Affine(3.0)).weight == 12


def test_a_built_in_layer_may_gain_a_parameter_and_a_call():
    class Gained(refnn.Linear):
        gain: np.ndarray = refnn.Parameter((), initializers.ones)

        def __call__(self, x):
            return self.gain * super().__call__(x)

    layer = Gained(8).init(X, rng=0).map(np.float64).updated({"gain": 2.0})
    _, grads = layer.backward(layer.forward(X)[1], DY)
    assert_close(grads["gain"], (layer(X) * DY).sum() / 2)
    assert_close(grads["bias"], 2 * DY.sum((0, 1)))


def test_modules_with_initialisers_pickle_copy_and_compare():
    def make():
        return refnn.Sequential(
            refnn.Embedding(4, 8, weight_init=initializers.normal(0.02)),
            refnn.Linear(3, bias_init=initializers.uniform(0.1)),
        ).frozen("layers.0.*")

    for model in make(), make().init((2,), rng=0):
        assert pickle.loads(pickle.dumps(model)) == copy.deepcopy(model) == model
    assert make() == make() != make().unfrozen()
