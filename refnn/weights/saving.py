"""Save and load a module's parameters, its options and an optimiser's state.

A file is safetensors. Parameters have their own names, so other frameworks can read them, and
the state's names start with "optimizer/". The metadata holds the version and the options.
"""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from refnn.core.arrays import Arrays, own_parameter, real_array
from refnn.core.module import Module
from refnn.core.names import below, printable
from refnn.weights.files import FilePath, read_metadata, read_names, read_tensors, write_tensors
from refnn.weights.foreign import complete_parameters, filled, from_mapping, selected
from refnn.weights.recorded_options import options_of, require_same_options
from refnn.weights.shards import tensor_files

Model = TypeVar("Model", bound=Module)

FORMAT_VERSION = 1
_VERSION, _OPTIONS, _STATE = "refnn.module.version", "refnn.module.options", "optimizer/"
_EMPTY_STATE = "refnn.module.empty_state"  # before the first step


def save(path: FilePath, module: Module, state: Arrays | None = None, *, prefix: str = "") -> None:
    """Write `module`, and an optimiser's `state` if given, to a safetensors file, atomically.

    `prefix` goes before each parameter's name: mlr3torch expects "layer.". A file that is
    already at `path` is replaced only if `save` wrote it.
    """
    _check_prefix(prefix)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; expected save(path, module)")
    if not isinstance(state, Mapping | None):
        raise TypeError(f"state is a {type(state).__name__}; expected an optimiser's dict, or None")
    arrays = {prefix + name: x for name, x in complete_parameters(module).items()}
    arrays |= {
        _STATE + name: real_array(x, f"state[{name!r}]") for name, x in (state or {}).items()
    }
    if os.path.exists(path) and not _is_ours(path):
        raise FileExistsError(
            f"{path} exists and refnn.save did not write it; choose another path, or remove it"
        )
    options = json.dumps(options_of(module, prefix), sort_keys=True)
    metadata = {_VERSION: str(FORMAT_VERSION), _OPTIONS: options}
    write_tensors(path, arrays, metadata | ({_EMPTY_STATE: "true"} if state == {} else {}))


def load(
    source: FilePath | Mapping[str, Any],
    template: Model,
    *,
    prefix: str = "",
    ignore: Collection[str] = (),
) -> Model:
    """A module like `template`, with the weights of `source` in their own dtype.

    `source` is a safetensors file, an index of shards, a folder with either, a PyTorch state dict
    or a Flax tree. `template` gives the options,
    which weights cannot reveal, and need not have parameters. With `prefix`, only the
    names that start with it are read.

    A file from `save` also records options, and the template's must be the same, but for those
    that `ignore` names, such as "dropout" or "layers.0.is_causal".
    """
    _check_prefix(prefix)
    if not isinstance(template, Module):
        got = type(template).__name__
        raise TypeError(f"template is a {got}; expected a refnn.Module, as in load(source, module)")
    if isinstance(source, Mapping):
        return filled(template, from_mapping(source, prefix), prefix)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"source is a {type(source).__name__}; expected a path, or a mapping of arrays "
            "such as a state_dict()"
        )
    files = tensor_files(source)
    by_file: dict[Path, list[str]] = {}
    for name in selected([name for name in files if not name.startswith(_STATE)], prefix):
        by_file.setdefault(files[name], []).append(name)
    options = _saved_options(next(iter(by_file or files.values()), source))
    arrays: Arrays = {}
    for path, names in by_file.items():
        found = read_tensors(path, names=names)[0]
        # One at a time, so that each is freed as soon as it is copied.
        arrays |= {n.removeprefix(prefix): own_parameter(found.pop(n), n) for n in names}
    module = filled(template, arrays, prefix)
    if options is not None:
        ignored = [ignore] if isinstance(ignore, str) else ignore
        own = {n.removeprefix(prefix): text for n, text in options.items() if n.startswith(prefix)}
        if "class" in own or not prefix:  # a part of a built-in layer has none on record
            require_same_options(own, module, ignored, source)
    return module


def load_state(path: FilePath) -> Arrays:
    """The optimiser's state that `save` put beside a module."""
    names = [name for name in read_names(path) if name.startswith(_STATE)]
    state = (
        {} if _saved_options(path) is None else below(_STATE, read_tensors(path, names=names)[0])
    )
    if not state and _EMPTY_STATE not in read_metadata(path):
        raise ValueError(f"{path} holds no optimiser state; expected save(path, module, state)")
    return state


def _check_prefix(prefix: str) -> None:
    if not isinstance(prefix, str) or prefix[-1:] not in ("", "."):
        raise ValueError(f"prefix is {prefix!r}; expected one that ends in a dot, like 'layer.'")


def _is_ours(path: FilePath) -> bool:
    try:
        return _VERSION in read_metadata(path)
    except ValueError:
        return False


def _saved_options(path: FilePath) -> dict[str, str] | None:
    """The options in a file from `save`, or None for another program's file."""
    metadata = read_metadata(path)
    if _VERSION not in metadata:
        return None
    if metadata[_VERSION] != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {printable(metadata[_VERSION])}; "
            f"expected {FORMAT_VERSION}. A newer file needs a newer refnn."
        )
    try:
        return dict(json.loads(metadata[_OPTIONS]).items())
    except (KeyError, ValueError, AttributeError):
        raise ValueError(f"{path} is damaged: {_OPTIONS} is not a JSON object") from None
