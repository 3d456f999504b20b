"""Answers recorded from PyTorch and e3x, which need neither."""

import pytest
from safetensors.numpy import load_file

from tests.layers.helpers import Case, assert_close
from tests.layers.record import CASES, FILE, unpacked


@pytest.mark.parametrize("name", CASES)
def test_recorded_answers(name):
    like, recorded = CASES[name], load_file(FILE)
    arrays, grads = (unpacked(like, vector) for vector in recorded[f"{name}/arrays"])
    dy, y = recorded[f"{name}/y"]
    layer = like.layer.with_parameters({n: arrays[n] for n in like.layer.parameters()})
    masks = {n: arrays[n] if n in arrays else recorded[f"{name}/{n}"] for n in like.keywords}
    case = Case(layer, arrays["x"], dy, masks)
    assert_close(case.output(), y)
    assert_close(case.gradients(), grads)
