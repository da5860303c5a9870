import json
import unicodedata

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reelfeed.errors import ReelfeedError, SettingsError
from support.datasets import jsonl, read, skipped, usable, write

MEDIA = ["clips/a 1.mp4", "clips/café.mp4"]
CLEAN = 'path,caption,start,end\nclips/a 1.mp4,"one, ""two""",1.5,4\nclips/café.mp4,three,,62\n'
EXPECTED = [("clips/a 1.mp4", ['one, "two"'], 1.5, 4), ("clips/café.mp4", ["three"], None, 62)]
OBJECTS = [
    {"path": path, "caption": captions[0], "start": start, "end": end}
    for path, captions, start, end in EXPECTED
]
SPELLINGS = {
    "clean.csv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "old_mac.csv": CLEAN.replace("\n", "\r"),
    "german.CSV": "sep=;\nPath;Caption;Start;End;\n"
    'clips\\a 1.mp4;"one, ""two""";1,5;4;\n;;;;\nclips\\café.mp4;three;;01:02;\n',
    "titled.csv": "Video\nexported today, by hand\n\n" + CLEAN.replace("4\n", "4\n\n \n"),
    "spaced.csv": "File Name, Text, Start Time, End-Time\n"
    './clips/a 1.mp4, "one, ""two""", 0:00:01.500, 4\nCLIPS/Café.MP4 , three, N/A, 62\n',
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "joined.csv": CLEAN.replace("4\n", "4\npath,caption,start,end\n"),
    "plain.tsv": 'path\tcaption\tstart\tend\nclips/a 1.mp4\tone, "two"\t1.5\t4\nclips/café\tthree\t\t62\n',
    "unicode_text.txt": (
        'path\tcaption\tstart\tend\nclips/a 1.mp4\t"one, ""two"""\t1.5\t4\nclips/café.mp4\tthree\t\t62\n'
    ).encode("utf-16"),
    "clean.jsonl": jsonl(*OBJECTS),
    "mixed.jsonl": jsonl(OBJECTS[0])
    + "\n"
    + jsonl({"Path": "clips/café.mp4", "caption": ["three", " "], "end": "1:02"}),
    "array.json": json.dumps(OBJECTS, indent=2),
}


def clips(listing):
    rows = listing.records.to_pylist()
    return [
        (row["path"], row["captions"], row["start_seconds"], row["end_seconds"])
        for row in rows
        if not row["reason"]
    ]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_result(tmp_path, name):
    write(write(tmp_path, MEDIA), {name: SPELLINGS[name]})
    listing = read(tmp_path / name)
    assert (listing.layout, clips(listing), skipped(listing)) == ("table", EXPECTED, {})


def test_parquet_and_a_folder_that_one_table_describes(tmp_path):
    write(tmp_path, [*MEDIA, "clips/other.mp4"])
    pq.write_table(pa.Table.from_pylist(OBJECTS), tmp_path / "list.parquet")
    listing = read(tmp_path)
    assert (listing.layout, clips(listing)) == ("table", EXPECTED)
    assert "No row of list.parquet" in skipped(listing)["clips/other.mp4"]


def test_a_bad_row_costs_that_row_and_names_its_line(tmp_path):
    lines = [
        "path,caption,start,end",
        'a.mp4,"two',
        'lines",,',
        "",
        'b.mp4,"never closed,,',
        'c.mp4,"fine",,',
        "d.mp4,a, b, c, d",
        "gone.mp4,x,,",
        "e.mp4,x,soon,",
        "f.mp4,x,5,2",
        ",nameless,,",
        'g.mp4,x,"1,234",',
        "h.mp4,short",
    ]
    write(write(tmp_path, [f"{name}.mp4" for name in "abcdefgh"]), {"t.csv": "\n".join(lines)})
    listing = read(tmp_path / "t.csv")
    assert usable(listing) == {"a.mp4": ["two\nlines"], "c.mp4": ["fine"], "h.mp4": ["short"]}
    reasons = listing.records["reason"].drop_null().to_pylist()
    causes = {
        5: "quote",
        7: "5 values",
        8: "gone.mp4",
        9: "soon",
        10: "after its start",
        11: "no file is named",
        12: "1,234",
    }
    assert len(reasons) == len(causes)
    for line, cause in causes.items():
        assert any(reason.startswith(f"t.csv, line {line}: ") and cause in reason for reason in reasons), line


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (["1,250.5", "1.234", "1,234", "\uff11\uff12"], [1250.5, 1.234, None, 12]),
        (["1.250,5", "1.234", "1,234", "1\u00a0250"], [1250.5, None, 1.234, 1250]),
        (["1:02:03,5", "-1", "inf"], [3723.5, None, None]),
    ],
)
def test_numbers_are_read_as_their_column_writes_them(tmp_path, written, seconds):
    table = "path;start\n" + "".join(f"a.mp4;{value}\n" for value in written)
    rows = read(write(tmp_path, {"a.mp4": "", "t.csv": table}) / "t.csv").records.to_pylist()
    assert ["refused" if row["reason"] else row["start_seconds"] for row in rows] == [
        each or "refused" for each in seconds
    ]


