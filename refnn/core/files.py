"""Named arrays on disk, as safetensors files: data only, so reading one can run no code."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from refnn.core.arrays import Array, Arrays

FilePath: TypeAlias = str | os.PathLike[str]

_DTYPES = "BOOL U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64 C64"
_FROM_TORCH = "save the state dict with safetensors.torch.save_file, not torch.save"


def read_tensors(path: FilePath, max_bytes: int | None = None) -> tuple[Arrays, dict[str, str]]:
    """The arrays and the metadata of a safetensors file of at most `max_bytes`."""
    import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")

    with _opened(path, max_bytes) as file:
        names = file.offset_keys()
        for name in names:
            if (dtype := file.get_slice(name).get_dtype()) not in _DTYPES.split():
                raise ValueError(f"{path}: {name} has dtype {dtype}; expected one of {_DTYPES}")
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def read_metadata(path: FilePath) -> dict[str, str]:
    """The metadata of a safetensors file, without reading its arrays."""
    with _opened(path, None) as file:
        return file.metadata() or {}


def write_tensors(path: FilePath, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file atomically. The same content gives the same bytes."""
    import json

    import safetensors.numpy

    # The library copies an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        data = memoryview(safetensors.numpy.save(dense, dict(metadata) or None))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} cannot hold these arrays: {error}") from None
    # It also writes the metadata in a random order. Offsets count from the header's end.
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(bytes(data[8:end])), sort_keys=True, separators=(",", ":"))
    header += " " * (-len(header) % 8)
    write_atomically(path, len(header).to_bytes(8, "little") + header.encode() + data[end:])


def write_atomically(path: FilePath, data: bytes) -> None:
    """Put `data` at `path`, which holds its old content until it holds all of the new."""
    target = os.path.realpath(path)  # write through a link, as `open` would
    temporary = os.path.join(os.path.dirname(target), f".refnn-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:  # tempfile's would be readable by the owner alone
            if os.path.isfile(target):
                os.chmod(temporary, os.stat(target).st_mode & 0o777)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


@contextlib.contextmanager
def _opened(path: FilePath, max_bytes: int | None) -> Iterator[Any]:
    import safetensors

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; expected a string or a pathlib.Path")
    size = os.path.getsize(path)
    if not os.path.isfile(path):
        kind = "a folder" if os.path.isdir(path) else "not a regular file"
        raise ValueError(f"{path} is {kind}; expected a safetensors file")
    if max_bytes is not None and size > max_bytes:
        raise ValueError(f"{path} has {size:,} bytes; expected at most {max_bytes:,}")
    with open(path, "rb") as file:
        start = file.read(64)
    try:
        with safetensors.safe_open(path, framework="numpy") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is {_what_it_is(start, error)}") from None


def _what_it_is(start: bytes, error: Exception) -> str:
    """Name a file that safetensors refused, from its first bytes."""
    if not start:
        return "empty; expected a safetensors file"
    if start.startswith(b"PK\x03\x04"):
        return (
            "a zip archive, such as a PyTorch pickle or an .npz; expected a safetensors file. "
            f"From PyTorch, {_FROM_TORCH}. From NumPy, use safetensors.numpy.save_file"
        )
    if start[8:9] == b"{":
        return f"a truncated or damaged safetensors file ({error})"
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return f"a pickle, which could run code; expected a safetensors file: {_FROM_TORCH}"
    return f"not a safetensors file, or only the start of one ({error})"
