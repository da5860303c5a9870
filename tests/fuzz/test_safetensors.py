"""A safetensors file is read as the format's own library reads it, or is refused with a clear error."""

import contextlib
import json

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st

from reelfeed import ReelfeedError
from reelfeed.cache import tensorfile
from reelfeed.families.runtime.weights import map_safetensors

NUMBERS = st.sampled_from([0, 1, 2, 3, 8, 24, -1, 2**31, 2**62, 2**63, 2**64 - 1, 10**30, 2.0, True])
VALUES = st.recursive(
    NUMBERS | st.none() | st.sampled_from(["F32", "BF16", "U8", "I64", "BOOL", "F4", "C64", "", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
KEYS = st.sampled_from(["dtype", "shape", "data_offsets", None])
EDITS = st.tuples(st.sampled_from(["a", "b", "empty", "__metadata__"]), KEYS, VALUES | st.lists(NUMBERS))


@st.composite
def files(draw):
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": "I64", "shape": [], "data_offsets": [24, 32]},
        "empty": {"dtype": "U8", "shape": [0, 2], "data_offsets": [32, 32]},
    }
    for name, key, value in draw(st.lists(EDITS, max_size=2)):
        header[name] = header[name] | {key: value} if key and isinstance(header[name], dict) else value
    text = json.dumps(header).encode()
    data = bytearray(len(text).to_bytes(8, "little") + text + bytes(range(32)))
    for place, byte in draw(
        st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), max_size=1)
    ):
        data[place] = byte
    return bytes(data[: draw(st.none() | st.none() | st.integers(0, len(data)))])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def assert_agrees(data, found):
    """`found` has each tensor's shape and bytes. The library also refuses faults that do no harm."""
    with contextlib.suppress(safetensors.SafetensorError):
        expected = safetensors.deserialize(data)
        assert found == {name: (tuple(each["shape"]), bytes(each["data"])) for name, each in expected}


@pytest.mark.parametrize("shape", [[0, 2**63], [0, 2**62, 8]])
def test_an_empty_tensor_of_an_absurd_shape_is_refused(tmp_path, shape):
    text = json.dumps({"a": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (tmp_path / "a").write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(ReelfeedError, match="Download it again"):
        map_safetensors(tmp_path / "a", "weights file")


@given(files())
def test_headers(folder, data):
    path = folder / "a.safetensors"
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    with contextlib.suppress(ValueError):
        fields, _ = tensorfile.parse_header(tensorfile.read_header(str(path)))
        assert_agrees(data, {f.name: (f.shape, data[f.offset : f.offset + f.num_bytes]) for f in fields})
    with contextlib.suppress(ValueError):
        arrays, _ = tensorfile.view_arrays(np.frombuffer(data, np.uint8))
        assert_agrees(data, {name: (array.shape, array.tobytes()) for name, array in arrays.items()})
    with contextlib.suppress(ReelfeedError):
        tensors = map_safetensors(path, "weights file")
        as_bytes = {
            name: bytes(each.reshape(-1).view(torch.uint8).tolist()) for name, each in tensors.items()
        }
        assert_agrees(data, {name: (tuple(tensors[name].shape), each) for name, each in as_bytes.items()})