def test_a_bad_json_line_costs_that_line(tmp_path):
    text = jsonl({"path": "a.jpg", "text": "cut \ud83d"}) + '{"path": "b.jpg"\n\n[1]\n'
    listing = read(write(tmp_path, {"a.jpg": "", "t.jsonl": text}) / "t.jsonl")
    assert usable(listing) == {"a.jpg": ["cut"]}
    assert [reason[:15] for reason in listing.records["reason"].drop_null().to_pylist()] == [
        "t.jsonl, line 2",
        "t.jsonl, line 4",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "videoID,url,caption\nx,y,a dog\n", "`path_column`"),
        ("t.csv", "a.jpg,a dog on a beach\n", "header"),
        ("t.csv", "path,caption\na.jpg,café\n".encode("cp1252"), "line 2: byte 0xE9.*`encoding`"),
        ("t.csv", "path,text,Text\na.jpg,x,y\n", "several columns named 'text'"),
        ("t.jsonl", '{"id": 1}\n', "`path_column` from: id"),
        ("t.jsonl", "path,caption\n", "line 1: not valid JSON"),
        ("t.parquet", "PAR1 cut short", "not a whole Parquet file"),
    ],
)
def test_a_table_that_cannot_be_read_is_a_clear_error(tmp_path, name, content, message):
    with pytest.raises(ReelfeedError, match=f"{name}.*{message}"):
        read(write(tmp_path, {name: content, "a.jpg": ""}) / name)


def test_an_unreadable_table_in_a_folder_is_named(tmp_path):
    listing = read(write(tmp_path, {"a.jpg": "", "t.csv": b"path,caption\na.jpg,caf\xe9\n"}))
    assert "`encoding`" in listing.warnings[0]
    assert "`encoding`" in skipped(listing)["t.csv"]


def test_choosing_columns(tmp_path):
    table = write(tmp_path, {"7.mp4": "", "t.csv": "id,text,caption,long\n7,a,b,c\n"}) / "t.csv"
    listing = read(table, path_column="ID")
    assert usable(listing) == {"7.mp4": ["b"]}
    assert "`caption_column`" in listing.warnings[0]
    assert usable(read(table, path_column="id", caption_column="Long")) == {"7.mp4": ["c"]}
    with pytest.raises(SettingsError, match="Did you mean 'long'"):
        read(table, path_column="id", caption_column="lung")


def test_a_name_that_fits_two_files_is_not_guessed(tmp_path):
    write(write(tmp_path, ["a.jpg", "a.png", "b.jpg"]), {"t.csv": "path,caption\na,x\nb,y\n"})
    listing = read(tmp_path / "t.csv")
    assert usable(listing) == {"b.jpg": ["y"]}
    assert "several fit" in skipped(listing)["a"]


def test_own_lists_may_reach_anywhere(tmp_path):
    write(
        tmp_path,
        {
            "far/a.jpg": "",
            "far/b.jpg": "",
            "lists/t.csv": f"path,caption\n{tmp_path}/far/a.jpg,x\n../far/b.jpg,y\n",
        },
    )
    assert list(usable(read(tmp_path / "lists/t.csv"))) == [f"{tmp_path}/far/a.jpg", f"{tmp_path}/far/b.jpg"]
    write(tmp_path, {"lists/u.csv": "path,caption\na.jpg,x\n"})
    assert list(usable(read(tmp_path / "lists/u.csv", media_root=tmp_path / "far"))) == [
        f"{tmp_path}/far/a.jpg"
    ]


