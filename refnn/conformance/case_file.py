"""The case file: one safetensors format for failing cases, golden vectors and outside programs.

docs/case-files.md specifies it.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from refnn.conformance.case import CONFIGS, MASK_NAMES, Case
from refnn.conformance.formats import DTYPES, format_of
from refnn.conformance.judge import describe
from refnn.conformance.recipe import MOST_VALUES
from refnn.conformance.reference import LAYERS
from refnn.conformance.subject import Violation
from refnn.core.arrays import Arrays
from refnn.core.names import below
from refnn.weights.files import FilePath, read_metadata, read_tensors, write_tensors

FORMAT, VERSION = "refnn-case", 1
MOST_BYTES = 2**30


def write_case(
    path: FilePath, case: Case, extra: Arrays | None = None, notes: Mapping[str, str] | None = None
) -> None:
    """Write a case, with any `extra` arrays and metadata. It replaces only another case file."""
    require_replaceable(path)
    arrays = {
        n: a if a.dtype == bool else a.astype(case.format.dtype) for n, a in case.arrays.items()
    }
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "layer": case.layer,
        "dtype": case.dtype,
        "config": json.dumps(vars(case.config)),
        "seed": str(case.seed),
    }
    write_tensors(path, arrays | (extra or {}), {**metadata, **(notes or {})})


def require_replaceable(path: FilePath) -> None:
    if not os.path.lexists(path):
        return
    try:
        ours = read_metadata(path).get("format") == FORMAT
    except (ValueError, OSError):
        ours = False
    if not ours:
        raise FileExistsError(f"{path} exists and is not a refnn case file; choose another place")


def read_case(path: FilePath) -> tuple[Case, dict[str, str]]:
    """The case in a file, and the file's metadata."""
    try:
        fields = parse_metadata(read_metadata(path))  # first, as the file may be a large model
    except _Malformed as error:
        raise ValueError(f"{path} {error}") from None
    arrays, metadata = read_tensors(path, MOST_BYTES)
    try:
        return _case(arrays, *fields), metadata
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a valid case: {error}") from None


class _Malformed(ValueError):
    pass


def parse_metadata(metadata: Mapping[str, str]) -> tuple[str, Any, int]:
    """The dtype, config and seed. An error's text follows the name of the file."""

    def field(
        name: str, valid: Callable[[str], Any], expected: str, default: str | None = None
    ) -> str:
        value = metadata.get(name, default)
        if value is None or not valid(value):
            found = f"no {name}" if value is None else f"{name} = {value[:80]!r}"
            raise _Malformed(f"has {found} in its metadata; expected {expected}")
        return value

    def is_number(text: str) -> bool:
        return text.isascii() and text.isdigit() and len(text) < 20

    field("format", FORMAT.__eq__, f"{FORMAT!r}, as in a refnn case file")
    version = int(field("version", lambda text: is_number(text) and int(text), "a version from 1"))
    if version > VERSION:
        raise _Malformed(f"has format version {version}; this refnn reads {VERSION}, so upgrade it")
    layer = field("layer", CONFIGS.__contains__, " or ".join(CONFIGS))
    dtype = field("dtype", DTYPES.__contains__, f"one of {', '.join(DTYPES)}")
    seed = int(field("seed", is_number, "a non-negative integer", "0"))
    text = field("config", lambda text: len(text) < 2**16, "a short JSON object")
    try:
        config = CONFIGS[layer](**json.loads(text))
        checked = LAYERS[layer](**vars(config))
    except (ValueError, TypeError, RecursionError, OverflowError) as error:
        raise _Malformed(f"has a config that is not the {layer}'s options: {error}") from None
    return dtype, CONFIGS[layer](**{name: getattr(checked, name) for name in vars(config)}), seed


def _case(arrays: Arrays, dtype: str, config: Any, seed: int) -> Case:
    format = format_of(dtype)
    own = {n: a for n, a in arrays.items() if not n.startswith(("expected.", "tolerance."))}
    for name, array in own.items():
        if name not in ("x", "dy", *MASK_NAMES) and not name.startswith("params."):
            raise ValueError(f"it has an array {name!r}; expected x, dy, params.NAME and masks")
        if array.dtype != format.dtype and not (name in MASK_NAMES and array.dtype == bool):
            raise ValueError(f"{name} has dtype {array.dtype}; expected {dtype}")
    if "x" not in own:
        raise ValueError("it has no array x")
    own = {n: a if a.dtype == bool else a.astype(format.carrier) for n, a in own.items()}
    optional = {name: own.get(name) for name in ("dy", *MASK_NAMES)}
    return checked(
        Case(dtype, config, own["x"], below("params.", own), seed=seed, **optional), MOST_VALUES
    )


def checked(case: Case, most_values: float = math.inf) -> Case:
    """The case with its parameters in the layer's order, if its arrays fit together."""
    layer = LAYERS[case.layer](**vars(case.config)).with_parameters(case.params)
    shape = layer.output_shape(case.x.shape)
    size = math.prod(max(n, 1) for n in shape)
    if case.layer == "encoder":  # a small file can imply large intermediates
        widest = max(shape[1] * case.config.nhead, case.config.dim_feedforward, shape[2])
        size = size // shape[2] * widest
    if size > most_values:
        raise ValueError(f"it needs arrays of {size:,} values; the limit is {most_values:,}")
    if case.layer == "encoder":
        layer._masked_inputs(case.x, case.src_mask, case.src_key_padding_mask)
    elif case.masks:
        raise ValueError(f"{', '.join(case.masks)} was given, but the irrep Dense takes no mask")
    if case.dy is not None and case.dy.shape != shape:
        raise ValueError(f"dy has shape {case.dy.shape}; expected the output's shape, {shape}")
    return case.but(params={name: case.params[name] for name in layer.parameters()})


def result_of(arrays: Arrays, case: Case, gradients: bool) -> Any:
    """What a backend's function would have returned, from the arrays of a result file."""
    if not gradients:
        if "y" not in arrays:
            names = ", ".join(list(arrays)[:6])[:200] or "no array"
            raise Violation("no output", "a result file has no array y", f"it has {names}")
        return arrays["y"]
    return arrays.get("dx"), {name: arrays.get(describe(name)) for name in case.params}
