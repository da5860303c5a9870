"""Whatever a dataset or an option gives is used, or named in one line."""

import json
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reelfeed.errors import ReelfeedError
from support.datasets import jsonl, make_tar, read, skipped, usable, write

ROW = {"file_name": "a.jpg", "caption": "a fox", "mood": "calm"}
SIDECAR = json.dumps({"caption": "a fox", "mood": "calm"})
MESSAGES = {"messages": [{"path": "a.jpg", "role": "target", "mood": "calm"}]}


@pytest.mark.parametrize(
    "files",
    [
        {"part-0.jsonl": jsonl(ROW, ROW), "part-1.jsonl": jsonl(ROW)},
        {"metadata.csv": "file_name,caption,Mood\na.jpg,a fox,calm"},
        {"metadata.csv": "file_name,mood\na.jpg,calm"},
        {"a.json": SIDECAR, "b.jpg": "", "b.json": SIDECAR},
        {"meta.json": json.dumps([ROW])},
        {
            "meta.json": json.dumps(
                {"mood": "calm", "items": [{"file_name": "a.jpg", "caption": "a fox"}]}, indent=1
            )
        },
        {"edits.jsonl": jsonl(MESSAGES, MESSAGES)},
        {f"{n}.tar": make_tar({"0.jpg": b"", "0.json": SIDECAR.encode()}) for n in range(3)},
        {f"{n}.tar": make_tar({"0.jpg": b"", "0.mood.npy": b""}) for n in range(3)},
        {"d.toml": "mood = 1\n[[datasets]]\n[[datasets.subsets]]\nimage_dir = '.'"},
        {"d.toml": "[[datasets]]\n[[datasets.subsets]]\nimage_dir = '.'\nmood = 1"},
    ],
)
def test_what_is_not_read_is_named_once(tmp_path, files):
    listing = read(write(tmp_path, {"a.jpg": "", **files}))
    [warning] = listing.warnings
    assert usable(listing) and warning.count("mood") == 1


def test_columns_beside_embedded_media_are_named(tmp_path):
    table = pa.table({"image": [b"x"], "text": ["a fox"], "audio": [b"y"], "mood": ["calm"]})
    pq.write_table(table, tmp_path / "0.parquet")
    assert read(tmp_path).warnings == ("These columns are not read: audio, mood.",)


def test_a_column_counts_as_used_by_a_filter_and_needs_no_name_to_be_named(tmp_path):
    write(tmp_path, {"a.jpg": "", "t.csv": ",path,caption,score,,\n0,a.jpg,a fox,5,asleep,"})
    assert read(tmp_path, where="score > 1").warnings == ("These columns are not read: column 5 (no name).",)


@pytest.mark.parametrize(
    ("files", "option"),
    [
        ({}, {"caption_extension": "tags"}),
        ({}, {"encoding": "gbk"}),
        ({}, {"frame_folders": True}),
        ({}, {"split": "all"}),
        ({"a.txt": "a fox"}, {"media_root": "elsewhere"}),
        ({"t.csv": "path,caption\na.jpg,a fox"}, {"caption_lines": "first"}),
        ({f"{n}.tar": make_tar({"0.jpg": b""}) for n in range(2)}, {"caption_column": "alt"}),
    ],
)
def test_options_with_nothing_to_act_on_are_named(tmp_path, files, option):
    write(tmp_path, {"a.jpg": "", **files})
    [warning], [name] = read(tmp_path, **option).warnings, option
    assert f"`{name}`" in warning and not read(tmp_path).warnings


def test_options_that_act_are_not(tmp_path):
    write(tmp_path, {"train/clip/1.jpg": "", "train/clip/2.jpg": "", "train/clip.tags": "a\nb"})
    options = {"caption_extension": "tags", "caption_lines": "first", "encoding": "gbk", "split": "train"}
    assert not read(tmp_path, frame_folders=True, **options).warnings


def test_captions_that_give_way_are_named(tmp_path):
    kohya = write(tmp_path / "kohya", {"5_fox/a.jpg": "", "5_fox/a.txt": "one\ntwo"})
    assert "`caption_lines='whole'`" in read(kohya).warnings[0]
    assert not read(kohya, caption_lines="first").warnings
    files = {
        "a.jpg": "",
        "a.txt": "one",
        "meta.json": '{"items": [{"file_name": "a.jpg", "caption": "two"}]}',
    }
    listing = read(write(tmp_path / "nemo", files))
    assert usable(listing) == {"a.jpg": ["two"]} and "Caption files that are not read" in listing.warnings[0]


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ('a.jpg,"Nice\nb.jpg,an owl\nc.jpg,a record of 12"', "lines 2 to 4 of t.csv"),
        ('a,"Nice\nc,a record of 12"', "lines 2 to 3 of t.csv"),
        ('a.jpg,"A fox, asleep.\nIt snows, too."', None),
    ],
)
def test_stray_quotes_that_join_rows_are_named(tmp_path, rows, lines):
    write(tmp_path, {"a.jpg": "", "t.csv": f"path,caption\n{rows}"})
    warnings = read(tmp_path / "t.csv").warnings
    assert lines in warnings[0] if lines else not warnings


@pytest.mark.parametrize(
    ("names", "is_doubtful"),
    [("1_cat 2_dog 3_bird", True), ("0_cat 1_dog", True), ("10_cat 10_dog", False), ("5_cat 20_dog", False)],
)
def test_numbered_classes_may_be_taken_for_repeats(tmp_path, names, is_doubtful):
    write(tmp_path, [f"{name}/a.jpg" for name in names.split()])
    assert ("`layout='folder'`" in "".join(read(tmp_path).warnings)) == is_doubtful
    assert not read(tmp_path, layout="kohya").warnings


