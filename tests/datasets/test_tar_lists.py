"""Tars that come as a pattern, a list or a list file, and the choice among their samples."""

import json
import subprocess

import pytest

import reelfeed as rf
from reelfeed import storage
from reelfeed.cli import main
from support.datasets import make_tar, read, skipped, usable, write
from support.media import write_image

TAR = make_tar({"0.jpg": b"x"})
NAMES = ["a/s-08.tar", "a/s-09.tar", "a/s-10.tar", "b/s-08.tar"]
PATHS = [f"{name}/0.jpg" for name in NAMES]


@pytest.fixture
def tars(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, dict.fromkeys(NAMES, TAR)))
    return tmp_path


@pytest.mark.parametrize(
    "pattern",
    ["s{08..11}.tar", "{a,b{1..3}}/{10..0..5}.tar", "{a..c}{,x}.tar", r"{1\,2,3}{x}.tar", "{a.tar,b.tar}"],
)
def test_braces_expand_as_in_bash(pattern, monkeypatch):
    names = subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True).split()
    assert storage.expand_pattern(pattern) == names
    monkeypatch.setattr(storage.patterns, "MOST_TARS", len(names))
    assert storage.expand_pattern(pattern) == names
    with pytest.raises(rf.SettingsError, match="more than"):
        storage.expand_pattern(pattern, num_earlier=1)


@pytest.mark.parametrize(
    "data",
    ["{a/s-{08..10},b/s-08}.tar", "a/s-{08..10}.tar::b/s-08.tar", "${HERE}/a/s-{08..10}.tar::b/s-08.tar"],
)
def test_paths_start_from_the_folder_that_holds_all_tars(tars, data, monkeypatch):
    monkeypatch.setenv("WDS_HERE", str(tars))
    listing = read(data)
    assert (list(usable(listing)), skipped(listing), listing.warnings) == (PATHS, {}, ())


@pytest.mark.parametrize(
    "text",
    [
        "a/s-{08..10}.tar\nb/s-08.tar",
        "\ufeff# shards\r\n\r\n  a\\s-{08..10}.tar \r\n./b/s-08.tar  # the last\r\n",
        '"a/s-{08,09}.tar",\n"a/s-10.tar",\n\'HERE/b/s-08.tar\'\n',
        "a/s-{08..10}.tar\r\nb/s-08.tar\r\n".encode("utf-16"),
    ],
)
def test_a_list_file_as_people_save_it(tars, text, monkeypatch):
    write(tars, {"shards.txt": text.replace("HERE", str(tars)) if isinstance(text, str) else text})
    monkeypatch.chdir("b")
    listing = read(tars / "shards.txt")
    assert (list(usable(listing)), skipped(listing), listing.warnings) == (PATHS, {}, ())


def test_what_a_list_names_in_vain_is_told(tars):
    (tars / "link.tar").symlink_to("a/s-08.tar")
    write(tars, {"lists/x.csv": "url\na/s-{07..08}.tar\na/../a/s-08.tar\nlink.tar\n"})
    listing = read("lists/x.csv", media_root=".")
    assert list(usable(listing)) == ["a/s-08.tar/0.jpg"]
    assert list(skipped(listing)) == ["a/s-07.tar"] and "missing" in skipped(listing)["a/s-07.tar"]
    assert "line 1 (url)" in listing.warnings[0]
    assert "only once: a/s-08.tar, link.tar" in listing.warnings[1]


