"""Columns, from every kind of source into batches, and the choice of files with `where` and `exclude`."""

import io
import json
import math
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import reelfeed as rf
from reelfeed import tables
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.manifest import read_manifest
from reelfeed.datasets import choosing, tar_members
from reelfeed.errors import StorageError
from support.datasets import make_tar, read, skipped, usable, write
from support.footage import MODEL, encode_counts, run_json
from support.media import write_video
from support.released import GOLDEN

NAN = pytest.approx(math.nan, nan_ok=True)
SIZE = {"height": 16, "width": 16}


def png(number):
    Image.new("RGB", (32 + 16 * number, 32), (number, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def npy(value):
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


PICTURES = {f"{number}.png": png(number) for number in range(3)}


def scan_table(folder, cells, name="t.csv", **options):
    """A column `x`. The table vouches for the files, so that no process is started."""
    given = {"path": list(PICTURES), "caption": ["a"] * 3, "width": [32, 48, 64], "height": [32] * 3}
    write(folder, PICTURES)
    if name.endswith(".parquet"):
        pq.write_table(pa.table(given | {"x": cells}), folder / name)
    else:
        rows = [
            dict(zip([*given, "x"], row, strict=True)) for row in zip(*given.values(), cells, strict=True)
        ]
        lines = [";".join(rows[0]), *(";".join(map(str, row.values())) for row in rows)]
        write(folder, {name: "\n".join(lines if name.endswith(".csv") else map(json.dumps, rows))})
    return rf.scan(folder / name, trust_table=True, **{"columns": "x"} | options)


def batch_of(*data):
    data = [rf.plan(each, **SIZE) if isinstance(each, rf.Catalog) else each for each in data]
    [batch] = rf.Loader(rf.mix(data), sum(map(len, data)), shuffle=False)
    order = torch.argsort(batch["dataset_id"] * 100 + batch["sample_id"])
    return {
        key: value[order] if torch.is_tensor(value) else [value[row] for row in order]
        for key, value in batch.items()
        if torch.is_tensor(value) or isinstance(value, list)
    }


def plain(value):
    """A tensor as its type and values."""
    if isinstance(value, list):
        return list(map(plain, value))
    return (str(value.dtype)[6:], value.tolist()) if torch.is_tensor(value) else value


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("t.csv", ["1", " -2", "9007199254740993"], ("int64", [1, -2, 9007199254740993])),
        ("t.csv", ["1", "2,5", "n/a"], ("float64", [1, 2.5, NAN])),
        ("t.csv", ["1", "", "3"], ("float64", [1, NAN, 3])),
        ("t.csv", ["9007199254740993", "", "3"], ["9007199254740993", None, "3"]),
        ("t.csv", ["TRUE", "false", "True"], ("bool", [True, False, True])),
        ("t.csv", ["007", "12", "13"], ["007", "12", "13"]),
        ("t.csv", ["none", "[a] fox", ""], ["none", "[a] fox", None]),
        ("t.csv", ["[1. 2e1]", "(3, -.5,)", "[nan, 6]"], ("float64", [[1, 20], [3, -0.5], [NAN, 6]])),
        ("t.csv", ["['a', 'b']", "[]", ""], [["a", "b"], [], None]),
        ("t.jsonl", ["1", "2", "3"], ["1", "2", "3"]),
        ("t.jsonl", [1, 2.5, "n/a"], ("float64", [1, 2.5, NAN])),
        ("t.jsonl", [[1, 2], None, [3, 4]], ("float64", [[1, 2], [NAN, NAN], [3, 4]])),
        ("t.jsonl", [[[1, 2]], [[3, 4]], [[5, 6]]], ("int64", [[[1, 2]], [[3, 4]], [[5, 6]]])),
        ("t.jsonl", [[1, 2], [], None], [("int64", [1, 2]), ("int64", []), None]),
        ("t.jsonl", [[{"a": 1}], [], []], ['[{"a": 1}]', "[]", "[]"]),
        ("t.parquet", pa.array([1, 2, 3], pa.uint8()), ("uint8", [1, 2, 3])),
        ("t.parquet", pa.array([[1], [2], [3]], pa.list_(pa.float32(), 1)), ("float32", [[1], [2], [3]])),
        ("t.parquet", pa.array(["a", "b", "a"]).dictionary_encode(), ["a", "b", "a"]),
    ],
    ids=str,
)
def test_a_tables_column_reaches_the_batch(tmp_path, monkeypatch, name, cells, expected):
    monkeypatch.setattr(tables, "CHUNK_ROWS", 2)
    monkeypatch.setattr(tables, "SPILL_BYTES", 0)
    catalog = scan_table(tmp_path / "data", cells, name)
    assert plain(batch_of(catalog)["x"]) == expected
    has_gap = any(cell in ("", "n/a", None) for cell in list(cells))
    assert ["no value for the column 'x': 1" in each for each in catalog.warnings] == [True] * has_gap
    rf.plan(catalog, **SIZE).save(tmp_path / "plan")
    assert plain(batch_of(rf.Plan.open(tmp_path / "plan"))["x"]) == expected


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["1.5", "high", "3"], "'high' is not a plain number"),
        (["1.5", "1,234", "3"], "'1,234' is not a plain number"),
        (["true", "maybe", "false"], "'maybe' is not true or false"),
        (["[1, 2]", "[1 2 ... 9]", "[3, 4]"], "not a whole list of numbers"),
        (["[1, 2]", "[[1], [2, 3]]", "[3, 4]"], "lists differ in length"),
    ],
)
def test_a_bad_value_costs_only_its_sample(tmp_path, cells, reason):
    catalog = scan_table(tmp_path, cells)
    [row] = catalog.skipped.to_pylist()
    assert row["path"] == "1.png" and reason in row["reason"] and len(batch_of(catalog)["x"]) == 2


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_long_ids_are_compared_exactly(tmp_path, name):
    cells = [2**55, 2**55 + 1, -(2**55) - 1]
    whole = scan_table(tmp_path, cells, name)
    for test, rows in (
        (f"x == {cells[1]}", [1]),
        (f"x in [5, {cells[2]}]", [2]),
        (f"{cells[1]} > x", [0, 2]),
    ):
        for catalog in (whole.filter(test), scan_table(tmp_path, cells, name, where=test)):
            assert batch_of(catalog)["x"].tolist() == [cells[row] for row in rows]
    others = scan_table(tmp_path, [0.5, 1e200, None], name, where=f"x < {2**60}")
    assert batch_of(others)["x"].tolist() == [0.5]