def test_the_hub_is_tried_only_after_saying_so(tmp_path, monkeypatch, caplog):
    def download(*args, **options):
        raise OSError(f"after {len(caplog.records)} message")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(ReelfeedError, match=r"no file or.*hub.*after 1 message"),
    ):
        read("data/train")
    (tmp_path / "data").mkdir()
    with pytest.raises(ReelfeedError, match=r"no file or.*hf://datasets/data/train"):
        read("data/train")


@pytest.mark.parametrize(
    ("files", "unread"),
    [
        ({"a.txt": "one", "t.csv": "path,caption\na.jpg,two"}, "t.csv"),
        ({"a.txt": "one", "metadata.csv": "file_name,text\na.jpg,two"}, "a.txt"),
        ({"a.json": '{"alt": "one"}'}, "a.json"),
    ],
)
def test_a_folder_that_fits_two_formats(tmp_path, files, unread):
    listing = read(write(tmp_path, {"a.jpg": "", "README.txt": "", **files}))
    [warning] = listing.warnings
    assert listing.layout in warning and f": {unread}. " in warning and "`layout`" in warning
    assert not read(tmp_path, layout=listing.layout).warnings


def test_a_file_that_a_list_of_captions_names_twice(tmp_path):
    entries = [{"file_name": "a.jpg", "caption": text} for text in ("one", "two")]
    assert (
        "same file: 1" in read(write(tmp_path, {"a.jpg": "", "meta.json": json.dumps(entries)})).warnings[0]
    )


def test_a_key_that_works_in_one_entry_is_still_named_in_another(tmp_path):
    entry = "[[datasets]]\nimage_directory = '.'\nbucket_no_upscale = true\n"
    write(tmp_path, {"a.jpg": "", "a.txt": "a", "d.toml": f"{entry}enable_bucket = true\n{entry}"})
    [warning] = read(tmp_path / "d.toml").warnings
    assert warning.endswith(": bucket_no_upscale in [[datasets]] 2.")


def test_stray_files_bring_no_false_remedy(tmp_path):
    write(tmp_path, {"a.jpg": "", "a.txt": "a", "losses.csv": "step,loss\n1,2", "pyproject.toml": "[x]"})
    assert not read(tmp_path).warnings
    [warning] = read(write(tmp_path, {"a.caption": "b"})).warnings
    assert warning.endswith("a.caption. To use them, set `caption_extension`.")


def test_a_file_that_sd_scripts_metadata_lacks(tmp_path):
    toml = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'i'\nmetadata_file = 'm.json'"
    write(tmp_path, {"i/a.jpg": "", "i/b.jpg": "", "d.toml": toml, "m.json": '{"a": {"caption": "a"}}'})
    assert "No entry of m.json" in skipped(read(tmp_path / "d.toml"))["i/b.jpg"]


@pytest.mark.parametrize(
    ("name", "text", "captions"),
    [
        ("t.json", '{"path": "a.jpg", "caption": "x", "data": [1, 2]}', ["x"]),
        ("a.json", '{"caption": "", "text": "x"}', ["x"]),
        ("t.csv", "path,text\na.jpg,\"['x', nan, None]\"", ["x"]),
        ("t.csv", "path,text\na.jpg,\"('x', 'y')\"", ["x", "y"]),
        ("t.csv", "path,text\na.jpg,('x')", ["('x')"]),
    ],
)
def test_a_caption_is_found_among_what_surrounds_it(tmp_path, name, text, captions):
    assert usable(read(write(tmp_path, {"a.jpg": "", name: text}))) == {"a.jpg": captions}


@pytest.mark.parametrize(("second_line", "warns"), [("b,a 12", True), ("red, and asleep", False)])
def test_joined_rows_of_which_only_one_has_an_extension(tmp_path, second_line, warns):
    write(tmp_path, {"a.jpg": "", "t.csv": f'path,text\na.jpg,"Nice\n{second_line}"'})
    assert ("lines 2 to 3" in "".join(read(tmp_path).warnings)) == warns


@pytest.mark.parametrize(
    ("data", "row", "where", "is_missed"),
    [
        ("", "a.mp4,0,0.5,blurry", "not 'blurry' in caption", True),
        ("rows.csv", "a.mp4,,,blurry", "not 'blurry' in caption", True),
        ("", "a.mp4,,,sharp", "not 'blurry' in caption", False),
        ("rows.csv", "a.mp4,,,plain", "not 'blurry' in caption", False),
        ("", "a.mp4,0,0.5,blurry", "path != 'caption'", False),
    ],
)
def test_where_says_when_it_misses_the_captions_of_edits(tmp_path, caplog, data, row, where, is_missed):
    write(tmp_path / "data", ["a.mp4"])
    write(tmp_path / "data", {"rows.csv": "path,caption\na.mp4,plain\n"} if data else {"a.txt": "plain"})
    write(tmp_path, {"edits.csv": f"path,start,end,caption\n{row}\n"})
    read(tmp_path / "data" / data, edits=str(tmp_path / "edits.csv"), where=where)
    assert ("misses those that `edits` gives" in caplog.text) == is_missed


def test_the_values_beside_a_file_that_is_left_out_are_not_called_unread(tmp_path):
    write(tmp_path / "data", {"a.jpg": "", "b.jpg": "", "a.json": '{"score": 1}', "b.json": '{"score": 2}'})
    write(tmp_path, {"edits.csv": "path,keep\nb.jpg,no\n"})
    listing = read(tmp_path / "data", edits=str(tmp_path / "edits.csv"), columns=("score",))
    assert list(skipped(listing)) == ["b.jpg"]
