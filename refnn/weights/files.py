"""Named arrays on disk, as safetensors files: data only, so reading one can run no code."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from refnn.core.arrays import Array, Arrays
from refnn.core.names import printable

FilePath: TypeAlias = str | os.PathLike[str]

_DTYPES = {
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
_FROM_TORCH = "save the state dict with safetensors.torch.save_file, not torch.save"
_FROM_R = "in R, load the module and write safetensors::safe_save_file(module$state_dict(), path)"
# gzip, bzip2 and xz; then R's own formats, uncompressed.
_R_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"X\n\0", b"A\n", b"B\n", b"RDX")


def read_tensors(
    path: FilePath, max_bytes: int | None = None, names: Iterable[str] | None = None
) -> tuple[Arrays, dict[str, str]]:
    """The arrays, or just those in `names`, and the metadata of a file of at most `max_bytes`."""
    with _opened(path, max_bytes) as file:
        arrays = {}
        for name in file.keys() if names is None else names:
            if (dtype := file.get_slice(name).get_dtype()) not in _DTYPES.values():
                raise ValueError(
                    f"{path}: {printable(name[:200])} has dtype {dtype}; expected F64, F32, "
                    "F16 or BF16. Quantised weights need their scales applied first."
                )
            if dtype == "BF16":
                import ml_dtypes  # noqa: F401  (teaches NumPy the name; slow to import)
            arrays[name] = file.get_tensor(name)
        return arrays, file.metadata() or {}


def read_names(path: FilePath) -> list[str]:
    with _opened(path, None) as file:
        return list(file.keys())


def read_metadata(path: FilePath) -> dict[str, str]:
    """The metadata of a safetensors file, without reading its arrays."""
    with _opened(path, None) as file:
        return file.metadata() or {}


def write_tensors(path: FilePath, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file atomically. The same content gives the same bytes."""
    # The library would hold two more copies of the arrays, and write the metadata in any order.
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    names, end = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)), 0  # aligned
    for name in names:
        array, start = arrays[name], end
        if array.dtype.name not in _DTYPES or name == "__metadata__":
            raise ValueError(f"{path} cannot hold these arrays: {name!r} has dtype {array.dtype}")
        end += array.nbytes
        header[name] = {
            "dtype": _DTYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = (np.asarray(arrays[n], arrays[n].dtype.newbyteorder("<")).tobytes() for n in names)
    write_atomically(path, itertools.chain([len(text).to_bytes(8, "little"), text], data))


def write_atomically(path: FilePath, data: bytes | Iterable[bytes]) -> None:
    """Put `data` at `path`, which holds its old content until it holds all of the new."""
    target = os.path.realpath(path)  # write through a link, as `open` would
    temporary = os.path.join(os.path.dirname(target), f".refnn-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:  # tempfile's would be readable by the owner alone
            if os.path.isfile(target):
                os.chmod(temporary, os.stat(target).st_mode & 0o777)
            file.writelines([data] if isinstance(data, bytes) else data)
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
        start = file.read(2**16)
    try:
        with safetensors.safe_open(path, framework="numpy") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is {_what_it_is(start, printable(str(error)[:300]))}") from None


def _what_it_is(start: bytes, error: str) -> str:
    """Name a file that safetensors refused, from its first bytes."""
    if not start:
        return "empty; expected a safetensors file"
    if start.startswith(b"PK\x03\x04"):
        return (
            "a zip archive, such as a PyTorch pickle or an .npz; expected a safetensors file. "
            f"From PyTorch, {_FROM_TORCH}. From NumPy, use safetensors.numpy.save_file"
        )
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        return (
            "a Git LFS pointer, not the weights themselves; run `git lfs pull` in its repository, "
            "or download the file"
        )
    if start[8:9] == b"{" and (b"..r" in start or b"__r__" in start):
        return f"from an older torch_save of R's, which safetensors cannot read; {_FROM_R}"
    if start[8:9] == b"{":
        return f"a truncated or damaged safetensors file ({error})"
    if start.startswith(_R_STARTS):
        return f"compressed or serialised like an .rds file, which only R can read; {_FROM_R}"
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return f"a pickle, which could run code; expected a safetensors file: {_FROM_TORCH}"
    return f"not a safetensors file, or only the start of one ({error})"
