"""The case file: one safetensors format for failing cases, golden vectors and outside programs.

docs/case-files.md specifies it.
"""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from refnn.conformance.cases.case import Case
from refnn.conformance.cases.formats import DTYPES, format_of
from refnn.conformance.cases.recipe import MOST_VALUES
from refnn.conformance.targets import TARGETS
from refnn.core.arrays import Arrays, is_float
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
        n: a.astype(case.format.dtype) if is_float(a.dtype) else a for n, a in case.arrays.items()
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
    except (ValueError, TypeError, OverflowError) as error:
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
    layer = field("layer", TARGETS.__contains__, f"one of {', '.join(TARGETS)}")
    dtype = field("dtype", DTYPES.__contains__, f"one of {', '.join(DTYPES)}")
    seed = int(field("seed", is_number, "a non-negative integer", "0"))
    text = field("config", lambda text: len(text) < 2**16, "a short JSON object")
    try:
        options = {
            name: tuple(v) if isinstance(v, list) else v for name, v in {**json.loads(text)}.items()
        }
        return dtype, TARGETS[layer].config(**options), seed
    except (ValueError, TypeError, RecursionError) as error:
        raise _Malformed(f"has a config that is not the {layer}'s options: {error}") from None


def _case(arrays: Arrays, dtype: str, config: Any, seed: int) -> Case:
    format, target = format_of(dtype), config.target
    own = {n: a for n, a in arrays.items() if not n.startswith(("expected.", "tolerance."))}
    known = [*target.inputs, *target.optional, "dy"]
    for name, array in own.items():
        if name not in known and not name.startswith("params."):
            raise ValueError(
                f"it has an array {name!r}; expected {', '.join(known)} and params.NAME"
            )
        if array.dtype != format.dtype and (name not in target.optional or is_float(array.dtype)):
            raise ValueError(f"{name} has dtype {array.dtype}; expected {dtype}")
    if missing := [name for name in target.inputs if name not in own]:
        raise ValueError(f"it has no array {missing[0]}")
    own = {n: a.astype(format.carrier) if is_float(a.dtype) else a for n, a in own.items()}
    case = Case(
        dtype, config, params=below("params.", own), seed=seed, **{n: own.get(n) for n in known}
    )
    case = target.checked(case)
    if (size := target.recipe_of(case).size) > MOST_VALUES:  # a small file can imply large steps
        raise ValueError(f"it needs arrays of {size:,} values; the limit is {MOST_VALUES:,}")
    if case.dy is not None and case.dy.shape != (shape := target.output_shape(case)):
        raise ValueError(f"dy has shape {case.dy.shape}; expected the output's shape, {shape}")
    return case
