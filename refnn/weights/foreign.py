"""Other frameworks' parameters, converted without importing the frameworks."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from refnn.core import tree
from refnn.core.arrays import Array, Arrays, own_parameter, real_array
from refnn.core.module import Module
from refnn.core.names import below, flattened
from refnn.core.parameter import missing
from refnn.layers.encoder import TransformerEncoderLayer

R_OBJECT = "__robj__"  # where R's torch_save puts the serialised module


def to_flax(module: Module) -> dict[str, Any]:
    """The parameters as a nested dict. An irrep layer's is the one that e3x's `apply` takes."""
    return nested(complete_parameters(module))


def nested(parameters: Arrays) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, array in parameters.items():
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
        if missing(part):
            hint = ", on that part itself if the model's call skips it" if at else ""
            raise ValueError(f"{at[:-1] or 'module'} has no parameters yet; call init first{hint}")
    return module.parameters()


def from_mapping(source: Mapping[str, Any], prefix: str) -> Arrays:
    """The entries below `prefix` of a state dict or a Flax tree, as NumPy arrays."""
    if len(source) == 1 and isinstance(source.get("params"), Mapping):
        source = source["params"]
    entries = dict(flattened(source))
    return {
        name.removeprefix(prefix): own_parameter(from_torch(entries[name], name), name)
        for name in selected(entries, prefix)
    }


def selected(names: Collection[str], prefix: str) -> list[str]:
    names = [name for name in names if name != R_OBJECT]
    if names and all(re.fullmatch(r"(0x)?[0-9a-fA-F]{8,16}", name) for name in names):
        raise ValueError(
            f"the tensors are named by memory addresses, such as {names[0]!r}, as R's torch_save "
            "names those of a list or a state dict; expected the parameters' names. In R, write "
            "safetensors::safe_save_file(state_dict, path), or torch_save the module itself."
        )
    if not (chosen := [name for name in names if name.startswith(prefix)]) and names:
        raise ValueError(
            f"prefix is {prefix!r}; expected the start of a name, such as of {names[0][:200]!r}"
        )
    return chosen


def filled(template: Module, arrays: Arrays, prefix: str) -> Any:
    """The template with these arrays. An error also gives the likely cause."""
    try:
        return template._filled(arrays)
    except ValueError as error:
        hints = dict.fromkeys(_hints(template, arrays, prefix))
        raise ValueError("\n".join([str(error), *hints])) from None


def as_numpy(value: Any, name: str) -> Array:
    """An array of real numbers, also from a PyTorch tensor on any device."""
    return real_array(from_torch(value, name), name)


def from_torch(value: Any, name: str) -> Any:
    dtype = str(getattr(value, "dtype", ""))
    if dtype == "torch.bfloat16":  # torch refuses to hand this to NumPy
        import ml_dtypes

        return value.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    if dtype.startswith(("torch.float8", "torch.float4", "torch.q")):
        raise TypeError(f"{name!r} has dtype {dtype}; expected floats. Dequantise it first.")
    return value.numpy(force=True) if dtype.startswith("torch.") else value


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
