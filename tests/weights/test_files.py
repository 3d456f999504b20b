import os
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from refnn.weights.files import read_metadata, read_tensors, write_atomically, write_tensors

GRID = np.arange(12.0).reshape(3, 4)
ARRAYS = {
    "transposed": GRID.T,
    "strided": GRID[::-1, ::2],
    "broadcast": np.broadcast_to(np.float32(2), (2, 3)),
    "0-d": np.array(7),
    "empty": np.zeros((0, 3), np.float16),
    "bool": GRID > 4,
    "bfloat16": GRID.astype(ml_dtypes.bfloat16),
    "special é": np.array([np.nan, -0.0, -np.inf, 5e-324]),
}
METADATA = {key: f'"{key}" ü\n' for key in "hgfedcba"}


def test_round_trip_keeps_every_bit(tmp_path):
    path = tmp_path / "un modèle.safetensors"
    write_tensors(path, ARRAYS, METADATA)
    arrays, metadata = read_tensors(path)
    assert metadata == METADATA == read_metadata(str(path))
    assert {n: (x.dtype, x.shape, x.tobytes()) for n, x in arrays.items()} == {
        n: (x.dtype, x.shape, x.tobytes()) for n, x in ARRAYS.items()
    }


@pytest.mark.parametrize("arrays", [{}, {"x": GRID.astype(">f4")}])
def test_no_metadata_no_arrays_and_foreign_byte_order(tmp_path, arrays):
    write_tensors(tmp_path / "f", arrays, {})
    np.testing.assert_equal(read_tensors(tmp_path / "f"), (arrays, {}))


def test_same_content_gives_the_same_bytes(tmp_path):
    write_tensors(tmp_path / "a", ARRAYS, METADATA)
    write_tensors(tmp_path / "b", dict(reversed(ARRAYS.items())), dict(sorted(METADATA.items())))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


WHOLE = safetensors.numpy.save({"x": GRID})
FLOAT8 = safetensors.numpy.save({"x": GRID.astype(ml_dtypes.float8_e4m3fn)})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (WHOLE[:4], "not a safetensors file"),
        (WHOLE[:20], "truncated"),
        (WHOLE[:-1], "truncated"),
        (WHOLE.replace(b"[3,4]", b"[9,9]"), "damaged"),
        (b"\xff" * 64, "not a safetensors file"),
        (pickle.dumps({}), "a pickle.*save_file"),
        (FLOAT8, "x has dtype F8_E4M3"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, data, cause):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(ValueError, match=f"bad.*{cause}"):
        read_tensors(tmp_path / "bad")


def test_other_refusals(tmp_path):
    np.savez(tmp_path / "a.npz", x=GRID)
    with pytest.raises(ValueError, match=r"a\.npz is a zip archive.*save_file"):
        read_tensors(tmp_path / "a.npz")
    with pytest.raises(ValueError, match="is a folder"):
        read_tensors(tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        read_tensors(tmp_path / "nowhere")
    (tmp_path / "f").write_bytes(WHOLE)
    assert read_tensors(tmp_path / "f", len(WHOLE))[0].keys() == {"x"}
    with pytest.raises(ValueError, match=f"expected at most {len(WHOLE) - 1}"):
        read_tensors(tmp_path / "f", len(WHOLE) - 1)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "kept").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*kept"):
        write_atomically(tmp_path / "kept", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"kept": b"old"}


def test_permissions_and_links_are_as_with_open(tmp_path):
    plain, atomic, link = tmp_path / "plain", tmp_path / "atomic", tmp_path / "link"
    plain.write_bytes(b"")
    write_atomically(atomic, b"")
    assert atomic.stat().st_mode == plain.stat().st_mode
    atomic.chmod(0o600)
    link.symlink_to(atomic)
    write_atomically(link, b"new")
    assert (atomic.read_bytes(), atomic.stat().st_mode & 0o777) == (b"new", 0o600)
