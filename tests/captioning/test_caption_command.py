"""`reelfeed caption`, from a folder to the table and back into a plan."""

import csv
import itertools
import shutil
import threading

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.datasets.edits import parse_edits, read_edits
from reelfeed.tools.captioning import frames
from reelfeed.tools.captioning.table import EditsWriter
from support import chat_server
from support.chat_server import completion, failure, naming_frames
from support.datasets import write
from support.footage import run_json
from support.media import frame_indices, write_image, write_video
from support.raw_footage import shot, with_bars

PLAN = {"frames": (1, 8), "fps": 16, "clips": "chunks", "resolution": 48}
FLAGS = ["--frames=1,8", "--fps=16", "--clips=chunks", "--resolution=48", "--caption-frames=2"]
ALL = {("=bare.png", ""): "frames 77"} | {
    ("long.mp4", f"{first / 16:.4f}"): f"frames {first} {first + 7}" for first in (0, 8, 16, 24)
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uncaptioned")
    write_video(folder / "long.mp4", 32, 48, 48, 16)
    write_image(folder / "=bare.png", 48, 48, index=77)
    write_image(folder / "known.png", 48, 48)
    return write(folder, {"known.txt": "its own"})


@pytest.fixture
def output(tmp_path):
    return tmp_path / "edits.csv"


@pytest.fixture
def caption(data, output, server, capsys, monkeypatch):
    monkeypatch.setattr(frames, "_DECODE_PROCESSES", 0)  # Starting one would take most of the time.

    def run(*flags, folder=data, status=0, planning=FLAGS):
        where = ["--output", output, "--server", server.url]
        return run_json(capsys, "caption", folder, *where, *planning, *flags, status=status)

    return run


def written(output, **dialect):
    with open(output, encoding="utf-8-sig", newline="") as file:
        return {
            (row["path"].lstrip("'"), row["start"]): row["caption"] for row in csv.DictReader(file, **dialect)
        }


def test_each_clip_is_described_from_its_own_frames_once(caption, data, output, server, monkeypatch):
    monkeypatch.setattr(frames, "_DECODE_PROCESSES", 1)
    result = caption(
        "--repeats=3", "--holdout=0.9", "--resolution=32,48", "--prompt=Be brief.", "--captioner=mine"
    )
    assert (result["num_written"], result["num_kept"], len(server.requests)) == (5, 1, 5)
    assert list(written(output).items()) == list(ALL.items())
    assert all(each.prompt.endswith("Be brief.") and each.body["model"] == "mine" for each in server.requests)

    plan = rf.plan(rf.scan(data, edits=output, trigger="ohwx"), **PLAN)
    for batch in rf.Loader(plan.filter("kind == 'video'"), device="cpu"):
        assert batch["caption"] == ["ohwx frames {} {}".format(*frame_indices(batch["pixels"][0, [0, -1]]))]
    before = output.read_bytes()
    assert caption()["num_kept"] == 6 and len(server.requests) == 5 and output.read_bytes() == before


@pytest.mark.parametrize(
    ("planning", "shown"),
    [
        (["--frames=1,16", "--caption-frames=4"], [[0, 5, 10, 15]]),
        (["--frames=1,17", "--caption-frames=1"], [[8]]),
        (["--frames=1,4", "--clips=random", "--num-clips=2", "--caption-frames=2"], [[0, 31]]),
        (["--frames=1,4", "--spacing=vjepa2", "--fps=16", "--caption-frames=2"], [[0, 31]]),
        (["--frames=1", "--clips=stills", "--clips-per-video=2"], [[8], [24]]),
    ],
)
def test_other_ways_to_cut_are_followed(caption, server, planning, shown):
    assert caption("--exclude=*.png", planning=planning)["num_written"] == len(shown)
    assert sorted(each.frames for each in server.requests) == shown
    again = caption("--exclude=*.png", planning=planning)
    assert again["num_kept"] == len(shown) and not again["warnings"]


def test_cleaned_clips_are_shown_and_keep_no_caption_of_other_shots(
    caption, output, server, monkeypatch, capsys
):
    """One shot is red and the other blue. The caption names the colours shown, and black for any bar."""
    film = [with_bars(frame // tint) for tint in ([1, 8, 8], [8, 8, 1]) for frame in shot(sum(tint[:2]), 16)]
    write_video((folder := output.parent / "raw") / "film.mp4", frames=np.array(film, np.uint8), fps=16)
    shutil.copy(folder / "film.mp4", folder / "twin.mp4")

    def colours(images):
        means = np.mean(images, axis=3).transpose(0, 2, 1).reshape(-1, 3)  # of each row of pixels
        return sorted({"black" if max(mean) < 6 else ["red", "", "blue"][mean.argmax()] for mean in means})

    monkeypatch.setattr(chat_server, "frame_indices", colours)
    flags = ["--fps=16", "--clips=chunks", "--height=48", "--width=48"]
    caption("--exclude=twin.mp4", "--frames=32", folder=folder, planning=flags)
    assert list(written(output).values()) == ["frames black blue red"]

    flags += ["--frames=7", "--clean"]
    assert caption(folder=folder, planning=flags)["num_written"] == 4
    assert caption(folder=folder, planning=flags)["num_kept"] == 4
    plan = rf.plan(rf.scan(folder, edits=output), fps=16, clips="chunks", frames=7, clean=True)
    assert [row["captions"] for row in plan.describe(range(4))] == [["frames red"]] * 2 + [
        ["frames blue"]
    ] * 2
    assert main(["plan", str(folder), "--edits", str(output), *flags]) == 0
    printed = capsys.readouterr().out
    assert "copy of film.mp4" in printed and "No caption" not in printed and "overlap" not in printed


def test_a_clip_keeps_the_caption_of_a_row_only_if_it_lies_within_that(caption, output):
    output.write_text("path,start,end,caption\nlong.mp4,0,1.3,typed\n")
    caption("--exclude=*.png")
    assert list(written(output).values()) == ["typed", "frames 16 23", "frames 24 31"]


def test_a_recipes_entry_for_the_data_decides_the_clips(caption, data, output, tmp_path):
    entry = f"{{data: '{data}', frames: [1, 8], clips: chunks, edits: '{output}'}}"
    write(tmp_path, {"run.yaml": f"fps: 16\nresolution: 48\ndatasets: [other, {entry}]\n"})
    caption("--config", tmp_path / "run.yaml", planning=["--caption-frames=2"])
    assert written(output) == ALL


def test_a_slow_answer_holds_up_no_other(caption, server, output):
    all_came, saved = threading.Barrier(3, timeout=60), threading.Event()

    def slow(request):
        all_came.wait()
        for _ in range(6000):
            if len(written(output)) == 4:
                saved.set()
            if saved.wait(0.01):
                break
        return naming_frames(request)

    server.script = [slow, *[lambda request: (all_came.wait(), naming_frames(request))[1]] * 2]
    caption("--requests=3")
    assert saved.is_set() and list(written(output).items()) == list(ALL.items())


def test_a_run_that_stops_goes_on_and_lists_failures(caption, server, output):
    server.script = [naming_frames, naming_frames, failure(402)]
    assert "credit" in caption("--requests=1", status=1)["stopped"] and len(written(output)) == 2
    with output.open("a") as file:
        file.write('"long.mp4",1.5000,2.0000,"frames 2')
    server.answer = lambda request: completion("") if request.frames[0] == 16 else naming_frames(request)
    result = caption(status=1)
    assert result["num_written"] == 2 and [each["start_seconds"] for each in result["failed"]] == [1]
    server.answer = naming_frames
    assert caption()["num_written"] == 1 and written(output) == ALL


def test_a_server_that_fails_every_clip_is_given_up(caption, server):
    server.answer = failure(400, "This model takes no images.")
    result = caption("--clips=sliding", "--clip-stride=1", "--requests=1", status=1)
    assert "10 clips in a row" in result["stopped"] and len(server.requests) == 10 < result["num_clips"]


def test_a_clip_that_cannot_be_decoded_is_listed(caption, data, tmp_path):
    table = write(
        tmp_path, {"list.csv": f"path,width,height\n{data}/known.png,96,48\n{data}/=bare.png,48,48\n"}
    )
    result = caption("--trust-table", folder=table / "list.csv", status=1)
    assert result["num_written"] == 1 and "48x48" in result["failed"][0]["reason"]


def test_a_users_table_stays_as_it_is(caption, output, server):
    own = "Caption;Path;Start;End;Keep;Notes\r\ncafé;long.mp4;0;0,5;;mine\r\n;long.mp4;0,5;1;no;"
    output.write_bytes(own.encode("cp1252"))
    server.script = [completion('=1+1; "two"')]
    assert caption("--encoding=windows-1252", "--requests=1")["num_written"] == 3
    lines = output.read_bytes().decode("utf-8-sig").split("\r\n")
    assert lines[:3] == own.replace("Notes", "Notes;version").split("\r\n")
    assert '"\'=1+1; ""two""";' in "".join(lines) and ';"\'=bare.png";;;;;1' in "".join(lines)


def test_the_rows_of_another_table_are_taken_over(caption, output, tmp_path):
    given = 'path,My Notes,caption,keep,my notes,,Stars\nlong.mp4,"too ""long"";\nreally",,no,again,x,-1\n'
    other = write(tmp_path, {"report.csv": given}) / "report.csv"
    output.write_text("stars;path;keep\n5;=bare.png;yes\n")
    for _ in range(2):
        assert caption("--edits", other)["num_clips"] == 2
        assert output.read_text().count("long.mp4") == 1
    with output.open(encoding="utf-8-sig") as file:
        header, own, taken, *_ = csv.reader(file, delimiter=";")
    assert header == [
        "stars",
        "path",
        "keep",
        "start",
        "end",
        "caption",
        "version",
        "My Notes",
        "my notes",
        "",
    ]
    assert own == ["5", "=bare.png", "yes"]
    assert taken == ["-1", "long.mp4", "no", "", "", "", "1", 'too "long";\nreally', "again", "x"]


def test_own_columns_are_added_once_and_never_as_formulas(tmp_path):
    cells = ["=1+1", "- dark", "@me", "'=guarded", "-1.5", "+1e3", "-", "007"]
    rows = [f"{number}.png,no,{number},{cell}" for number, cell in enumerate(cells)]
    others, path = parse_edits("\n".join(["path,keep,#,+note", *rows]), "a.csv"), str(tmp_path / "b.csv")
    for _ in range(2):
        EditsWriter(path, "utf-8").take_over(others)
    assert read_edits(path).own_columns.column_names == ["#", "'+note"]
    assert read_edits(path).own_columns[1].to_pylist() == ["'=1+1", "'- dark", "'@me", *cells[3:]]


def test_a_target_of_editing_is_described_and_a_training_prompt_is_not_asked(caption, data, tmp_path, server):
    recipe = write(tmp_path, {"run.yaml": "steps: 5\noutput: run\nprompt: [a kite, a cat]\n"}) / "run.yaml"
    caption("--config", recipe, "--control", shutil.copytree(data, tmp_path / "control"))
    assert written(tmp_path / "edits.csv") == ALL and not any(
        "kite" in each.prompt for each in server.requests
    )


def test_where_it_may_not_write(data, output, server, capsys):
    with EditsWriter.alone(str(output), "utf-8"):
        places = {data / "e.csv": "inside the data", output.parent: "a local file", output: "Another run"}
        for place, words in places.items():
            assert main(["caption", str(data), "--output", str(place), "--server", server.url]) == 1
            assert words in capsys.readouterr().err
    assert not any(itertools.chain(output.parent.iterdir(), server.requests))
