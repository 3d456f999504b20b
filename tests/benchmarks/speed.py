"""Time the layers beside PyTorch, jitted e3x and an earlier release, for docs/timings.md.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m tests.benchmarks.speed
"""

import argparse
import atexit
import functools
import importlib
import io
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import tracemalloc
from pathlib import Path

import autograd
import e3x
import jax
import numpy as np
import threadpoolctl
import torch

import refnn
from refnn.irreps import blocks
from tests.benchmarks.timing import seconds

INTERFACES = ("layer(x)", "forward and backward", "autograd.grad")
# (batch, length, width, heads); dim_feedforward is four times the width
ENCODER_SIZES = [
    (2, 8, 16, 2),
    (8, 16, 32, 4),
    (32, 32, 64, 4),
    (16, 128, 128, 4),
    (8, 128, 512, 8),
    (4, 512, 768, 12),
    (1, 2048, 128, 4),
    (1, 4096, 64, 4),
]
OPTION_SIZES = [(2, 8, 16, 2), (32, 32, 64, 4), (8, 128, 512, 8), (1, 2048, 128, 4)]
OPTIONS = ["gelu", "causal", "padding", "boolean 2-D", "float 3-D", "dropout"]
# (points, P, max_degree, features)
DENSE_SIZES = [(4, 1, 1, 8), (16, 2, 2, 16), (128, 2, 2, 32), (1024, 2, 3, 64), (4096, 1, 2, 128)]
TENSOR_SIZES = [
    (100, 2, 1, 8),
    (100, 2, 2, 32),
    (1000, 1, 2, 16),
    (1000, 2, 3, 16),
    (8000, 2, 2, 8),
]
# (batch, heads, length, head size)
ATTENTION_SIZES = [(2, 2, 16, 8), (1, 12, 512, 64), (1, 4, 2048, 32), (1, 4, 4096, 16)]
# Never used while tuning.
OTHER_ENCODER_SIZES = [(3, 11, 24, 3), (1, 77, 192, 6), (50, 19, 96, 6), (5, 300, 160, 5)]
OTHER_DENSE_SIZES = [(7, 2, 1, 12), (300, 1, 4, 48), (21, 2, 3, 200), (9000, 2, 1, 24)]