@pytest.mark.parametrize("data", ["t.parquet", "t.jsonl", "folder", "t.tar"])
def test_where_names_a_key_within_an_object(tmp_path, data):
    test, cells = "X.score > 0 and path != 'a.b'", [{"score": number} for number in range(3)]
    files = PICTURES | {
        f"{number}.json": json.dumps({"x": cell}).encode() for number, cell in enumerate(cells)
    }
    if data in ("folder", "t.tar"):
        write(tmp_path / "folder", files)
        write(tmp_path, {"t.tar": make_tar(files)})
        catalog = rf.scan(tmp_path / data, where=test, scan_workers=1)
    else:
        catalog = scan_table(tmp_path, cells, data, where=test, columns=())
    assert [row["path"][-5:] for row in catalog.table.to_pylist() if not row["reason"]] == ["1.png", "2.png"]


def test_where_chooses_a_table_only_if_it_names_one_of_its_columns(tmp_path):
    captions = {f"{number}.txt": "a fox" for number in range(3)}
    write(tmp_path, PICTURES | captions | {"scores.csv": "path,score\n1.png,5\n"})
    assert rf.scan(tmp_path, where="score > 1 and width > 32", scan_workers=1).layout == "table"
    assert rf.scan(tmp_path, where="width > 32", scan_workers=1).layout == "folder"


def test_a_point_beside_decimal_commas_is_not_guessed_at(tmp_path):
    rows = "path;width;height;score;count\n0.png;32;32;6,5;1.250\n1.png;48;32;4,25;12"
    write(tmp_path, PICTURES | {"de.csv": rows, "en.csv": rows.replace(",", ".")})
    german, english = (
        rf.scan(tmp_path / f"{n}.csv", trust_table=True, columns="count") for n in ("de", "en")
    )
    assert "line 2: '1.250' is unclear" in german.skipped["reason"][0].as_py()
    assert [plain(batch_of(each)["count"]) for each in (german, english)] == [
        ("int64", [12]),
        ("float64", [1.25, 12]),
    ]


