"""The sweep's logic, with a small script in the trainer's place. test_recipes.py runs the real one."""

import csv
import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import filelock
import pytest
import yaml

from reelfeed.cli import main
from reelfeed.tools.sweep import running

# Steps 1 and 2 take 100 s, later ones 1 s and 3 s in turn. The model's name says what goes wrong.
TRAINER = """
import json, os, signal, sys, time
recipe = json.loads(sys.argv[1])
model, size = recipe["model"], recipe.get("batch_size", 1)
if size * max(recipe.get("frames", [1])) > 20:
    print("[rank1]: RuntimeError: Connection closed by peer")
    sys.exit("reelfeed: The device ran out of memory. Lower the batch.")
os.makedirs(recipe["output"])
with open(recipe["output"] + "/metrics.jsonl", "w") as file:
    for step in range(1, {"empty": 0, "short": 3}.get(model, recipe["steps"]) + 1):
        seconds = 100 if step <= 2 else 1 if step % 2 else 3
        loss = float("nan") if model == "quiet-nan" and step == 1 else step
        row = dict(step=step, loss=loss, samples=size, tokens=10 * size, wall_seconds=seconds)
        row.update(device_seconds=seconds / 2, data_wait_seconds=0.2, tflops_per_second=6 / seconds, mfu=None)
        print(json.dumps(dict(row, peak_memory_bytes=9e9 if step == 1 else 2e9)), file=file)
print("caption: out of memory, ERROR, Traceback", flush=True)
if model == "nan":
    sys.exit("reelfeed: The loss of step 7 is not finite.")
if model == "crash":
    os.write(2, b"\\xff\\xfe\\n")
    raise ValueError("=1+1")
if model == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
if model == "preempted":
    print(os.getpid(), flush=True)
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(60)
"""
BASE = "data: synthetic:1x64x64\nmodel: sound\nsteps: 6\nwarmup_steps: 2\n"


@pytest.fixture(autouse=True)
def started(tmp_path, monkeypatch):
    """The recipe of each run that was started."""
    recipes = []

    def command(recipe, num_processes):
        recipes.append(yaml.safe_load(recipe.read_text()) | {"processes": num_processes})
        return [sys.executable, "-S", "-c", TRAINER, json.dumps(recipes[-1])]

    monkeypatch.setattr(running, "train_command", command)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    return recipes


def sweep(axes, *flags, base=BASE):
    Path("grid.yaml").write_text(f"{base}axes: {axes}\n")
    return main(["sweep", "grid.yaml", *flags])


