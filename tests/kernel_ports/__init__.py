"""NumPy imitations of real kernels: `CORRECT` and `FAULTY` map names to backend classes."""

import re

from tests.kernel_ports import (
    activation,
    attention,
    faulty_activation,
    faulty_attention_backward,
    faulty_attention_dropout,
    faulty_attention_forward,
    faulty_layer_norm,
    faulty_linear,
    faulty_softmax,
    layer_norm,
    linear,
    softmax,
)


def _backends(*modules):
    """The classes that these modules define, by snake_case name."""
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type) and value.__module__ == module.__name__
    }


CORRECT = _backends(attention, layer_norm, linear, softmax, activation)
FAULTY = _backends(
    faulty_attention_forward,
    faulty_attention_backward,
    faulty_attention_dropout,
    faulty_layer_norm,
    faulty_linear,
    faulty_softmax,
    faulty_activation,
)
