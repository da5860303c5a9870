"""What each version of each format stored opens whole, and goes on as it did in the release that wrote it."""

import csv
import json
import shutil

import pytest

import reelfeed as rf
from reelfeed.cli import main
from support import released
from support.released import GOLDEN


def read(path):
    return json.loads((GOLDEN / path).read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return released.write_model(tmp_path_factory.mktemp("model"))


def test_a_loader_state_goes_on_with_the_same_visits():
    loader = released.mixed_loader()
    loader.load_state_dict(read("loader-state-v1/state.json"))
    assert released.visits(loader) == read("loader-state-v1/visits-after.json")


def test_an_option_that_a_state_lacks_had_its_default():
    state = read("loader-state-v1/state.json")
    loader = released.mixed_loader()
    loader.load_state_dict({key: state[key] for key in state.keys() - {"shuffle", "loss_mean", "split"}})
    assert released.visits(loader) == read("loader-state-v1/visits-after.json")
    with pytest.raises(rf.ReelfeedError, match="seed was 0 and is now 3"):
        loader.load_state_dict({key: state[key] for key in state.keys() - {"seed"}})


@pytest.mark.parametrize(
    ("name", "version"),
    [
        *((name, version) for name in released.RUNS for version in (1, 2)),
        *((name, 3) for name in released.LATEST_RUNS),
    ],
)
def test_a_checkpoint_resumes_with_the_same_losses(name, version, model, tmp_path):
    output = shutil.copytree(GOLDEN / f"checkpoint-v{version}" / name, tmp_path / "run")
    losses = released.train(model, output, released.STEPS_IN_ALL)
    # Another processor rounds differently.
    assert losses == pytest.approx(read(f"checkpoint-v{version}/{name}-losses.json"), rel=1e-4)


def test_an_editing_cache_gives_the_same_batches(tmp_path):
    # Version 1 stored no system prompts. Its batches were recorded with Bernini's, which had these lengths.
    lengths = {"t2v": 68, "i2i": 57, "rv2v": 72, "default": 28}
    stand_ins = {task: "x" * length for task, length in lengths.items()}
    (file := tmp_path / "prompts.json").write_text(json.dumps(stand_ins))
    loader = rf.Loader(rf.Cache(GOLDEN / "editing-cache-v1/cache"), system_prompts=file, **released.EDITING)
    for batch, stored in zip(loader, read("editing-cache-v1/batches.json"), strict=True):
        summary = released.summarise(batch)
        assert summary["planner_ids"][0] == stored.pop("planner_ids")[0]
        for key, value in stored.items():
            assert summary[key] == (value if key in ("seed", "task") else pytest.approx(value, rel=1e-9)), key


def test_a_cache_of_version_2_gives_the_same_batches():
    loader = rf.Loader(rf.Cache(GOLDEN / "editing-cache-v2/cache"), **released.EDITING)
    for batch, stored in zip(loader, read("editing-cache-v2/batches.json"), strict=True):
        summary = released.summarise(batch)
        for key, value in stored.items():
            assert summary[key] == (value if key in ("seed", "task") else pytest.approx(value, rel=1e-9)), key


def test_a_sweep_folder_gives_the_same_table(tmp_path):
    folder = shutil.copytree(GOLDEN / "sweep-v1", tmp_path / "sweep")
    stored = list(csv.DictReader((folder / "summary.csv").read_text("utf-8-sig").splitlines()))
    (folder / "summary.csv").unlink()
    assert main(["sweep", str(folder)]) == 0
    rows = csv.DictReader((folder / "summary.csv").read_text("utf-8-sig").splitlines())
    assert [{name: row[name] for name in stored[0]} for row in rows] == stored


def test_a_sweep_finds_its_finished_runs(tmp_path, capsys):
    folder = shutil.copytree(GOLDEN / "sweep-v1", tmp_path / "sweep")
    (tmp_path / "grid.yaml").write_text(json.dumps(released.SWEEP))
    assert main(["sweep", str(tmp_path / "grid.yaml"), f"--output={folder}", "--dry-run"]) == 0
    assert "0 runs to start" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fixture", "file", "command"),
    [
        (
            "checkpoint-v1/lora",
            "checkpoints/step-000000002/state.json",
            "train synthetic: --model sdxl --output",
        ),
        ("sweep-v1", "sweep.json", "sweep"),
    ],
)
def test_a_newer_version_is_refused(fixture, file, command, tmp_path, capsys):
    folder = shutil.copytree(GOLDEN / fixture, tmp_path / "stored")
    (folder / file).write_text(json.dumps(read(f"{fixture}/{file}") | {"version": 99}))
    assert main([*command.split(), str(folder)]) == 1
    assert "Upgrade reelfeed" in capsys.readouterr().err


def test_the_name_of_some_parts_opens_the_same_samples():
    folder, expected = GOLDEN / "parts-v2/cache", read("parts-v2/partial.json")
    cache = rf.Cache(folder, expected["name"])
    assert cache.fingerprint == rf.Cache(folder, partial=True).fingerprint == expected["fingerprint"]
    for batch, stored in zip(rf.Loader(cache), expected["batches"], strict=True):
        assert released.summarise(batch)["latents"] == pytest.approx(stored["latents"])