def table():
    with open("sweeps/grid/summary.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def column(name):
    return [row[name] for row in table()]


def test_runs_are_the_product_with_the_last_axis_fastest(started):
    assert sweep("{compile: [no, true], processes: [1, 2], batch-size: [1, 10]}") == 0
    assert [(run["compile"], run["processes"], run["batch_size"]) for run in started] == [
        (compiled, processes, size) for compiled in (False, True) for processes in (1, 2) for size in (1, 10)
    ]
    assert column("run") == list("12345678")
    assert column("samples_per_second_per_device")[:4] == ["0.5", "5.0", "0.25", "2.5"]


def test_an_axis_may_set_several_options_lists_and_defaults(started):
    axes = "{size: [{height: 64, width: 96}, {resolution: 128}], frames: [[1, 5]], shift: [null, 2]}"
    assert sweep(axes, base=BASE + "shift: 7\n") == 0
    assert [
        (run.get("width"), run.get("resolution"), run["frames"], run.get("shift")) for run in started
    ] == [
        (96, None, [1, 5], None),
        (96, None, [1, 5], 2),
        (None, [128], [1, 5], None),
        (None, [128], [1, 5], 2),
    ]


def test_flags_win_over_the_recipe_and_its_axes(started):
    assert sweep("{batch_size: [1, 2], compile: [false, true]}", "--batch-size=3", "--steps=4") == 0
    assert [(run["batch_size"], run["steps"]) for run in started] == [(3, 4), (3, 4)]


def test_figures_leave_out_the_warm_up_and_divide_totals():
    assert sweep("{batch_size: [4]}") == 0
    (row,) = table()
    expected = {
        "measured_steps": 4,
        "samples_per_second": 2,  # The mean of the steps' rates is 2.67.
        "samples_per_device_second": 4,
        "tokens_per_second": 20,
        "tflops_per_second": 3,
        "data_wait_share": 0.1,
        "peak_memory_gb": 9,
        "wall_seconds_mean": 2,
        "wall_seconds_std": 1,
        "loss_mean": 4.5,
    }
    assert {name: float(row[name]) for name in expected} == expected
    assert (row["status"], row["mfu"]) == ("success", "")
    assert all(row[name] for name in ("hardware", "torch", "diffusers", "reelfeed", "started"))


def test_the_console_shows_only_columns_that_vary(capsys):
    sweep("{batch_size: [1, 4], compile: [true]}")
    lines = capsys.readouterr().out.splitlines()
    header = next(index for index, line in enumerate(lines) if "status" in line)
    assert lines[header].split()[:3] == ["run", "batch_size", "status"]
    assert lines[header + 2].split()[:5] == ["2", "4", "success", "2", "2"]
    assert "2 runs: 2 success." in lines


def test_a_failure_is_never_a_success_and_stops_no_other_run(started, capsys):
    assert sweep("{model: [crash, killed, nan, quiet-nan, empty, short, sound]}") == 1
    assert column("status") == ["error", "error", "nan", "nan", "empty", "error", "success"]
    assert column("reason")[:2] == ["ValueError: =1+1", "Killed by signal 9."]
    assert column("samples_per_second") == [""] * 6 + ["0.5"]
    assert "6 runs failed" in capsys.readouterr().err

    started.clear()
    assert sweep("{model: [sound, short]}") == 1
    assert [run["model"] for run in started] == ["short"]


def test_out_of_memory_skips_only_larger_runs_that_are_otherwise_equal(started):
    assert sweep("{compile: [false, true], frames: [5, 1, 9], batch_size: [8, 2, 16]}") == 0
    skipped = "oom-skipped"
    assert column("status") == ["oom", "success", skipped, *["success"] * 3, skipped, "success", skipped] * 2
    assert len(started) == 12
    assert table()[11]["reason"] == "Run 10 is smaller, and ran out of memory."

    started.clear()
    sweep("{frames: [5], batch_size: [8, 16]}")
    assert not started
    assert sweep("{frames: [5], batch_size: [8, 16]}", "--no-skip-larger") == 1
    assert column("status") == ["oom", "oom"]


def test_under_a_token_budget_longer_clips_are_no_larger_a_run():
    sweep("{batch_tokens: [4096, 8192], frames: [21, 25]}")
    assert column("status") == ["oom", "oom", "oom-skipped", "oom-skipped"]


def test_resuming_goes_by_settings_and_not_by_number(started):
    sweep("{batch_size: [1, 2]}")
    started.clear()
    sweep("{compile: [true, false], batch_size: [2, 3, 1]}", "--warmup-steps=3")
    assert [(run["compile"], run["batch_size"]) for run in started] == [
        (True, 2),
        (True, 3),
        (True, 1),
        (False, 3),
    ]
    started.clear()
    sweep("{batch_size: [1]}", "--learning-rate=0.5")
    assert len(started) == 1


def test_a_dry_run_lists_what_is_due_and_writes_nothing(started, capsys):
    assert sweep("{batch_size: [1, 2]}", "--dry-run") == 0
    assert "2 runs to start." in capsys.readouterr().out
    assert os.listdir() == ["grid.yaml"] and not started
    sweep("{batch_size: [1]}")
    sweep("{batch_size: [1, 2]}", "--dry-run")
    assert "1 run to start." in capsys.readouterr().out
    assert len(table()) == 1


def test_a_moved_folder_is_summarised_again_without_its_recipe(started):
    sweep("{batch_size: [1, 30, 40]}", "--output=elsewhere")
    os.remove("grid.yaml")
    os.renames("elsewhere", "sweeps/grid")
    assert main(["sweep", "sweeps/grid", "--warmup-steps=5"]) == 0
    assert column("status") == ["success", "oom", "oom-skipped"]
    assert column("wall_seconds_mean")[0] == "3.0"
    assert main(["sweep", "sweeps/grid", "--warmup-steps=6"]) == 1
    assert column("status")[0] == "empty"
    assert len(started) == 2


def test_sigterm_ends_the_run_too_and_keeps_the_summary():
    assert sweep("{model: [sound, preempted]}") == 130
    assert column("status") == ["success", "not-run"]
    pid = int(Path("sweeps/grid/runs", column("key")[1], "log.txt").read_text().split()[-1])
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_text_stays_text(capsys):
    names = ["=cmd|' /C calc'!A0", " +1", "-2", "@SUM(A1)", "a;=1", "<script>&</text>", "[red]\x1b[2J"]
    assert sweep(json.dumps({"model": names})) == 0
    assert column("model") == [f"'{name}" for name in names[:4]] + names[4:]
    assert '"a;=1"' in Path("sweeps/grid/summary.csv").read_text()
    chart = ElementTree.parse("sweeps/grid/summary.svg").getroot()
    assert "<script>&</text>" in [element.text for element in chart]
    assert {element.tag.split("}")[1] for element in chart.iter()} == {"svg", "title", "rect", "text"}
    printed = "".join(capsys.readouterr())
    assert "[red]" in printed and "\x1b" not in printed


def test_the_chart_has_bars_to_scale_and_says_why_others_have_none():
    sweep("{batch_size: [1, 4, 30]}")
    chart = ElementTree.parse("sweeps/grid/summary.svg").getroot()
    first, second = [float(element.get("width")) for element in chart if element.get("height") == "14.0"][:2]
    assert second == pytest.approx(4 * first)
    text = " ".join(chart.itertext())
    assert all(word in text for word in ("out of memory", "model=sound", "torch", "cores"))


def test_runs_on_footage_share_a_cache_outside_it(started, capsys):
    os.mkdir("footage")
    assert sweep("{batch_size: [1, 2]}", "--data=footage") == 0
    assert {run["cache"] for run in started} == {os.path.abspath("sweeps/grid/cache")}
    assert sweep("{}", "--data=footage", "--output=footage/out") == 1
    assert "inside the data folder" in capsys.readouterr().err
    assert os.listdir("footage") == []


@pytest.mark.parametrize(
    ("axes", "base", "message"),
    [
        ("{bach_size: [1]}", BASE, "Did you mean 'batch_size'"),
        ("{batch_size: [1, two]}", BASE, "'two' is not a whole number"),
        ("{batch_size: [1, 0]}", BASE, "Run 2 (batch_size=0): --batch-size must be at least 1"),
        ("{batch_size: []}", BASE, "must be a list"),
        ("{batch_size: 4}", BASE, "must be a list"),
        ("[batch_size]", BASE, "axes must hold"),
        ("{warmup_steps: [1, 2]}", BASE, "holds for the whole sweep"),
        ("{processes: [0]}", BASE, "--processes must be at least 1"),
        ("{steps: [2]}", BASE, "none would be measured"),
        ("{}", BASE + "batch_size: [1, 2]\n", "under `axes:`"),
        ("{}", "model: sound\n", "No data is given"),
        (
            json.dumps({name: list(range(1, 200)) for name in ("seed", "steps", "shift")}),
            BASE,
            "limit of 1,000",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_runs(axes, base, message, capsys):
    assert sweep(axes, base=base) == 1
    assert message in capsys.readouterr().err
    assert os.listdir() == ["grid.yaml"]


def test_a_folder_that_is_busy_foreign_or_newer_is_left_alone(started, capsys):
    folder = Path("sweeps/grid")
    folder.mkdir(parents=True)
    with filelock.FileLock(folder / "sweep.lock"):
        assert sweep("{}") == 1
    (folder / "summary.csv").write_text("mine")
    assert sweep("{}") == main(["sweep", str(folder)]) == 1
    (folder / "sweep.json").write_text('{"version": 2}')
    assert sweep("{}") == 1
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("Another sweep", "not a sweep's", "holds no sweep", "version 2"))
    assert (folder / "summary.csv").read_text() == "mine" and not started
