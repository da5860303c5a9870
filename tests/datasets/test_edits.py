"""The edits table, from its text to the batches of a cache."""

import csv
import io
import pickle
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.datasets.edits import guard, parse_edits
from support.datasets import write
from support.footage import MODEL, run_json
from support.media import write_image, write_video

GOLDEN = Path(__file__).parents[1] / "golden"
HEADER = "path,start,end,caption,keep\n"
HALVES = {"frames": (1, 8), "fps": 16, "clips": "chunks", "resolution": 32}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A video of two seconds, which gives four clips of half a second, and two images."""
    folder = tmp_path_factory.mktemp("edited") / "data"
    write_video(folder / "long.mp4", 32, 32, 32, 16)
    write_image(folder / "cat.png", 32, 32)
    write_image(folder / "dog.png", 32, 32, tint=1)
    write(folder, {"long.txt": "whole", "dog.txt": "a dog"})
    return folder


@pytest.fixture
def planned(data, tmp_path):
    def make(rows, scanning=(), model=None, folder=data, **options):
        (tmp_path / "edits.csv").write_text(HEADER + rows)
        catalog = rf.scan(folder, edits=tmp_path / "edits.csv", **dict(scanning))
        return rf.plan(catalog, model, **HALVES | options)

    return make


def captions(plan):
    return {
        (row["path"], row["start_seconds"]): row["captions"][0] for row in plan.describe(range(len(plan)))
    }


def of_video(plan):
    return {start: text for (path, start), text in captions(plan).items() if path == "long.mp4"}


def assert_is_golden(plan):
    assert captions(plan) == {
        ("cat.png", None): "a cat\non two lines",
        ("long.mp4", 0): 'A kite, "red", rises.',
        ("long.mp4", 1): "=café at dusk",
        ("long.mp4", 1.5): "whole",
    }
    (file,), (clip,) = plan.skipped.to_pylist(), plan.skipped_clips.to_pylist()
    assert file["path"] == "dog.png" and file["reason"].endswith("edits-v1.csv, line 7.")
    assert (clip["start_seconds"], clip["end_seconds"]) == (0.5, 1) and clip["reason"].endswith("line 3.")
    assert not plan.catalog.warnings


def test_a_table_of_version_1_and_its_saved_plan_are_read(data, tmp_path):
    plan = rf.plan(rf.scan(data, edits=GOLDEN / "edits-v1.csv"), **HALVES)
    plan.save(tmp_path)
    for each in (
        plan,
        rf.Plan.open(tmp_path),
        pickle.loads(pickle.dumps(plan)),
        rf.Plan.open(GOLDEN / "plan-v4"),
    ):
        assert_is_golden(each)
    assert rf.Plan.open(tmp_path).fingerprint == plan.fingerprint
    assert {batch["caption"][0] for batch in rf.Loader(plan, device="cpu")} == set(captions(plan).values())


def test_views_test_and_keep_the_captions_of_clips(planned, tmp_path):
    view = planned("long.mp4,0.5,1,b,\nlong.mp4,1.5,2,d,\n").filter("caption in ('b', 'd')")
    view.save(tmp_path / "view")
    for each in (view, rf.Plan.open(tmp_path / "view")):
        assert of_video(each) == {0.5: "b", 1.5: "d"}
        assert of_video(each.filter("caption == 'd'")) == {1.5: "d"}


def test_only_edits_that_change_a_sample_change_the_fingerprint(data, planned):
    plain = rf.plan(rf.scan(data), **HALVES)
    assert (
        planned("").fingerprint
        == planned("long.mp4,0,0.5,,yes\ncat.png,,,,\n").fingerprint
        == plain.fingerprint
    )
    rows = [
        "long.mp4,0,0.5,a,",
        "long.mp4,0,0.5,b,",
        "long.mp4,0.5,1,a,",
        "long.mp4,0,0.5,,no",
        "dog.png,,,a,",
    ]
    plans = [plain, *map(planned, rows)]
    assert len({each.fingerprint for each in plans}) == len(plans)
    assert set(plans[4].sample_keys) < set(plain.sample_keys)


def test_a_clips_own_row_leaves_its_neighbours_alone(planned):
    plan = planned("long.mp4,0.25,0.75,b,\nlong.mp4,1.001,1.5,,no\n", clips="sliding")
    assert of_video(plan) == {0: "whole", 0.25: "b"} | dict.fromkeys([0.5, 0.75, 1.25, 1.5], "whole")
    assert not plan.catalog.warnings


@pytest.mark.parametrize(
    ("rows", "expected", "warning"),
    [
        ("long.mp4,0,1.1,a,", {0: "a", 0.5: "a", 1: "whole", 1.5: "whole"}, "get their captions: 2"),
        (
            "long.mp4,0,,a,\nlong.mp4,1,1.5,c,",
            {0: "a", 0.5: "a", 1: "c", 1.5: "a"},
            "line 2: no planned clip has",
        ),
        ("long.mp4,0.4,1.02,,no", {1: "whole", 1.5: "whole"}, "are left out: 2"),
        ("long.mp4,,1.2,,no\nlong.mp4,0,0.5,,yes", {0: "whole", 1.5: "whole"}, "are left out: 2"),
        ("long.mp4,0.25,0.75,a,", None, "line 2: no planned clip fits"),
        ("long.mp4,5,6,,no\ncat.png,0,1,a,", None, "lines 2, 3: no planned clip fits"),
        ("lost.mp4,,,,no", None, "line 2: no sample's file has that path, such as 'lost.mp4'"),
        ("long.mp4,,,a,no\nlong.mp4,,,whole,yes", None, "line 3: an earlier row"),
    ],
)
def test_a_row_that_is_not_plainly_about_one_clip_brings_a_warning(planned, rows, expected, warning):
    plan = planned(rows)
    assert of_video(plan) == (expected or dict.fromkeys([0, 0.5, 1, 1.5], "whole"))
    assert len(plan.catalog.warnings) == 1 and warning in plan.catalog.warnings[0]


def test_stills_of_a_video_have_rows_too(planned):
    plan = planned("long.mp4,0.5,0.5,a,\nlong.mp4,1,2,,no\n", clips="stills", clips_per_video=2, frames=1)
    assert of_video(plan) == {0.5: "a"}


def test_a_file_without_clips_is_skipped_and_so_is_its_bucket(planned):
    plan = planned("long.mp4,0,2,,no\n")
    assert plan.skipped["path"].to_pylist() == ["long.mp4"] and len(plan.skipped_clips) == 4
    assert plan.buckets.tolist() == [[1, 32, 32]]
    with pytest.raises(rf.ReelfeedError, match=r"long\.mp4: Left out by .*line 2"):
        planned("long.mp4,0,2,,no\ncat.png,,,,no\ndog.png,,,,no")


def test_captions_get_the_trigger_and_variants_as_the_datasets_do(planned):
    options = {"trigger": "ohwx", "caption_prefix": "film:", "shuffle_tags": True}
    plan = planned('long.mp4,0,0.5,"a, b, c",\ncat.png,,,"a, b, c",\nlong.mp4,0.5,1,see [trigger],', options)
    cat, _, first, second = (row["captions"] for row in plan.describe(range(4)))
    assert first == cat and first[0] == "ohwx film: a, b, c" and len(set(first)) > 1
    assert second[0] == "film: see ohwx"
    plan = planned("long.mp4,0,0.5,[trigger] walks,", {"regularization": True})
    assert of_video(plan)[0] == "walks"


def test_paths_may_be_spelt_in_other_ways_and_the_table_may_lie_in_the_folder(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("*.txt"))
    write(folder, {"edits.csv": f"{HEADER}.\\CAT.png,,,a,\n{folder}/dog.png,,,b,\nlong.mp4,0,0.5,c,\n"})
    plan = rf.plan(rf.scan(folder, edits=folder / "edits.csv"), **HALVES)
    assert list(captions(plan).values()) == ["a", "b", "c", "long", "long", "long"]
    (warning,) = plan.catalog.warnings
    assert "Clips that have no caption" in warning and ": 3," in warning and not len(plan.skipped)


def test_a_file_that_a_table_lists_in_parts_is_edited_in_each(data, planned, tmp_path):
    rows = "".join(f"{data}/long.mp4,{start},{start + 1},part {start}\n" for start in (0, 1))
    table = write(tmp_path, {"parts.csv": "path,start,end,caption\n" + rows}) / "parts.csv"
    plan = planned(f"{data}/long.mp4,1,1.5,c,\n{data}/long.mp4,0,0.5,,no\n", folder=table)
    assert list(captions(plan).values()) == ["part 0", "c", "part 1"] and not plan.catalog.warnings
    assert "replaces them all" in planned(f"{data}/long.mp4,,,new,\n", folder=table).catalog.warnings[0]


def test_a_sample_for_editing_goes_with_its_target(data, planned):
    plan = planned("long.mp4,0,0.5,,no\nlong.mp4,1,1.5,c,\n", {"control": shutil.copytree(data, f"{data}-c")})
    assert of_video(plan) == {0.5: "whole", 1: "c", 1.5: "whole"} and len(plan.skipped_clips) == 1
    media = plan.media.describe(range(len(plan.media)))
    assert [row["start_seconds"] for row in media[4:]] == [0.5, 0.5, 1, 1, 1.5, 1.5]


def test_a_cache_encodes_only_the_new_text_and_parts_agree(planned, tmp_path, capsys, data):
    options = {"model": MODEL, "frames": (1, 9)}
    rf.encode(planned("", **options), tmp_path / "cache", decode_workers=1)
    plan = planned("long.mp4,0,0.5625,,no\nlong.mp4,1.125,1.6875,new,\n", **options)
    flags = ["--model", MODEL, "--frames", "1,9", "--resolution", 32, "--clips", "chunks"]
    result = run_json(
        capsys, "encode", data, *flags, "--cache", tmp_path / "cache", "--edits", tmp_path / "edits.csv"
    )
    assert (result["latents_encoded"], result["texts_encoded"], len(result["skipped_clips"])) == (0, 1, 1)
    joined = [rf.encode(plan, tmp_path / "cache", part=(part, 2)) for part in range(2)][-1]
    assert captions(joined) == captions(rf.Cache(tmp_path / "cache", result["manifest"])) == captions(plan)
    assert of_video(joined) == {0.5625: "whole", 1.125: "new"}


def test_the_command_lists_clips_and_warns_of_a_shared_or_saved_table(data, tmp_path, capsys, caplog):
    flags = [
        "--edits",
        str(GOLDEN / "edits-v1.csv"),
        "--frames=1,8",
        "--fps=16",
        "--clips=chunks",
        "--resolution=32",
    ]
    assert main(["plan", str(data), *flags, "--save", str(tmp_path / "plan")]) == 0
    assert "Clips left out (1):\n  long.mp4, 0.50 to 1.00 s: Left out by" in capsys.readouterr().out
    assert main(["plan", str(tmp_path / "plan"), *flags]) == 0
    assert main(["plan", str(data), str(shutil.copytree(data, tmp_path / "other")), *flags]) == 0
    assert "when it was saved" in caplog.text and "2 datasets share" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "Path;Start;End;Caption;Keep\na.mp4;0;2,0625;x, y;FALSE\n;;;;\n",
        'sep=,\nmy edits\nkeep,caption,end,start,path,,\n0,"x, y",0:02.0625,0:00,a.mp4,,\n',
        "file_name\tstart_seconds\tend_seconds\tcaption\tkeep\na.mp4\t0\t2.0625\tx, y\tNo\n",
    ],
)
def test_a_table_is_read_as_spreadsheets_save_it(text):
    _, table, warnings, own_columns = parse_edits(text, "e.csv")
    assert list(table.drop_columns("line").to_pylist()[0].values()) == ["a.mp4", 0, 2.0625, "x, y", False]
    assert len(table) == 1 and not warnings and not any(own_columns.column_names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,,,,maybe", "line 2: keep is 'maybe'"),
        (HEADER + "a,2,1,,", "line 2: its end lies before"),
        (HEADER + "a,soon,,,", "line 2: start 'soon' is not a time"),
        (HEADER + ",,,x,", "line 2: it has no path"),
        (HEADER + "a,,,#NAME?,", "line 2: a spreadsheet took the caption for a formula"),
        (HEADER + "a,,,one, two, three,", "line 2: 7 values"),
        ("path,text\na,b", "is no edits table"),
        ("path,keep,version\na,maybe,2", "version 2, and this release reads edits up to 1"),
    ],
)
def test_a_row_that_cannot_be_read_stops_the_scan(text, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        parse_edits(text, "e.csv")


@settings(max_examples=20, deadline=None)
@given(st.lists(st.text("'=+-@1e/, \"aé", min_size=1).map(str.strip).filter(bool), min_size=1))
def test_any_text_comes_back_unchanged_and_is_no_formula(texts):
    cells = list(map(guard, texts := [*texts, "TRUE", "'80s", "'=a"]))
    csv.writer(file := io.StringIO(), lineterminator="\n").writerows(
        [("path", "caption"), *(("'=a.mp4", cell) for cell in cells)]
    )
    table = parse_edits(file.getvalue(), "e.csv").table
    assert table["caption"].to_pylist() == texts and set(table["path"].to_pylist()) == {"=a.mp4"}
    assert not any(cell[0] in "=+-@" or cell.isdigit() for cell in cells)


def test_a_table_that_names_no_file_of_the_dataset_is_logged(planned, caplog):
    planned("cat.png,,,,no\nlost.png,,,,no\n")
    assert "`edits` has no effect" not in caplog.text
    planned("lost.png,,,,no\n")
    assert "`edits` has no effect" in caplog.text
