"""Cases for both layers, and ways to differentiate and compare them."""

import dataclasses
from typing import NamedTuple

import autograd
import autograd.numpy as anp
import numpy as np
from hypothesis import strategies as st

import refnn

PADDING = "src_key_padding_mask"
SRC_MASKS = (None, "causal", "bool", "float", "bool 3-D", "float 3-D")


def silu(x):
    return x / (1 + anp.exp(-x))


def randomized(model, rng, dtype=np.float64):
    """With parameters that are nowhere 0 or 1, so that each of them matters."""
    return model.map(lambda p: (p + 0.2 * rng.normal(size=p.shape)).astype(dtype))


class Case(NamedTuple):
    layer: refnn.Module
    x: np.ndarray
    dy: np.ndarray
    keywords: dict

    def arrays(self):
        """Everything that has a gradient: the input, the parameters and the float masks."""
        masks = {n: m for n, m in self.keywords.items() if np.asarray(m).dtype.kind == "f"}
        return {"x": self.x, **self.layer.parameters(), **masks}

    def direction(self):
        rng = np.random.default_rng(1)
        return {name: rng.normal(size=a.shape) for name, a in self.arrays().items()}

    def __call__(self, arrays, by_hand=True):
        """The output. Without `by_hand`, autograd traces the forward kernels themselves."""
        layer = self.layer.with_parameters({n: arrays[n] for n in self.layer.parameters()})
        keywords = {n: arrays[n] if n in self.arrays() else v for n, v in self.keywords.items()}
        if by_hand:
            return layer(arrays["x"], **keywords)
        return layer.forward(arrays["x"], **keywords)[0]

    def gradients(self, by_hand=True):
        return autograd.make_vjp(lambda a: self(a, by_hand))(self.arrays())[0](self.dy)

    def loss(self, arrays):
        return anp.sum(self.dy * self(arrays) ** 2)

    def hessian_product(self):
        return autograd.make_hvp(self.loss)(self.arrays())[0](self.direction())

    def output(self):
        return self.layer(self.x, **self.keywords)

    def results(self):
        """The output and the gradients from `forward` and `backward`."""
        y, saved = self.layer.forward(self.x, **self.keywords)
        dx, grads = self.layer.backward(saved, self.dy)
        return {"y": y, "x": dx, **grads}

    def given(self, **keywords):
        return self._replace(keywords=self.keywords | keywords)

    def options(self, **options):
        return self._replace(layer=dataclasses.replace(self.layer, **options))


def _mask(rng, kind, shape):
    blocked = rng.random(shape) < 0.3
    return blocked if "bool" in kind else np.where(blocked, -np.inf, rng.normal(size=shape))


def encoder_case(shape=(2, 5, 8), src_mask=None, padding=None, seed=0, **options):
    rng = np.random.default_rng(seed)
    batch, length, _ = shape
    options = {"nhead": 2, "dim_feedforward": 6, "is_causal": src_mask == "causal"} | options
    layer = randomized(refnn.TransformerEncoderLayer(**options).init(shape, rng), rng)
    masks = {}
    if src_mask not in (None, "causal"):
        leading = (batch * layer.nhead,) if "3-D" in src_mask else ()
        masks["src_mask"] = _mask(rng, src_mask, (*leading, length, length))
    if padding:
        masks[PADDING] = _mask(rng, padding, (batch, length))
    return Case(layer, rng.normal(size=shape), rng.normal(size=shape), masks)


def dense_case(shape=(3, 2, 9, 4), features=5, seed=0, **options):
    rng = np.random.default_rng(seed)
    layer = randomized(refnn.IrrepDense(features, **options).init(shape, rng), rng)
    return Case(layer, rng.normal(size=shape), rng.normal(size=(*shape[:-1], features)), {})


@st.composite
def encoder_cases(draw, activations=("relu", "gelu", "gelu_tanh", silu), dropout=False):
    # Hypothesis favours simple values, and would seldom combine many options.
    seed = draw(st.integers(0, 2**32))
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    nhead = pick(1, 2, 3, 4)
    head_size = -(-4 // nhead) + pick(0, 1, 3)  # a narrower layer norm is ill-conditioned
    case = encoder_case(
        (pick(1, 2, 3), pick(1, 2, 4, 7), nhead * head_size),
        pick(*SRC_MASKS),
        pick(None, "bool", "float"),
        seed,
        nhead=nhead,
        dim_feedforward=pick(1, 5, 12),
        dropout=pick(0, 0.1, 0.5, 1),
        activation=pick(*activations),
        layer_norm_eps=pick(0, 1e-12, 1e-5, 0.3),
        norm_first=pick(False, True),
        bias=pick(False, True),
        norm_scale=pick(False, True),
    )
    return case.given(training=True, rng=seed) if dropout else case


@st.composite
def dense_cases(draw):
    leading = draw(st.lists(st.integers(1, 3), max_size=3))
    layout = draw(st.sampled_from([1, 2])), draw(st.integers(1, 4)) ** 2, draw(st.integers(1, 6))
    features, seed = draw(st.integers(1, 6)), draw(st.integers(0, 99))
    return dense_case((*leading, *layout), features, seed, use_bias=draw(st.booleans()))


def assert_close(got, expected, bound=1e-12):
    """Each tensor is within `bound` of its own scale. Takes arrays, or dicts of them."""
    if not isinstance(expected, dict):
        got, expected = {"": got}, {"": expected}
    assert got.keys() == expected.keys()
    scales = {name: np.abs(e).max(initial=0) for name, e in expected.items()}
    largest = max(scales.values())
    for name, scale in scales.items():
        assert np.shape(got[name]) == np.shape(expected[name]), name
        # A tensor that is zero in exact arithmetic has only rounding noise for a scale.
        scale = scale if scale > 1e-13 * largest else largest
        error = np.abs(got[name] - expected[name]).max(initial=0)
        assert error <= bound * scale, f"{name}: error {error:.2g} at scale {scale:.2g}"


def assert_same(got, expected):
    """Equal in dtype, shape and every value, none of which is NaN."""
    if not isinstance(expected, dict):
        got, expected = {"": got}, {"": expected}
    assert got.keys() == expected.keys()
    for name in expected:
        assert got[name].dtype == expected[name].dtype, name
        assert np.array_equal(got[name], expected[name]), name


def finite_difference(function, arrays, direction, step=1e-4):
    """The derivative along `direction`, by a fourth-order rule, of an array or a dict of them."""
    values = [
        function({name: arrays[name] + n * step * direction[name] for name in direction})
        for n in (2, 1, -1, -2)
    ]

    def rule(a, b, c, d):
        return (8 * (b - c) - (a - d)) / (12 * step)

    if isinstance(values[0], dict):
        return {name: rule(*(value[name] for value in values)) for name in values[0]}
    return rule(*values)


@st.composite
def tensor_cases(draw):
    """A layer, x1, x2 and dy, where the leading axes of the inputs may have to broadcast."""
    rng, features = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(1, 3))
    degrees = [draw(st.integers(0, 3)) for _ in range(2)]
    leading = draw(
        st.sampled_from([((), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,)), ((0,), (1,))])
    )
    x1, x2 = (
        rng.normal(size=(*sizes, draw(st.integers(1, 2)), (degree + 1) ** 2, features))
        for sizes, degree in zip(leading, degrees, strict=True)
    )
    layer = refnn.IrrepTensor(draw(st.none() | st.integers(0, sum(degrees))), draw(st.booleans()))
    layer = randomized(layer.init(x1, x2, rng=0), rng)
    return layer, x1, x2, rng.normal(size=layer.output_shape(x1.shape, x2.shape))
