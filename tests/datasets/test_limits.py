"""Odd and oversized input is refused quickly, and costs no more than itself."""

import json
import os

import pytest

from reelfeed.errors import ReelfeedError
from support.datasets import jsonl, make_tar, read, skipped, usable, write

pytestmark = pytest.mark.timeout(60)

ROW = {"file_name": "a.jpg", "caption": "a fox"}
BAD_VALUES = {
    "deep": "[" * 100_000 + "]" * 100_000,
    "just too deep": '{"a":' * 65 + "1" + "}" * 65,
    "many digits": '["", ' + "9" * 5000 + "]",
    "long": json.dumps("x" * (17 << 20)),
}


def test_special_files_are_listed_and_never_opened(tmp_path):
    write(tmp_path, {"a.jpg": "", "c.jpg": "", "t.tsv": "path\na.jpg\nb.jpg"})
    for name in ("a.txt", "b.jpg", "metadata.csv", "d.toml", "0.tar"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "c.txt").symlink_to("c.txt")
    (tmp_path / "c.json").symlink_to(os.devnull)
    listing = read(tmp_path)
    assert list(usable(listing)) == ["a.jpg", "c.jpg"]
    assert sum("never opened" in reason for reason in skipped(listing).values()) == 7
    assert "never opened" in skipped(read(tmp_path / "t.tsv"))["b.jpg"]
    for data, options in ((tmp_path / "0.tar", {}), (tmp_path, {"subset_file": tmp_path / "a.txt"})):
        with pytest.raises(ReelfeedError, match="pipe"):
            read(data, **options)


@pytest.mark.parametrize("kind", BAD_VALUES)
def test_bad_json_costs_only_its_sample(tmp_path, kind):
    bad = f'{{"file_name": "b.jpg", "caption": {BAD_VALUES[kind]}}}'
    files = {"a.jpg": "", "b.jpg": "", "a.json": json.dumps(ROW), "b.json": bad}
    tar = make_tar({name: text.encode() for name, text in files.items()})
    write(tmp_path / "loose", files)
    write(tmp_path, {"a.jpg": "", "b.jpg": "", "t.jsonl": jsonl(ROW) + bad, "0.tar": tar})
    for data in ("loose", "t.jsonl", "0.tar"):
        listing = read(tmp_path / data)
        assert list(usable(listing).values()) == [["a fox"]]
        [reason] = skipped(listing).values()
        assert "nested more than 64" in reason or "limit of 16 MiB" in reason


def test_rows_with_ever_new_keys_do_not_fill_the_memory(tmp_path):
    nested = (ROW | {"tags": {f"tag{row}": 1}} for row in range(5000))
    flat = (ROW | {f"tag{row}": 1} for row in range(1100))
    write(tmp_path, {"a.jpg": "", "nested.jsonl": jsonl(*nested), "flat.jsonl": jsonl(*flat)})
    assert read(tmp_path / "nested.jsonl").records["reason"].null_count == 5000
    assert "more than 1,000 columns" in skipped(read(tmp_path / "flat.jsonl"))["flat.jsonl"]


@pytest.mark.parametrize(
    "row",
    ["b.jpg,,1e999", "b.jpg,,99999999999:00", "x/" * 3000 + "b.jpg,,", "b.jpg," + BAD_VALUES["long"]],
    ids=len,
)
def test_a_wild_row_costs_only_itself(tmp_path, row):
    write(tmp_path, {"a.jpg": "", "b.jpg": "", "t.csv": f"path,caption,end\n{row}\na.jpg,a fox,"})
    listing = read(tmp_path / "t.csv")
    assert usable(listing) == {"a.jpg": ["a fox"]}
    assert "line 2" in next(iter(skipped(listing).values()))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.toml", "a = " + "[" * 3000 + "]" * 3000, "nested more"),
        ("d.toml", "a." * 200_000 + "a = 1", "nested more"),
        ("d.toml", "a = " + "9" * 5000, "thousands of digits"),
        ("d.toml", "#" * (2 << 20), "limit of 1 MiB"),
        ("t.json", BAD_VALUES["deep"], "nested more"),
        ("t.csv", "path" + ",a" * 5000 + "\na.jpg", "1,000 columns"),
    ],
    ids=lambda value: value[:12],
)
def test_files_beyond_a_limit_are_refused(tmp_path, name, text, message):
    with pytest.raises(ReelfeedError, match=message):
        read(write(tmp_path, {name: text}) / name)


@pytest.mark.parametrize(
    "where", ["not " * 900 + "n", "(" * 3000 + "n" + ")" * 3000, "n > " + "-" * 900 + "1"], ids=len
)
def test_deep_filters_are_refused(tmp_path, where):
    with pytest.raises(ReelfeedError, match="`where` cannot be"):
        read(write(tmp_path, {"a.jpg": "", "t.csv": "path,n\na.jpg,1"}) / "t.csv", where=where)


def test_huge_repeats_do_not_wrap_round(tmp_path):
    write(tmp_path, [*(f"img/999999_a/{number}.jpg" for number in range(2200)), "reg/1_b/r.jpg"])
    assert usable(read(tmp_path, layout="kohya"), "repeats")["reg/1_b/r.jpg"] == 2**31 - 1


def test_half_a_character_in_a_filter_is_refused(tmp_path):
    with pytest.raises(ReelfeedError, match="text in quotes"):
        read(write(tmp_path, {"a.jpg": "", "t.csv": "path,n\na.jpg,1"}) / "t.csv", where=r"n == '\ud83d'")


def test_a_first_line_of_brackets_does_not_make_jsonl_one_list(tmp_path):
    write(tmp_path, {"a.jpg": "", "t.jsonl": "[" * 3000 + "\n" + jsonl(ROW)})
    assert usable(read(tmp_path / "t.jsonl")) == {"a.jpg": ["a fox"]}