@pytest.mark.parametrize("in_tar", [False, True])
def test_json_and_files_beside_a_sample_give_columns(tmp_path, monkeypatch, in_tar):
    files = {}
    for n in range(3):
        files[f"{n}.json"] = json.dumps({"Score": n / 2, "meta": {"lang": "ab"[n % 2]}, "tags": ["t"] * n})
        files |= {f"{n}.pose.npy": npy(np.full((2, 1), n, ">f2")), f"{n}.cls": f"{n}\n", f"{n}.note.txt": "é"}
    files |= PICTURES | {"3.png": png(3), "3.pose.npy": npy(np.array([{}])), "4.png": png(4)}
    files |= {"4.json": '{"score": "high"}'}
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    write(tmp_path, {"0.tar": make_tar(files)} if in_tar else files)
    if in_tar:  # Only a member whose data the last pass did not keep has the tar read again.
        rf.scan(tmp_path, scan_workers=1)
        with monkeypatch.context() as patch:
            patch.delattr(tar_members._Pass, "run")
            rf.scan(tmp_path, columns="score,note")
    names = ["score", "lang=meta.lang, pose", "cls", "note", "tags", "w=width"]
    catalog = rf.scan(tmp_path, columns=names, scan_workers=1)
    batch = batch_of(catalog)
    assert {name: plain(batch[name]) for name in ("score", "lang", "pose", "cls", "note", "tags", "w")} == {
        "score": ("float64", [0, 0.5, 1]),
        "lang": ["a", "b", "a"],
        "pose": ("float16", [[[n], [n]] for n in range(3)]),
        "cls": ("int64", [0, 1, 2]),
        "note": ["é"] * 3,
        "tags": [[], ["t"], ["t", "t"]],
        "w": ("int32", [32, 48, 64]),
    }
    pickled, text = catalog.skipped["reason"].to_pylist()
    assert "never loaded" in pickled and "it is text, and most others are a number" in text
    assert not catalog.warnings
    assert len(rf.plan(catalog.filter("lang == 'a' and 't' in tags"), **SIZE)) == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [("y", "no column or JSON key 'y'"), ("weight=x", "my_weight=weight"), ("a=x,a=width", "each name once")],
)
def test_a_name_that_cannot_work_is_refused(tmp_path, columns, message):
    with pytest.raises(rf.SettingsError, match=message):
        scan_table(tmp_path, [1, 2, 3], columns=columns)


def test_a_column_never_replaces_a_key_of_the_batch(tmp_path):
    with pytest.raises(rf.SettingsError, match="has a 'source_size' of its own"):
        batch_of(scan_table(tmp_path, [1, 2, 3], columns="source_size=x"))


def test_the_datasets_of_a_mix_may_differ(tmp_path, caplog):
    whole, halves, pairs, texts = (
        scan_table(tmp_path, cells) for cells in ([1, 2, 3], [0.5] * 3, ["[1, 2]"] * 3, "abc")
    )
    assert plain(batch_of(whole, halves)["x"]) == ("float64", [1, 2, 3, 0.5, 0.5, 0.5])
    assert plain(batch_of(whole, pairs)["x"])[2:4] == [("int64", 3), ("int64", [1, 2])] and not caplog.text
    without = scan_table(tmp_path, "abc", columns=())
    assert plain(batch_of(without, whole)["x"]) == ("float64", [NAN, NAN, NAN, 1, 2, 3])
    assert batch_of(texts, without)["x"] == [*"abc", None, None, None] and "no column 'x'" in caplog.text
    with pytest.raises(rf.SettingsError, match="text in some datasets"):
        batch_of(whole, texts)


def test_editing_a_column_encodes_nothing_and_keeps_a_loaders_place(tmp_path, capsys, monkeypatch):
    data, cache = tmp_path / "data", tmp_path / "cache"

    def plan_with(cells):
        return rf.plan(scan_table(data, cells), MODEL, resolution=32, frames=(1, 5))

    before = rf.encode(plan_with(["[1]", "[2, 2]", ""]), cache, decode_workers=1)
    plan_with([4, 5, 6])
    assert encode_counts(capsys, data / "t.csv", cache, "--trust-table", "--columns", "x") == (0, 0)
    after = rf.Cache(cache)
    rf.Loader(after).load_state_dict(rf.Loader(before).state_dict())
    by_id = [plain(batch["x"]) for batch in rf.Loader(before, shuffle=False)]
    assert by_id == [[("int64", [1])], [("int64", [2, 2])], [None]]
    assert "column:x" not in after.describe([0])[0]
    for cells in ([7, 8, 9], "abc", [7, 8, 6]):  # Parts of other columns must not be joined with these.
        assert rf.encode(plan_with(cells), cache, part=(0, 2)) is None
        joined = rf.encode(plan_with(cells), cache, part=(1, 2))
    shutil.rmtree(data)
    [packed] = rf.Loader(joined.filter("x > 6"), batch_tokens=64, pack=True, pad_multiple=61, shuffle=False)
    assert packed["x"].tolist() == [[7, 8][each] for each in packed["sample_id"][[0, 1, 1]]]

    def refuse(folder):
        raise StorageError("It is read-only.")

    monkeypatch.setattr("reelfeed.cache.leases.writing", refuse)
    assert rf.encode(plan_with([4, 5, 6]), cache).name == after.name
    with pytest.raises(StorageError, match="read-only"):
        rf.encode(plan_with([0, 0, 0]), cache)