def test_overlapping_tables_are_not_both_read(tmp_path):
    rows = "path,caption\na.jpg,x\n"
    with pytest.raises(ReelfeedError, match=r"all\.csv, best\.csv"):
        read(write(tmp_path, {"a.jpg": "", "all.csv": rows, "best.csv": rows}))


@pytest.fixture(scope="module")
def openvid(tmp_path_factory):
    table = (
        "video,caption,aesthetic score,motion score,camera motion,class,ok\n"
        "a.mp4,A red Fox,5.5,10,static,1,TRUE\n"
        "b.mp4,a dog,4.5,-2,pan_left,2,false\nc.mp4,a cat,,0.5,zoom_in,2,yes\n"
    )
    files = {"OpenVid-1M.csv": table, "part0/a.mp4": "", "part1/x/b.mp4": "", "part1/x/c.mp4": ""}
    return write(tmp_path_factory.mktemp("openvid"), files) / "OpenVid-1M.csv"


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("aesthetic score > 5", "a"),
        ("not Aesthetic_Score > 5", "b"),
        ("-2 < motion_score <= 10", "ac"),
        ("camera motion in ['static', 'zoom_in'] and (class == 2 or aesthetic score < 1)", "c"),
        ("camera_motion not in ('static',)", "bc"),
        ("'fox' in caption or caption == 'a cat'", "ac"),
        ("aesthetic score > motion score", "b"),
        ("ok", "ac"),
        ("caption != 'motion score'", "abc"),
    ],
)
def test_filters(openvid, where, kept):
    listing = read(openvid, where=where)
    assert "".join(path[-5] for path in usable(listing)) == kept
    assert all("`where`" in reason for reason in skipped(listing).values())
    assert len(listing.records) == 3


@pytest.mark.parametrize(
    "where",
    [
        "open('{marker}', 'w')",
        "caption.upper() == 'X'",
        "class = 1",
        "scoer > 1",
        "camera motion == static",
        "1 < 2",
        "(" * 500,
    ],
)
def test_filters_are_never_run(openvid, tmp_path, where):
    with pytest.raises(SettingsError, match="where"):
        read(openvid, where=where.format(marker=tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


def test_a_filter_names_a_value_that_is_no_number(openvid):
    assert (
        "line 2: camera_motion 'static' is not a plain number"
        in skipped(read(openvid, where="camera_motion > 1"))["part0/a.mp4"]
    )


def test_a_misspelt_path_column_is_named(tmp_path):
    with pytest.raises(ReelfeedError, match="no header with a column such as 'clipp'"):
        read(write(tmp_path, {"t.csv": "clip,caption\na.mp4,x\n"}) / "t.csv", path_column="clipp")


def test_a_json_file_of_settings_is_no_broken_table(tmp_path):
    listing = read(write(tmp_path, {"a.jpg": "", "info.json": json.dumps({"a": [1, 2]}, indent=2)}))
    assert (listing.layout, listing.warnings, list(skipped(listing))) == ("folder", (), ["info.json"])


def test_a_table_behind_a_url(tmp_path):
    files = {"t.csv": CLEAN.encode(), **dict.fromkeys(MEDIA, b"")}
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{name}": data for name, data in files.items()})
    assert clips(read(f"memory://{tmp_path.name}/t.csv")) == EXPECTED


@pytest.mark.parametrize(
    ("cell", "captions"),
    [
        ("['a', 'b, c']", ["a", "b, c"]),
        ("['a'\n 'b']", ["a", "b"]),
        (r"""[""it's"", 'caf\xe9']""", ["it's", "café"]),
        ("[]", ["a"]),
        ("[red] 'fox'", ["[red] 'fox'"]),
    ],
)
def test_lists_of_captions_as_pandas_writes_them(tmp_path, cell, captions):
    write(tmp_path, {"a.jpg": "", "b.jpg": "", "t.csv": f'path,caption\na.jpg,"{cell}"\nb.jpg,an owl'})
    assert usable(read(tmp_path)) == {"a.jpg": captions, "b.jpg": ["an owl"]}
