"""Other frameworks' parameters, converted without importing the frameworks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refnn.core import tree
from refnn.core.arrays import Array, Arrays, real_array
from refnn.core.module import Module
from refnn.core.names import below, flattened
from refnn.layers.encoder import TransformerEncoderLayer


def to_flax(module: Module) -> dict[str, Any]:
    """The parameters as a nested dict. An irrep Dense's is the one that e3x's `apply` takes."""
    params: dict[str, Any] = {}
    for name, array in complete_parameters(module).items():
        *path, leaf = name.split(".")
        level = params
        for key in path:
            level = level.setdefault(key, {})
        level[leaf] = array.copy()
    return {"params": params}


def complete_parameters(module: Module) -> Arrays:
    if not isinstance(module, Module):
        raise TypeError(f"module is a {type(module).__name__}; expected a refnn.Module")
    for at, part in tree.walk(module):
        if not part._is_ready():
            hint = ", on that part itself if the model's call skips it" if at else ""
            raise ValueError(f"{at[:-1] or 'module'} has no parameters yet; call init first{hint}")
    return module.parameters()


def from_mapping(source: Mapping[str, Any], prefix: str) -> Arrays:
    """The entries below `prefix` of a state dict or a Flax tree, as NumPy arrays."""
    if len(source) == 1 and isinstance(source.get("params"), Mapping):
        source = source["params"]
    chosen = selected(dict(flattened(source)), prefix)
    return {name: as_numpy(value, f"parameter {name!r}") for name, value in chosen.items()}


def selected(arrays: Arrays, prefix: str) -> Arrays:
    chosen = below(prefix, arrays)
    if arrays and not chosen:
        raise ValueError(
            f"prefix is {prefix!r}; expected the start of a name, such as of {next(iter(arrays))!r}"
        )
    return chosen


def filled(template: Module, arrays: Arrays, prefix: str) -> Any:
    """`template.with_parameters`, whose error also gives the likely cause."""
    try:
        return template.with_parameters(arrays)
    except ValueError as error:
        hints = dict.fromkeys(_hints(template, arrays, prefix))
        raise ValueError("\n".join([str(error), *hints])) from None


def as_numpy(value: Any, name: str) -> Array:
    """An array of real numbers, also from a PyTorch tensor on any device."""
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # torch refuses to hand this to NumPy
        import ml_dtypes

        return value.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    if str(getattr(value, "dtype", "")).startswith("torch."):
        return np.asarray(value.numpy(force=True))
    return real_array(value, name)


def _hints(template: Module, arrays: Arrays, prefix: str) -> list[str]:
    hints = []
    shared = next(iter(arrays), "").rpartition(".")[0]
    while shared and not all(name.startswith(shared + ".") for name in arrays):
        shared = shared.rpartition(".")[0]
    if shared and shared.partition(".")[0] not in vars(template):
        hints.append(
            f"Every name starts with {shared + '.'!r}: try prefix={prefix + shared + '.'!r}."
        )
    for at, part in tree.walk(template):
        if isinstance(part, TransformerEncoderLayer):
            has = below(at, arrays).keys()
            if (
                "norm1.weight" in has
                and "norm1.bias" not in has
                and (part.bias or not part.norm_scale)
            ):
                hints.append(
                    "PyTorch's bias=False keeps the layer norms' scales: "
                    "build the layer with bias=False, norm_scale=True."
                )
    if (
        "norm.weight" in arrays
        and hasattr(template, "layers")
        and vars(template).get("norm") is None
    ):
        hints.append(
            "These weights end in a norm: use refnn.TransformerEncoder(layers, refnn.LayerNorm())."
        )
    return hints
