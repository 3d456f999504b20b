"""Time the kit, in seconds and in units of one float64 forward pass of PyTorch's layer.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m tests.benchmarks.verdict
"""

import contextlib
import subprocess
import sys
import time

import numpy as np
import torch

import refnn
from refnn.backends.numpy import Numpy
from refnn.conformance import assert_matches, check, runner
from refnn.conformance.calling.subject import subjects_of
from refnn.conformance.targets.shared.anything import case_of
from tests.benchmarks.timing import seconds

KERNELS = ("attention", "layer_norm", "linear", "softmax", "activation", "tensor")
FAULTS = {"attention": "tiles_not_rescaled", "layer_norm": "unbiased_variance"}
FAULTS |= {"encoder": "gelu_tanh"}
ASSERTED = ("unbiased_variance", "norm_order_swapped", "gelu_tanh", "scale_by_model_width")


def command(*arguments):
    return lambda: subprocess.run(
        [sys.executable, "-m", "refnn", "check", *arguments], capture_output=True, check=False
    )


def backend_alone(targets):
    """The floor: build each planned case and call the backend, with no judge."""
    for subject in map(subjects_of(Numpy()).get, targets):
        for recipe in runner.plan_for(subject, "float32", 0, 1).recipes:
            for function in ("forward", "backward"):
                subject.observe(recipe.build(), function)
                subject.observations.clear()


def main():
    x = np.random.default_rng(0).standard_normal((1, 512, 768), np.float32)
    layer = refnn.TransformerEncoderLayer(12, 3072, 0.0, "gelu").init(x, rng=0)
    peer = torch.nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True).double()
    peer_x, case = torch.tensor(x).double(), case_of(layer, runner.format_of("float32"), [x], {})

    def asserting(y):
        def run():
            with contextlib.suppress(AssertionError):
                assert_matches(y, layer, x)

        return run

    long = Numpy("scale_omitted")
    long.limits = {"length": 2048}
    rows = {"`assert_matches`, passing": asserting(layer(x))}
    for name in ASSERTED:
        rows[f"`assert_matches`, naming `{name}`"] = asserting(Numpy(name).encoder_forward(case))
    rows["`assert_matches`, on a fault with no name"] = asserting(
        layer(x) + np.roll(x, 5, 1) ** 2 / 100
    )
    rows["encoder and Dense"] = command("numpy", "--only=encoder.*", "--only=dense.*")
    rows["their outputs and gradients, with no judge"] = lambda: backend_alone(["encoder", "dense"])
    for target in (*KERNELS, "encoder"):
        rows[f"`{target}`"] = command("numpy", f"--only={target}.*")
        if fault := FAULTS.get(target):
            rows[f"`{target}`, naming `{fault}`"] = command(
                "numpy", f"--only={target}.*", f"--inject={fault}"
            )
    rows["`attention` at length 2,048 alone, failing"] = lambda: check(long, only="attention.*")
    rows["`flax`"] = command("flax")

    print("| work | seconds | units |\n|---|---|---|")
    rows["`assert_matches`, passing"]()  # which imports SciPy
    for label, work in rows.items():
        (unit,) = seconds(torch.no_grad()(lambda: peer(peer_x)))
        time.sleep(0.15)
        start = time.perf_counter()
        work()
        took = time.perf_counter() - start
        print(f"| {label} | {took:.1f} | {took / unit:.0f} |", flush=True)


if __name__ == "__main__":
    main()
