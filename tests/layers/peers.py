"""Run a case through PyTorch's training path or through e3x, in float64."""

import functools

import numpy as np
import pytest

from refnn.weights.foreign import nested
from tests.layers.helpers import PADDING, silu


def torch_layer(layer, width):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    activations = {
        "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
        silu: functional.silu,
    }
    peer = torch.nn.TransformerEncoderLayer(
        width,
        layer.nhead,
        layer.dim_feedforward,
        dropout=0.0,
        activation=activations.get(layer.activation, layer.activation),
        layer_norm_eps=layer.layer_norm_eps,
        batch_first=True,
        norm_first=layer.norm_first,
        bias=layer.bias,
        dtype=torch.float64,
    )
    if not (layer.bias or layer.norm_scale):
        peer.norm1.weight = peer.norm2.weight = None
    peer.load_state_dict({name: torch.tensor(p) for name, p in layer.parameters().items()})
    return peer.train()


def torch_answers(case, second=False):
    """The output, `case.gradients()`, and with `second`, `case.hessian_product()`."""
    torch = pytest.importorskip("torch")
    _, length, width = case.x.shape
    peer = torch_layer(case.layer, width)
    leaves = {name: torch.tensor(a, requires_grad=True) for name, a in case.arrays().items()}
    leaves |= dict(peer.named_parameters())
    masks = dict(case.keywords)
    if case.layer.is_causal:
        masks["src_mask"] = ~np.tri(length, dtype=bool)
    for name, mask in masks.items():  # PyTorch warns unless both masks have one dtype
        masks[name] = leaves[name] if name in leaves else torch.tensor(np.where(mask, -np.inf, 0))

    def gradients(scalar, again=False):
        grads = torch.autograd.grad(
            scalar, list(leaves.values()), retain_graph=True, create_graph=again
        )
        return dict(zip(leaves, grads, strict=True))

    def plain(tensors):
        return {name: tensor.detach().numpy() for name, tensor in tensors.items()}

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y, dy = peer(leaves["x"], masks.get("src_mask"), masks.get(PADDING)), torch.tensor(case.dy)
    answers = [y.detach().numpy(), plain(gradients((y * dy).sum()))]
    if second:
        first = gradients((dy * y**2).sum(), again=True)
        along = sum((first[name] * torch.tensor(v)).sum() for name, v in case.direction().items())
        answers.append(plain(gradients(along)))
    return answers


def e3x_answers(case):
    """The output, `case.gradients()` and `case.hessian_product()`."""
    jax, e3x = pytest.importorskip("jax"), pytest.importorskip("e3x")
    peer = e3x.nn.Dense(case.layer.features, case.layer.use_bias)

    def call(arrays):
        return peer.apply(nested({n: a for n, a in arrays.items() if n != "x"}), arrays["x"])

    def answers(arrays, direction):
        y, pullback = jax.vjp(call, arrays)
        gradient = jax.grad(lambda a: (case.dy * call(a) ** 2).sum())
        return y, *pullback(case.dy), jax.jvp(gradient, [arrays], [direction])[1]

    with jax.enable_x64():
        return jax.tree.map(np.asarray, jax.jit(answers)(case.arrays(), case.direction()))
