"""The case file round-trips, stays readable, and refuses what is not one."""

import contextlib
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refnn.conformance import EncoderConfig, read_case, replay, write_case
from refnn.conformance.cases.formats import DTYPES
from refnn.conformance.files.case_file import MOST_BYTES, parse_metadata
from refnn.weights.files import read_tensors, write_tensors
from tests.conformance.samples import JSON_VALUES, dense_case, encoder_case

STORED = Path(__file__).with_name("version-1.safetensors")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (encoder_case, "mask=float_3d,padding=bool,seed=7"),
        (encoder_case, "mask=causal,bias=False,length=0"),
        (dense_case, "seed=7"),
    ],
)
def test_a_case_round_trips(tmp_path, make, axes, dtype):
    case, path = make(f"{axes},dtype={dtype}"), tmp_path / "cas n° 1 é.safetensors"
    write_case(path, case, notes={"author": "é"})
    again, metadata = read_case(path)
    assert (again.dtype, again.config, again.seed) == (dtype, case.config, case.seed)
    assert again.arrays.keys() == case.arrays.keys()
    for name, array in case.arrays.items():
        np.testing.assert_array_equal(again.arrays[name], array, strict=True)
    assert metadata["author"] == "é"
    assert read_tensors(path)[0]["x"].dtype.name == dtype
    assert list(tmp_path.iterdir()) == [path]


def test_a_stored_version_1_file_opens_and_means_the_same():
    case, metadata = read_case(STORED)
    assert metadata["version"] == "1"
    assert case.config == EncoderConfig(2, 5, activation="gelu", norm_first=True)
    assert case.dtype == "bfloat16"
    assert case.src_key_padding_mask.dtype == bool
    assert np.isneginf(case.src_mask).any()
    assert replay("numpy", STORED).passed

    class Stored:
        def encoder_forward(self, case):
            return read_tensors(STORED)[0]["expected.y"]

    assert replay(Stored, STORED).margin < 1e-6


@pytest.mark.parametrize(
    ("arrays", "metadata", "cause"),
    [
        ({}, {"format": None}, "no format"),
        ({}, {"format": "pt"}, "format = 'pt'"),
        ({}, {"version": "2"}, "version 2.*upgrade"),
        ({}, {"layer": "decoder"}, "layer = 'decoder'"),
        ({}, {"dtype": "float32"}, "has dtype bfloat16; expected float32"),
        ({}, {"config": '{"heads": 2}'}, "heads"),
        ({}, {"config": "[" * 9999}, "config"),
        ({}, {"seed": "-1"}, "seed = '-1'"),
        ({"x": None}, {}, "no array x"),
        ({"params.norm1.bias": None}, {}, "norm1.bias"),
        ({"mask": np.zeros(1)}, {}, "an array 'mask'"),
        ({"dy": np.zeros(3, ml_dtypes.bfloat16)}, {}, "dy has shape"),
        ({"src_key_padding_mask": np.zeros((2, 4), "uint8")}, {}, "uint8"),
        (
            {
                "x": np.zeros((0, 10**6, 6), ml_dtypes.bfloat16),
                "src_mask": None,
                "src_key_padding_mask": None,
            },
            {},
            "the limit is",
        ),
    ],
)
def test_a_malformed_case_is_refused_by_name_and_cause(tmp_path, arrays, metadata, cause):
    edited = [
        {name: value for name, value in (stored | edits).items() if value is not None}
        for stored, edits in zip(read_tensors(STORED), (arrays, metadata), strict=True)
    ]
    write_tensors(path := tmp_path / "odd.safetensors", *edited)
    with pytest.raises(ValueError, match=f"(?s)odd.safetensors.*{cause}"):
        read_case(path)


@pytest.mark.parametrize(
    ("size", "cause"),
    [(0, "empty"), (5, "only the start"), (200, "truncated"), (-1, "truncated")],
)
def test_a_cut_file_is_refused(tmp_path, size, cause):
    (path := tmp_path / "cut").write_bytes(STORED.read_bytes()[:size])
    with pytest.raises(ValueError, match=f"cut is .*{cause}"):
        read_case(path)


def test_an_oversized_file_is_refused_unread(tmp_path):
    x = {"dtype": "U8", "shape": [MOST_BYTES], "data_offsets": [0, MOST_BYTES]}
    header = json.dumps({"__metadata__": read_case(STORED)[1], "x": x}).encode()
    (path := tmp_path / "large").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + MOST_BYTES)  # sparse
    with pytest.raises(ValueError, match=r"large has .* bytes; expected at most"):
        read_case(path)


def test_a_write_replaces_only_a_case_file(tmp_path):
    write_tensors(weights := tmp_path / "weights", {"w": np.ones(2)}, {})
    before = weights.read_bytes()
    with pytest.raises(FileExistsError, match="weights"):
        write_case(weights, dense_case())
    assert weights.read_bytes() == before
    write_case(tmp_path / "case", dense_case())
    write_case(tmp_path / "case", encoder_case())
    assert read_case(tmp_path / "case")[0].layer == "encoder"


@settings(max_examples=300)
@given(st.sampled_from([encoder_case(), dense_case()]), st.data())
def test_any_metadata_is_read_or_refused(case, data):
    config = vars(case.config)
    config = config | data.draw(
        st.dictionaries(st.sampled_from([*config]), JSON_VALUES, max_size=2)
    )
    metadata = {"format": "refnn-case", "version": "1", "layer": case.layer, "seed": "0"}
    metadata |= {"dtype": "float32", "config": json.dumps(config)}
    texts = st.text() | JSON_VALUES.map(json.dumps)
    metadata |= data.draw(st.dictionaries(st.sampled_from([*metadata]), texts, max_size=1))
    with contextlib.suppress(ValueError):
        dtype, parsed, seed = parse_metadata(metadata)
        assert dtype in DTYPES
        assert seed >= 0
        assert type(parsed) is type(case.config)


@given(st.integers(0, 1500), st.binary(min_size=1, max_size=2))
def test_a_damaged_header_is_read_or_refused_by_name(tmp_path_factory, at, damage):
    data = bytearray(STORED.read_bytes())
    data[at : at + len(damage)] = damage
    (path := tmp_path_factory.getbasetemp() / "damaged").write_bytes(data)
    try:
        read_case(path)
    except ValueError as error:
        assert str(path) in str(error)
