"""Whatever a table or a filter holds, it is read or refused with a message, and no row goes missing."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelfeed.datasets.filters import apply_filter
from reelfeed.datasets.rows import Rows
from reelfeed.errors import ReelfeedError
from support.datasets import read, usable, write

KEYS = st.sampled_from(
    [
        "file_name",
        "path",
        "caption",
        "text",
        "label",
        "start",
        "end",
        "split",
        "mask_path",
        "messages",
        "images",
        "videos",
        "task",
        "reference_path",
        "target_file_name",
        "youtube_id",
        "time_start",
        "items",
        "type",
        "role",
        "content",
        "duration",
        "crop_method",
        "tags",
    ]
) | st.text(max_size=3)
WORDS = st.sampled_from(
    [
        *[
            "a.jpg",
            "b.mp4",
            "A.JPG",
            "train",
            "val",
            "7",
            "-1",
            "1,5",
            "1e999",
            "0:01",
            "nan",
            "image",
            "text",
            "target",
            "center",
            "../x",
            "a/b",
        ],
        "",
    ]
)
MARKS = st.sampled_from([*'"",,;\t|\n\n\r \'\\[]{}:#\ufeff', "::", "['a', 'b']", "\\ud83d"])
NOISE = st.lists(WORDS | MARKS | st.text(max_size=2), max_size=30).map("".join)
VALUES = st.recursive(
    WORDS | NOISE | st.none() | st.booleans() | st.integers() | st.floats() | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=4)
ROWS = st.lists(OBJECTS | OBJECTS.map(lambda row: {"file_name": "a.jpg"} | row) | VALUES, max_size=4)
DELIMITED = st.builds(
    lambda mark, keys, rows: "\n".join(map(mark.join, [keys, *rows])),
    st.sampled_from(",;\t"),
    st.lists(KEYS, max_size=4).map(lambda keys: ["file_name", *keys]) | st.lists(KEYS, max_size=3),
    st.lists(st.lists(WORDS | NOISE, max_size=5), max_size=4),
)
FILES = st.one_of(
    st.tuples(st.sampled_from(["t.csv", "t.txt", "t.jsonl"]), DELIMITED | NOISE),
    st.tuples(st.just("t.jsonl"), ROWS.map(lambda rows: "\n".join(map(json.dumps, rows)))),
    st.tuples(st.just("t.json"), (ROWS | VALUES).map(json.dumps)),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("tables"), ["a.jpg", "b.mp4", *(f"{row}.jpg" for row in range(5))])


@given(file=FILES, captions=st.lists(NOISE, min_size=1, max_size=5), mark=st.sampled_from(",;\t"))
def test_tables(folder, file, captions, mark):
    name, text = file
    try:
        listing = read(write(folder, {name: text}) / name)
    except ReelfeedError as error:
        assert name in str(error)
    else:
        listing.records.validate(full=True)
        assert all(usable(listing).values())

    written = io.StringIO()
    rows = [(f"{row}.jpg", caption.replace("\0", "")) for row, caption in enumerate(captions)]
    csv.writer(written, delimiter=mark).writerows([("file_name", "caption"), *rows])
    listing = read(write(folder, {"sound.csv": written.getvalue()}) / "sound.csv")
    assert list(usable(listing)) == [path for path, _ in rows]


TABLE = pa.table(
    {"score": ["1", "5.5", "", "x"], "camera_motion": ["pan", None, "", "it's"], "tags": [[1]] * 4}
)
OPERANDS = st.sampled_from(
    [
        *[
            "score",
            "tags",
            "other",
            "5",
            "-2.5",
            "1e999",
            "True",
            "None",
            "'pan'",
            "''",
            "[]",
            "[1,'a',True]",
            "'\\ud83d'",
            "2j",
        ],
        "camera motion",
    ]
)
OPERATORS = st.sampled_from([*["==", "!=", "<", ">=", "in", "and", "or", "is", "+", ",", "."], "not in"])
TESTS = st.recursive(
    OPERANDS | st.text(max_size=3) | st.text(max_size=3).map(repr),
    lambda inner: (
        st.tuples(inner, OPERATORS, inner).map(" ".join)
        | st.builds(str.format, st.sampled_from(["({})", "not {}", "-{}", "[{}]", "not " * 40 + "{}"]), inner)
    ),
    max_leaves=6,
)


@given(where=TESTS)
def test_filters(where):
    rows = Rows("t.csv", TABLE, np.arange(4))
    try:
        passes, fails = (
            apply_filter(rows, each).is_null().to_pylist() for each in (where, f"not ({where}\n)")
        )
    except ReelfeedError as error:
        assert "`where`" in str(error) or "t.csv" in str(error)
    else:
        assert len(passes) == 4 and not any(map(min, passes, fails))
