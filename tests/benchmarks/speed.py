"""Time refnn beside PyTorch and jitted e3x, and print the tables of docs/speed.md.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m tests.benchmarks.speed
"""

import argparse
import statistics
import subprocess
import sys
import time
import tracemalloc

import autograd
import e3x
import jax
import numpy as np
import threadpoolctl
import torch

import refnn
from refnn.irreps import blocks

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
# Never used while tuning.
OTHER_ENCODER_SIZES = [(3, 11, 24, 3), (1, 77, 192, 6), (50, 19, 96, 6), (5, 300, 160, 5)]
OTHER_DENSE_SIZES = [(7, 2, 1, 12), (300, 1, 4, 48), (21, 2, 3, 200), (9000, 2, 1, 24)]


def seconds(*functions, rounds=3):
    """The median time of each function, over rounds that take turns."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            if own and min(own) > 1:  # long runs vary little
                continue
            time.sleep(0.15)  # until the last library's threads stop spinning
            start = time.perf_counter()
            function()
            warm_up = time.perf_counter() - start
            while time.perf_counter() < start + 0.02:
                function()
            deadline = time.perf_counter() + (0.05 if warm_up < 1 else 0)
            while True:
                start = time.perf_counter()
                function()
                own.append((end := time.perf_counter()) - start)
                if end > deadline:
                    break
    return [statistics.median(own) for own in times]


def ours(layer, x, dy, **keywords):
    gradient = autograd.grad(lambda both: (both[0](both[1], **keywords) * dy).sum())
    return (
        lambda: layer(x, **keywords),
        lambda: layer.backward(layer.forward(x, **keywords)[1], dy),
        lambda: gradient((layer, x)),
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


def encoder_row(size, dtype, option):
    batch, length, width, nhead = size
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, batch, length, width)).astype(dtype)
    activation, rate = ("gelu" if option == "gelu" else "relu"), 0.1 * (option == "dropout")
    layer = refnn.TransformerEncoderLayer(
        nhead, 4 * width, rate, activation, is_causal=option == "causal", param_dtype=dtype
    ).init(x, rng=0)
    masks = {}
    if option == "padding":
        lengths = rng.integers(length // 2, length + 1, (batch, 1))
        masks["src_key_padding_mask"] = np.arange(length) >= lengths
    elif option == "boolean 2-D":
        masks["src_mask"] = (rng.random((length, length)) < 0.3) & ~np.eye(length, dtype=bool)
    elif option == "float 3-D":
        masks["src_mask"] = rng.standard_normal((batch * nhead, length, length)).astype(dtype)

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
    forwards = [lambda: peer_forward(True)]
    if option not in ("float 3-D", "dropout"):  # which the fast path gets wrong, and lacks
        forwards.append(lambda: peer_forward(False))
    tokens, head = batch * length, width // nhead
    linear = [(1, tokens, width, n * width) for n in (3, 1, 4)] + [(1, tokens, 4 * width, width)]
    attention = [(2 * batch * nhead, length, head, length)]
    *mine, floor, both, forward, fast = [
        *seconds(
            *ours(layer, x, dy, training=True, rng=rng, **masks),
            products_alone(linear + attention, dtype) if length >= 128 else int,
            peer_both,
            *forwards,
        ),
        *([np.inf] * (2 - len(forwards))),
    ]
    plain = length >= 128 and option == "relu"
    return mine, (min(forward, fast), both, both), floor if plain else None


def dense_row(size, dtype, option):
    points, parities, degree, width = size
    x, dy = (
        np.random.default_rng(0)
        .standard_normal((2, points, parities, (degree + 1) ** 2, width))
        .astype(dtype)
    )
    layer = refnn.IrrepDense(width, param_dtype=dtype).init(x, rng=0)
    products = [
        (1, points * (block.components.stop - block.components.start), width, width)
        for block in blocks(parities, degree)
    ]
    with jax.enable_x64(dtype == "float64"):
        peer = e3x.nn.Dense(width, param_dtype=dtype)
        peer_x, peer_dy = jax.numpy.array(x), jax.numpy.array(dy)
        params = peer.init(jax.random.key(0), peer_x)
        forward = jax.jit(peer.apply)

        @jax.jit
        def both(params, x, dy):
            y, pullback = jax.vjp(peer.apply, params, x)
            return y, pullback(dy)

        *mine, floor, peer_forward, peer_both = seconds(
            *ours(layer, x, dy),
            products_alone(products, dtype),
            lambda: forward(params, peer_x).block_until_ready(),
            lambda: jax.block_until_ready(both(params, peer_x, peer_dy)),
        )
    return mine, (peer_forward, peer_both, peer_both), floor if points >= 1000 else None


def table(title, row, sizes, dtypes, options=("relu",)):
    print(f"\n## {title}\n\n| size | dtype | " + " | ".join(INTERFACES) + " | over floor |")
    print("|---" * 6 + "|")
    ratios = []
    for option in options:
        for dtype in dtypes:
            for size in sizes:
                mine, peers, floor = row(size, dtype, option)
                ratios.append([peer / own for own, peer in zip(mine, peers, strict=True)])
                cells = [
                    f"{r:.2f} ({float(f'{1e3 * t:.3g}'):g} ms)"
                    for r, t in zip(ratios[-1], mine, strict=True)
                ]
                label = f"{size}" + (f", {option}" if len(options) > 1 else "")
                over = f"{mine[1] / floor:.2f}" if floor else ""
                print(f"| {label} | {dtype} | {' | '.join(cells)} | {over} |", flush=True)
    means = [f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*ratios, strict=True)]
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
        call, both, _ = ours(layer, x, x, training=True, rng=0)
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
    parts = {
        "encoder": lambda: table("Encoder", encoder_row, ENCODER_SIZES, both),
        "options": lambda: table("Encoder options", encoder_row, OPTION_SIZES, both[:1], OPTIONS),
        "dense": lambda: table("Dense", dense_row, DENSE_SIZES, both),
        "other-encoder": lambda: table(
            "Encoder, other sizes", encoder_row, OTHER_ENCODER_SIZES, both
        ),
        "other-dense": lambda: table("Dense, other sizes", dense_row, OTHER_DENSE_SIZES, both),
        "memory": memory,
        "imports": imports,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().only
    for library in threadpoolctl.threadpool_info():
        keys = ("prefix", "version", "architecture", "num_threads")
        print(*(library.get(key) for key in keys))
    print(f"numpy {np.__version__}, torch {torch.__version__}, jax {jax.__version__}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