def test_stored_columns_of_this_version_open():
    plan, cache = rf.Plan.open(GOLDEN / "columns-v3/plan"), rf.Cache(GOLDEN / "columns-v3/cache")
    assert json.loads((GOLDEN / "columns-v3/plan/reelfeed-plan.json").read_text())["version"] == 2
    assert read_manifest(CacheFolder(cache.location), cache.name)["version"] == 3
    batch = batch_of(cache)
    assert {name: plain(batch[name]) for name in ("score", "note", "pose", "points", "sample_key")} == {
        "score": ("float64", [0.5, NAN]),
        "note": ["a", None],
        "pose": ("int64", [[[1, 2]], [[3, 4]]]),
        "points": [("int64", [1]), ("int64", [2, 3])],
        "sample_key": ("int64", plan.sample_keys.tolist()),
    }
    assert str(plan.read_columns(np.arange(2)).to_pylist()) == str(
        cache.read_columns(np.arange(2)).to_pylist()
    )


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Three pictures and a video, in several layouts. All but `2.png` have a score of 9."""
    folder = tmp_path_factory.mktemp("layouts")
    media = PICTURES | {"3.mp4": write_video(folder / "3.mp4", 20, 64, 48, 10).read_bytes()}
    scores = {name: 1 if name == "2.png" else 9 for name in media}
    beside = {f"{name[0]}.json": json.dumps({"My score": each}).encode() for name, each in scores.items()}
    write(folder / "kohya/2_cat", media | beside)
    rows = "".join(f"kohya/2_cat/{name},cat,{score}\n" for name, score in scores.items())
    listed = "".join(f"kohya/2_cat/{name} 0\n" for name in media)
    tars = {"tars/a.tar": make_tar(media | beside), "tars/b.tar": make_tar({"9.png": png(0)})}
    return write(folder, tars | {"t.csv": f"path,caption,my_score\n{rows}", "list.txt": listed})


@pytest.mark.parametrize("data", ["kohya", "kohya/2_cat", "t.csv", "list.txt", "tars"])
def test_where_means_the_same_in_every_layout(layouts, data):
    def kept(where):
        files = rf.scan(layouts / data, where=where, scan_workers=1).table.to_pylist()
        assert all("`where`" in each["reason"] for each in files if each["reason"] and "png" in each["path"])
        return "".join(each["path"][-5] for each in files if not each["reason"])

    assert kept("my_score > 5 and width > 32") == "13"
    assert kept("My_Score < 5 or (fps == 10 and frames == 20 and duration == 2)") == "23"
    assert kept("kind == 'image' and not '.png/' in path and 40 < width") == "12"
    with pytest.raises(rf.SettingsError, match=r"no column 'widht'\. Did you mean 'width'"):
        read(layouts / data, where="widht > 5")


def test_what_fails_whatever_its_size_is_not_probed(layouts):
    listing = read(layouts / "t.csv", where="my_score > 5 and width > 32")
    assert (
        list(skipped(listing)) == ["kohya/2_cat/2.png"] and choosing.IS_TESTED in listing.records.column_names
    )


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("*.GIF", "a.jpg old/a.jpg x/old/c [2].jpg"),
        ("old", "a.jpg x/b.gif"),
        ("./old/", "a.jpg x/b.gif x/old/c [2].jpg"),
        ("x\\*.jpg", None),
        ("x/**/*.jpg", "a.jpg old/a.jpg x/b.gif"),
        ("[a-b].???", "x/old/c [2].jpg"),
        ("c [2].jpg", "a.jpg old/a.jpg x/b.gif"),
        ("ROOT/a.jpg", "old/a.jpg x/b.gif x/old/c [2].jpg"),
    ],
)
def test_exclude_takes_patterns(tmp_path, pattern, left):
    names = ["a.jpg", "old/a.jpg", "x/b.gif", "x/old/c [2].jpg"]
    listing = read(
        write(tmp_path, dict.fromkeys(names, b"x")), exclude=pattern.replace("ROOT", str(tmp_path))
    )
    assert " ".join(usable(listing)) == (left or " ".join(names))
    assert sorted([*usable(listing), *skipped(listing)]) == names
    assert any("No path fits" in warning for warning in listing.warnings) == (left is None)


def test_commands_narrow_tars_and_saved_plans(layouts, tmp_path, capsys):
    flags = ["--frames", "1,5", "--columns", "my_score", "--exclude", "b.tar", "--exclude", "0.*"]
    summary = run_json(capsys, "plan", layouts / "tars", *flags, "--save", tmp_path / "plan")
    assert [each["path"] for each in summary["skipped"]] == ["a.tar/0.png", "b.tar"] and not summary[
        "warnings"
    ]
    assert run_json(capsys, "plan", tmp_path / "plan", *flags) == summary
    view = run_json(capsys, "plan", tmp_path / "plan", "--where", "my score > 5", "--exclude", "*.mp4")
    assert view["num_samples"] == 1 and len(view["skipped"]) == 4
