"""Record the peers' answers, for machines without them: `python -m tests.layers.record`."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.layers.helpers import dense_case, encoder_case
from tests.layers.peers import e3x_answers, torch_answers

FILE = Path(__file__).with_name("recorded.safetensors")
CASES = {
    "post-norm": encoder_case((2, 3, 4), "float 3-D", "bool", dim_feedforward=3),
    "pre-norm": encoder_case(
        (2, 3, 4), "causal", "float", dim_feedforward=3, activation="gelu", norm_first=True
    ),
    "no bias": encoder_case(
        (1, 3, 4), "bool", dim_feedforward=3, activation="gelu_tanh", bias=False, layer_norm_eps=0.1
    ),
    "dense P=1": dense_case((1, 1, 9, 2), features=2, use_bias=False),
    "dense P=2": dense_case((2, 2, 4, 2), features=3),
}


def packed(case, arrays):
    """One vector in the order of `case.arrays()`, as a header for each tensor doubles the file."""
    return np.concatenate([arrays[name].ravel() for name in case.arrays()])


def unpacked(case, vector):
    like = case.arrays()
    parts = np.split(vector, np.cumsum([a.size for a in like.values()])[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}


def main():
    tensors = {}
    for name, case in CASES.items():
        y, grads = (e3x_answers if "dense" in name else torch_answers)(case)[:2]
        # The inputs too, as NumPy may change its random streams.
        tensors[f"{name}/arrays"] = np.stack([packed(case, case.arrays()), packed(case, grads)])
        tensors[f"{name}/y"] = np.stack([case.dy, y])
        tensors |= {f"{name}/{n}": m for n, m in case.keywords.items() if m.dtype == bool}
    save_file(tensors, FILE)


if __name__ == "__main__":
    main()
