"""Checkpoints as people have them: sharded, from R, quantised in part, or not checkpoints."""

import gzip
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import refnn
from tests.layers.helpers import encoder_case

LAYER = encoder_case().layer
TEMPLATE, ARRAYS = LAYER.reset(), LAYER.parameters()


def test_a_learners_network_from_r(tmp_path):
    arrays = {f"module_list.2.layer.{name}": x for name, x in ARRAYS.items()}
    save_file(arrays | {"__robj__": np.zeros(9, np.uint8)}, tmp_path / "network.pt")
    assert refnn.load(tmp_path / "network.pt", TEMPLATE, prefix="module_list.2.layer.") == LAYER
    with pytest.raises(ValueError, match=r"try prefix='module_list.2.layer.'"):
        refnn.load(tmp_path / "network.pt", TEMPLATE)


def test_shards_load_by_index_or_folder_and_only_as_needed(tmp_path):
    files = {f"a.{name}": f"{n % 2}.safetensors" for n, name in enumerate(ARRAYS)}
    for shard in set(files.values()):
        save_file({n: ARRAYS[n[2:]] for n in files if files[n] == shard}, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files | {"b.weight": "absent.safetensors"}}))
    for source in index, tmp_path:
        assert refnn.load(source, TEMPLATE, prefix="a.") == LAYER
    index.write_text(json.dumps({"weight_map": {"a.x": "../0.safetensors"}}))
    with pytest.raises(ValueError, match="a file beside it"):
        refnn.load(index, TEMPLATE)


def test_a_prefix_reads_nothing_else(tmp_path):
    others = {"big": np.zeros(2**23, np.int8), "b.x": np.zeros(4, ml_dtypes.float8_e4m3fn)}
    save_file({f"a.{name}": x for name, x in ARRAYS.items()} | others, tmp_path / "file")
    tracemalloc.start()
    loaded, peak = (
        refnn.load(tmp_path / "file", TEMPLATE, prefix="a."),
        tracemalloc.get_traced_memory()[1],
    )
    tracemalloc.stop()
    assert loaded == LAYER
    assert peak < 2**22
    with pytest.raises(ValueError, match="F8_E4M3"):
        refnn.load(tmp_path / "file", TEMPLATE, prefix="b.")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (gzip.compress(b"X\n\0\0\0\3", mtime=0), r"\.rds.*safe_save_file"),
        (b"X\n\0\0\0\3\0\4\3\1", r"\.rds.*safe_save_file"),
        ({"0x55d0c8a3b2f0": np.ones(2), "__robj__": np.ones(2)}, "addresses.*safe_save_file"),
        ({"\x1b[2J\nweight": np.ones(2)}, r"surplus: \\x1b\[2J\\nweight"),
    ],
)
def test_a_message_names_the_cause(tmp_path, content, message):
    path = tmp_path / "file"
    path.write_bytes(content) if isinstance(content, bytes) else save_file(content, path)
    with pytest.raises(ValueError, match=message):
        refnn.load(path, TEMPLATE)
