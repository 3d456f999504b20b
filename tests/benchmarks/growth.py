"""Time each public function at a usual size and at ten times that. Linear growth gives about 10.

python -m tests.benchmarks.growth
"""

import functools
import tempfile
from pathlib import Path

import autograd
import numpy as np
import safetensors.numpy

import refnn
from refnn import conformance, irreps
from refnn.backends.numpy import Numpy
from tests.benchmarks.timing import seconds

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def by_depth(n, folder):
    x, blank = normal(4, 8), refnn.Sequential(*(refnn.Linear(8) for _ in range(100 * n)))
    model, path = blank.init(x, rng=0), folder / "model.safetensors"
    gradient = autograd.grad(lambda model: model(x).sum())
    grads, parameters = gradient(model), model.parameters()
    refnn.save(path, model)
    outputs, y = {}, x
    for number, layer in enumerate(model.layers[: 10 * n]):
        outputs[f"layers.{number}"] = y = layer(y)
    short = refnn.Sequential(*model.layers[: 10 * n])
    return {
        "init": lambda: blank.init(x, rng=0),
        "a call": lambda: model(x),
        "autograd.grad": lambda: gradient(model),
        "forward and backward": lambda: model.backward(model.forward(x)[1], x),
        "adamw": lambda: refnn.adamw(model, grads, {}),
        "sgd": lambda: refnn.sgd(model, grads, {}, lr=0.1),
        "clip_by_global_norm": lambda: refnn.clip_by_global_norm(grads, 1.0),
        "with_parameters": lambda: model.with_parameters(parameters),
        "flatten": lambda: (flat := refnn.flatten(model))[1](flat[0]),
        "save": lambda: refnn.save(path, model),
        "load": lambda: refnn.load(path, blank),
        "to_flax": lambda: refnn.to_flax(model),
        "repr": lambda: repr(model),
        "locate": lambda: conformance.locate(outputs, short, x),
    }


def by_rows(n, folder):
    rows = 2000 * n
    x, v, ids = normal(rows // 20, 20, 32), normal(rows, 3), RNG.integers(0, 32, rows)
    features, d = normal(rows, 2, 9, 8), irreps.wigner_d(irreps.random_rotation(0), 2)
    layer = refnn.TransformerEncoderLayer(4, 64, 0.0, "gelu").init(x, rng=0)
    y, saved = layer.forward(x)
    gradients, padded = layer.backward(saved, x), np.zeros(x.shape[:2], bool)
    table = refnn.Embedding(32, 32).init(ids, rng=0)
    dense = refnn.IrrepDense(8).init(features, rng=0)
    product = refnn.IrrepTensorDense(max_degree=2, features=8).init(features, rng=0)
    positions = RNG.uniform(0, rows ** (1 / 3), (rows, 3))
    return {
        "Embedding": lambda: autograd.grad(lambda table: table(ids).sum())(table),
        "cross_entropy": lambda: autograd.grad(refnn.cross_entropy)(x.reshape(-1, 32), ids),
        "masked_mean": lambda: refnn.masked_mean(x, padded),
        "segment_sum": lambda: refnn.segment_sum(features, ids, 32),
        "IrrepTensorDense": lambda: product(features),
        "spherical_harmonics": lambda: irreps.spherical_harmonics(v, 4),
        "rotate": lambda: irreps.rotate(features, d),
        "gate": lambda: irreps.gate(features),
        "neighbor_pairs": lambda: irreps.neighbor_pairs(positions, 1.5),
        "assert_matches": lambda: conformance.assert_matches(y, layer, x),
        "assert_gradients_match": lambda: conformance.assert_gradients_match(
            *gradients, layer, x, x
        ),
        "assert_equivariant": lambda: conformance.assert_equivariant(dense, features),
    }


def by_effort(n, folder):
    def write(path):
        return conformance.write_vectors(path, effort=0.1 * n, layer="layer_norm")

    (folder / "results").mkdir()
    for path in write(folder / "vectors"):
        y = Numpy().layer_norm_forward(conformance.read_case(path)[0])
        safetensors.numpy.save_file({"y": y}, folder / "results" / path.name)
    return {
        "check": functools.partial(conformance.check, "numpy", effort=0.2 * n, only="linear.*"),
        "write_vectors": lambda: write(tempfile.mkdtemp(dir=folder)),
        "judge_results": lambda: conformance.judge_results(folder / "vectors", folder / "results"),
    }


def main():
    print("| work | ten times the | ms | growth |\n|---|---|---|---|")
    for make in (by_depth, by_rows, by_effort):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            small, large = make(1, Path(first)), make(10, Path(second))
            for name in small:
                usual, tenfold = seconds(small[name], large[name])
                grown = make.__name__.removeprefix("by_")
                rounded = float(f"{1e3 * usual:.2g}")
                print(f"| {name} | {grown} | {rounded:g} | {tenfold / usual:.0f} |")


if __name__ == "__main__":
    main()