def test_a_real_name_may_have_braces(tars):
    write(tars, {"x{1,2}.tar": TAR, "x1.tar": TAR, "{a,b}/list.txt": "0.tar", "{a,b}/0.tar": TAR})
    assert list(usable(read("x{1,2}.tar"))) == ["x{1,2}.tar/0.jpg"]
    assert list(usable(read("x{1,2}.tar::x1.tar"))) == ["x{1,2}.tar/0.jpg", "x1.tar/0.jpg"]
    assert list(usable(read("{a,b}/list.txt"))) == ["0.tar/0.jpg"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("{0..99999999999999}.tar", "more than 1,000,000"),
        ("{a,b}" * 200 + ".tar", "more than 1,000,000"),
        ("{" * 5000 + "}" * 5000 + ".tar", "braces cannot be read"),
        ("a/s-{08..10.tar", "braces cannot be read"),
        ("${NOT_SET}/0.tar", "WDS_NOT_SET"),
        ("pipe:cat a/s-{08..10}.tar", "never runs"),
        ("a/*.tar", "with braces"),
        ("a/t-{0..3}.tar", "t-0.tar: This tar is missing"),
        (["a/s-08.tar", "b"], "only .tar files"),
        ([], "one or more tars"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_patterns_are_refused(tars, data, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        rf.scan(data)


def test_a_list_serves_python_recipes_and_the_guard_of_the_data(tmp_path, capsys):
    tar = make_tar({"0.png": write_image(tmp_path / "0.png").read_bytes()})
    write(tmp_path, dict.fromkeys(NAMES, tar))
    data = [f"{tmp_path}/a/s-{{08..10}}.tar", tmp_path / NAMES[3]]
    catalog = rf.scan(tuple(data))
    assert len(catalog) == 4 and rf.scan(catalog.data).table.equals(catalog.table)

    write(tmp_path, {"recipe.yaml": f"data:\n- {data[0]}\n- {data[1]}\n"})
    assert main(["scan", "--json", "--config", str(tmp_path / "recipe.yaml")]) == 0
    assert len(json.loads(capsys.readouterr().out)["files"]) == 4
    assert main(["scan", *NAMES]) == 1
    assert "put it in quotes" in capsys.readouterr().err

    storage.refuse_inside(f"{tmp_path}/cache", catalog.data, "cache")
    with pytest.raises(rf.SettingsError, match="never writes"):
        storage.refuse_inside(f"{tmp_path}/{NAMES[1]}", catalog.data, "report")


def with_json(folder, *tars):
    for number, objects in enumerate(tars):
        members = {f"{key}.jpg": b"x" for key in objects}
        members |= {f"{key}.json": json.dumps(value).encode() for key, value in objects.items() if value}
        write(folder, {f"{number}.tar": make_tar(members)})
    return folder


def keys(listing):
    return "".join(path[-5] for path in usable(listing))


def test_where_tests_the_json_of_each_sample(tmp_path):
    first = {"a": {"Score": 6, "lang": "en"}, "b": {"Score": 4.5}, "c": None, "d": {"Score": "high"}}
    with_json(tmp_path, first, {"e": {"lang": "de"}})
    listing = read(tmp_path, where="score > 5 or lang == 'de'")
    assert (keys(listing), listing.warnings) == ("ae", ())
    assert "Left out by `where`" in skipped(listing)["0.tar/c.jpg"]
    assert "'high' is not a plain number" in skipped(listing)["0.tar/d.jpg"]
    with pytest.raises(rf.SettingsError, match=r"'scor'.*score"):
        read(tmp_path, where="scor > 5")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"split": "train"}, "ad"),
        ({"split": "val"}, "bc"),
        ({"split": "all"}, "abcd"),
        ({"where": "split == 'val'"}, "b"),
    ],
)
def test_a_samples_json_names_its_split(tmp_path, options, expected):
    with_json(tmp_path, {"a": {"split": "train"}, "b": {"split": "val"}}, {"c": {"split": "dev"}, "d": None})
    listing = read(tmp_path, **options)
    assert (keys(listing), listing.warnings) == (expected, ())
    with pytest.raises(rf.SettingsError, match="Choose from: train, val, all"):
        read(tmp_path, split="test")


@pytest.mark.parametrize(("name", "options"), [("0.tar", {}), ("train-0.tar", {"split": "train"})])
def test_a_tar_is_read_whole_unless_only_its_json_names_the_split(tmp_path, name, options):
    with_json(tmp_path, {"a": {"split": "train"}, "b": {"split": "val"}})
    (tmp_path / "0.tar").rename(tmp_path / name)
    listing = read(tmp_path, **options)
    assert keys(listing) == "ab" and "all are read: train, val" in listing.warnings[0]


def test_a_table_whose_rows_end_with_a_tar_is_no_list_of_tars(tmp_path):
    write(tmp_path, {"a.jpg": b"x", "b.jpg": b"x", "t.csv": "path,text,shard\na.jpg,a,0.tar\nb.jpg,b,1.tar"})
    assert list(usable(read(tmp_path / "t.csv"))) == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    ("text", "options"),
    [("Köln, 2024/0.tar\nKöln, 2024/1.tar", {}), ("Köln, 2024/{0..1}.tar", {"layout": "webdataset"})],
)
def test_a_list_may_name_tars_with_a_comma_in_their_path(tmp_path, text, options):
    write(tmp_path, {"Köln, 2024/0.tar": TAR, "Köln, 2024/1.tar": TAR, "shards.txt": text})
    assert list(usable(read(tmp_path / "shards.txt", **options))) == ["0.tar/0.jpg", "1.tar/0.jpg"]


def test_a_member_that_a_later_one_replaces_is_listed(tmp_path):
    (tmp_path / "0.tar").write_bytes(make_tar({"a.jpg": b"x"})[:1024] + make_tar({"a.jpg": b"y"}))
    listing = read(tmp_path)
    assert list(usable(listing)) == ["0.tar/a.jpg"]
    assert ["has the same name" in reason for reason in skipped(listing).values()] == [True]