def release(commit):
    """That commit's package, under another name."""
    folder = Path(tempfile.mkdtemp(prefix="refnn-"))
    atexit.register(shutil.rmtree, folder)
    archive = subprocess.run(["git", "archive", commit, "refnn"], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for path in (folder / "refnn").rename(folder / "earlier").rglob("*.py"):
        path.write_bytes(re.sub(rb"\brefnn\b", b"earlier", path.read_bytes()))
    sys.path.append(str(folder))
    return importlib.import_module("earlier")


def ours(layer, inputs, dy, **keywords):
    gradient = autograd.grad(
        lambda layer, *inputs: (layer(*inputs, **keywords) * dy).sum(),
        tuple(range(1 + len(inputs))),
    )
    return (
        lambda: layer(*inputs, **keywords),
        lambda: layer.backward(layer.forward(*inputs, **keywords)[1], dy),
        lambda: gradient(layer, *inputs),
    )


def products_alone(shapes, dtype):
    """The floor: for each (count, m, k, n), the forward product and the backward's two."""
    operands = []
    for count, m, k, n in shapes:
        a, b, c = np.ones((m, k), dtype), np.ones((k, n), dtype), np.ones((m, n), dtype)
        operands.append((count, a, b, c, a.copy(), b.copy(), c.copy()))

    def run():
        for count, a, b, c, a_out, b_out, c_out in operands:
            for _ in range(count):
                np.matmul(a, b, out=c_out)
                np.matmul(c, b.T, out=a_out)
                np.matmul(a.T, c, out=b_out)

    return run


def encoder_row(size, dtype, option, earlier=None):
    batch, length, width, nhead = size
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, batch, length, width)).astype(dtype)
    activation, rate = ("gelu" if option == "gelu" else "relu"), 0.1 * (option == "dropout")
    layer, old = (
        package
        and package.TransformerEncoderLayer(
            nhead, 4 * width, rate, activation, is_causal=option == "causal", param_dtype=dtype
        ).init(x, rng=0)
        for package in (refnn, earlier)
    )
    masks = {}
    if option == "padding":
        lengths = rng.integers(length // 2, length + 1, (batch, 1))
        masks["src_key_padding_mask"] = np.arange(length) >= lengths
    elif option == "boolean 2-D":
        masks["src_mask"] = (rng.random((length, length)) < 0.3) & ~np.eye(length, dtype=bool)
    elif option == "float 3-D":
        masks["src_mask"] = rng.standard_normal((batch * nhead, length, length)).astype(dtype)

    if old:
        return side_by_side(layer, old, [x], dy, training=True, rng=rng, **masks)

    peer = torch.nn.TransformerEncoderLayer(
        width, nhead, 4 * width, rate, activation, batch_first=True, dtype=getattr(torch, dtype)
    )
    peer.load_state_dict({name: torch.tensor(p) for name, p in layer.parameters().items()})
    peer_x, peer_dy = torch.tensor(x, requires_grad=True), torch.tensor(dy)
    keywords = {name: torch.tensor(mask) for name, mask in masks.items()}
    if option == "causal":
        keywords = {"src_mask": torch.ones(length, length).bool().triu(1), "is_causal": True}

    def peer_forward(training):
        if peer.training != training:
            peer.train(training)
        with torch.no_grad():
            return peer(peer_x, **keywords)

    def peer_both():
        if not peer.training:
            peer.train()
        torch.autograd.grad(peer(peer_x, **keywords), (peer_x, *peer.parameters()), peer_dy)

    if not rate:
        np.testing.assert_allclose(layer(x, **masks), peer_forward(True), atol=1e-3)
    has_fast_path = option not in ("float 3-D", "dropout")  # which it gets wrong, and lacks
    tokens, head = batch * length, width // nhead
    linear = [(1, tokens, width, n * width) for n in (3, 1, 4)] + [(1, tokens, 4 * width, width)]
    attention = [(2 * batch * nhead, length, head, length)]
    *mine, floor, both, forward, fast = seconds(
        *ours(layer, [x], dy, training=True, rng=rng, **masks),
        products_alone(linear + attention, dtype) if tokens > 200 and option == "relu" else None,
        peer_both,
        lambda: peer_forward(True),
        (lambda: peer_forward(False)) if has_fast_path else None,
    )
    return mine, (min(forward, fast or forward), both, both), floor


def side_by_side(layer, old, inputs, dy, **keywords):
    times = seconds(*ours(layer, inputs, dy, **keywords), *ours(old, inputs, dy, **keywords))
    return times[:3], times[3:], None


def attention_row(size, dtype, option):
    *inputs, dy = np.random.default_rng(0).standard_normal((4, *size)).astype(dtype)
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    causal, peer_dy = {"is_causal": option == "causal"}, torch.tensor(dy)
    fused = functools.partial(torch.nn.functional.scaled_dot_product_attention, *tensors, **causal)
    gradient = autograd.grad(lambda *qkv: (refnn.attention(*qkv, **causal) * dy).sum(), (0, 1, 2))
    forward, grad, peer_forward, peer_both = seconds(
        lambda: refnn.attention(*inputs, **causal),
        lambda: gradient(*inputs),
        torch.no_grad()(fused),
        lambda: torch.autograd.grad(fused(), tensors, peer_dy),
    )
    return (forward, None, grad), (peer_forward, None, peer_both), None


def training_row(size, dtype, option):
    """A step of two layers with a squared loss and AdamW."""
    batch, length, width, nhead = size
    x, target = np.random.default_rng(0).standard_normal((2, batch, length, width)).astype(dtype)
    layers = [refnn.TransformerEncoderLayer(nhead, 4 * width, 0.0) for _ in range(2)]
    now = [refnn.Sequential(*layers).init(x, rng=0), {}]
    gradient = autograd.grad(lambda model: ((model(x) - target) ** 2).mean())

    def step():
        now[:] = refnn.adamw(now[0], gradient(now[0]), now[1], lr=1e-4)

    one = torch.nn.TransformerEncoderLayer(width, nhead, 4 * width, 0.0, batch_first=True)
    peer, peer_x, peer_target = torch.nn.TransformerEncoder(one, 2), *map(torch.tensor, (x, target))
    optimizer = torch.optim.AdamW(peer.parameters(), 1e-4)

    def peer_step():
        optimizer.zero_grad()
        ((peer(peer_x) - peer_target) ** 2).mean().backward()
        optimizer.step()

    mine, theirs = seconds(step, peer_step)
    return (None, None, mine), (None, None, theirs), None


def irrep_row(name, size, dtype, option, earlier=None):
    points, parities, degree, width = size
    shape, rng = (points, parities, (degree + 1) ** 2, width), np.random.default_rng(0)
    inputs = [rng.standard_normal(shape).astype(dtype) for _ in range(1 + (name == "Tensor"))]
    features = {"features": width} if name == "Dense" else {}
    layer = getattr(refnn, "Irrep" + name)(**features, param_dtype=dtype).init(shape, rng=0)
    dy = rng.standard_normal(layer(*inputs).shape).astype(dtype)
    if earlier:
        old = earlier.IrrepDense(width, param_dtype=dtype).init(shape, rng=0)
        return side_by_side(layer, old, inputs, dy)
    products = [(1, points * (2 * b.degree + 1), width, width) for b in blocks(parities, degree)]
    has_floor = name == "Dense" and points >= 1000
    with jax.enable_x64(dtype == "float64"):
        peer = getattr(e3x.nn, name)(**features, param_dtype=dtype)
        peer_dy, *peer_inputs = map(jax.numpy.array, (dy, *inputs))
        params = peer.init(jax.random.key(0), *peer_inputs)
        forward = jax.jit(peer.apply)

        @jax.jit
        def both(params, dy, *inputs):
            y, pullback = jax.vjp(peer.apply, params, *inputs)
            return y, pullback(dy)

        *mine, floor, peer_forward, peer_both = seconds(
            *ours(layer, inputs, dy),
            products_alone(products, dtype) if has_floor else None,
            lambda: forward(params, *peer_inputs).block_until_ready(),
            lambda: jax.block_until_ready(both(params, peer_dy, *peer_inputs)),
        )
    return mine, (peer_forward, peer_both, peer_both), floor


def table(title, row, sizes, dtypes, options=("relu",)):
    print(f"\n## {title}\n\n| size | dtype | " + " | ".join(INTERFACES) + " | ceiling |")
    print("|---" * 6 + "|")
    ratios = []
    for option in options:
        for dtype in dtypes:
            for size in sizes:
                mine, peers, floor = row(size, dtype, option)
                ratios.append([own and peer / own for own, peer in zip(mine, peers, strict=True)])
                cells = [
                    f"{r:.2f} ({float(f'{1e3 * t:.3g}'):g} ms)" if t else ""
                    for r, t in zip(ratios[-1], mine, strict=True)
                ]
                label = f"{size}" + (f", {option}" if len(options) > 1 else "")
                ceiling = f"{peers[1] / floor:.2f}" if floor else ""
                print(f"| {label} | {dtype} | {' | '.join(cells)} | {ceiling} |", flush=True)
    means = [
        f"**{statistics.geometric_mean(column):.2f}**" if column[0] else ""
        for column in zip(*ratios, strict=True)
    ]
    print(f"| **geometric mean** | | {' | '.join(means)} | |")


def memory():
    print("\n## Memory\n\n| work | peak MB |\n|---|---|")

    def peak(label, function):
        tracemalloc.start()
        function()
        print(f"| {label} | {tracemalloc.get_traced_memory()[1] / 1e6:.0f} |", flush=True)
        tracemalloc.stop()

    for length, rate in [(4096, 0.0), (16384, 0.0), (16384, 0.1)]:
        x = np.random.default_rng(0).standard_normal((1, length, 64))
        layer = refnn.TransformerEncoderLayer(4, 256, rate, is_causal=True).init(x, rng=0)
        call, both, _ = ours(layer, [x], x, training=True, rng=0)
        peak(f"forward and backward, {length} tokens, dropout {rate}", both)
    peak(f"layer(x), {length} tokens, dropout {rate}", call)
    x = np.random.default_rng(0).standard_normal((8, 512, 768), np.float32)
    layer = refnn.TransformerEncoderLayer(12, 3072, activation="gelu").init(x, rng=0)
    y, saved = layer.forward(x)
    gradients = layer.backward(saved, x)
    del saved
    peak("assert_matches, (8, 512, 768)", lambda: refnn.conformance.assert_matches(y, layer, x))
    peak(
        "assert_gradients_match, (8, 512, 768)",
        lambda: refnn.conformance.assert_gradients_match(*gradients, layer, x, x),
    )


def imports():
    commands = [[sys.executable, "-c", f"import {name}"] for name in ("refnn", "autograd")]
    mine, theirs = seconds(*(lambda c=c: subprocess.run(c, check=True) for c in commands), rounds=9)
    print(f"\nimport refnn: {1e3 * mine:.0f} ms, {mine / theirs:.2f} times import autograd")


def main():
    both = ("float32", "float64")
    dense, tensor = (functools.partial(irrep_row, name) for name in ("Dense", "Tensor"))
    tables = {
        "encoder": ("Encoder", encoder_row, ENCODER_SIZES, both),
        "other-encoder": ("Encoder, other sizes", encoder_row, OTHER_ENCODER_SIZES, both),
        "options": ("Encoder options", encoder_row, OPTION_SIZES, both[:1], OPTIONS),
        "attention": ("Attention", attention_row, ATTENTION_SIZES, both, ["no mask", "causal"]),
        "training": ("A training step", training_row, ENCODER_SIZES[:4], both[:1]),
        "dense": ("Dense", dense, DENSE_SIZES, both),
        "other-dense": ("Dense, other sizes", dense, OTHER_DENSE_SIZES, both),
        "tensor": ("Tensor product", tensor, TENSOR_SIZES, both),
    }
    parts = {name: functools.partial(table, *rest) for name, rest in tables.items()}
    parts |= {"memory": memory, "imports": imports}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--against", metavar="COMMIT", help="that commit in place of the peers")
    arguments = parser.parse_args()
    if arguments.against:
        earlier = release(arguments.against)
        parts = {
            name: functools.partial(table, title, functools.partial(row, earlier=earlier), *rest)
            for name, (title, row, *rest) in tables.items()
            if row in (encoder_row, dense)
        }
    for library in threadpoolctl.threadpool_info():
        keys = ("prefix", "version", "architecture", "num_threads")
        print(*(library.get(key) for key in keys))
    print(f"numpy {np.__version__}, torch {torch.__version__}, jax {jax.__version__}")
    for name in arguments.only or parts:
        parts[name]()


if __name__ == "__main__":
    main()
