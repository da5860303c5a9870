"""Damage to a run's folder changes no loss in silence, and the remedy in its error repairs the run."""

import json
import os
import random
import shutil

import pytest

import reelfeed as rf
from support import released
from support.damage import NUM_CASES, damage, follow_remedy
from support.training import LORA_FILE, losses, metrics, run, write_footage

OPTIONS = {"resolution": 32, "frames": (1, 5), "lora_rank": 2, "learning_rate": 1e-2, "checkpoint_every": 1}
LAUNCH = {"log_format": "none", "decode_workers": 1}
SAMPLE = {"prompt": "a kite", "sample_frames": 1, "sample_height": 16, "sample_width": 16, "sample_steps": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A run of four steps that has all its checkpoints, and the same run after six."""
    root = tmp_path_factory.mktemp("damaged_runs")
    write_footage(root / "footage", [0])
    released.write_model(root / "model")
    go_on(root, root / "stopped", 4, keep_checkpoints=4, **OPTIONS)
    go_on(root, shutil.copytree(root / "stopped", root / "unbroken"), 6)
    return root


@pytest.fixture
def output(root, tmp_path):
    return shutil.copytree(root / "stopped", tmp_path / "run")


def go_on(root, output, steps=6, **options):
    return run(output, root / "footage", root / "model", steps=steps, **LAUNCH | options)


def new_losses(output):
    return [row["loss"] for row in metrics(output)[-2:]]


@pytest.mark.timeout(0)
def test_any_damage_gives_the_same_losses_or_an_error_whose_remedy_works(root, tmp_path):
    outcomes = []
    for seed in range(NUM_CASES // 8):
        output, draw = shutil.copytree(root / "stopped", tmp_path / str(seed)), random.Random(seed)
        # Most files are in checkpoints that resuming never reads, so the others get a larger share.
        part = draw.choice(["", "cache", "checkpoints/step-000000004"])
        case = f"Seed {seed}, in {part!r}: {damage(output / part, draw)}"
        for _ in range(6):
            try:
                go_on(root, output, checkpoint_every=0)
                break
            except rf.ReelfeedError as error:
                follow_remedy(error, output)
                outcomes.append(seed)
        # A clip that is encoded again, in other company, may round differently.
        tolerance = 1e-3 if (output / "cache/damaged").exists() else 0
        assert new_losses(output) == pytest.approx(new_losses(root / "unbroken"), rel=tolerance, abs=0), case
        shutil.rmtree(output)
    assert 0.25 < len(set(outcomes)) / (NUM_CASES // 8) < 0.9


def test_half_zeroed_tensors_are_refused_with_the_way_back(root, output):
    path = output / "checkpoints/step-000000004/tensors/transformer/rank-00000.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[:-1000] + bytes(1000))
    with pytest.raises(rf.ReelfeedError, match=r"rank-00000.safetensors does not match.*from step-000000003"):
        go_on(root, output)
    shutil.rmtree(path.parents[2])
    go_on(root, output)
    assert losses(output) == losses(root / "unbroken")


def test_a_lora_may_be_taken_out_of_a_checkpoint(root, output):
    shutil.rmtree(output / "checkpoints/step-000000004/comfyui")
    os.remove(output / "checkpoints/step-000000004" / LORA_FILE)
    assert go_on(root, output).step == 6


@pytest.mark.parametrize("suffix", ["json", "safetensors", "checksums.safetensors"])
def test_a_run_mends_its_own_manifest(root, output, suffix, caplog):
    caplog.set_level("INFO", "reelfeed")
    os.truncate(output / f"cache/manifests/{rf.Cache(output / 'cache').name}.{suffix}", 50)
    go_on(root, output)
    assert losses(output) == losses(root / "unbroken")
    assert "is damaged, so that part is encoded again" in caplog.text


def test_a_run_goes_on_with_a_twin_of_a_manifest_that_cannot_be_mended(root, output):
    name = rf.Cache(output / "cache").name
    os.truncate(output / f"cache/manifests/{name}.json", 50)
    shutil.rmtree(output / "cache/shards")  # New shards have new names, and so has their manifest.
    go_on(root, output)
    assert losses(output) == pytest.approx(losses(root / "unbroken"), rel=1e-3)
    state = json.loads((output / "checkpoints/step-000000006/state.json").read_text())
    assert state["data"]["manifest"] == rf.Cache(output / "cache").name != name


def test_a_run_on_a_cache_finds_the_twin_of_its_manifest(root, output, tmp_path):
    cache, name = output / "cache", rf.Cache(output / "cache").name
    run(tmp_path / "on-cache", cache, root / "model", steps=1)
    os.truncate(cache / f"manifests/{name}.json", 50)
    shutil.rmtree(cache / "shards")
    with pytest.raises(rf.ReelfeedError, match="cache verify"):
        run(tmp_path / "on-cache", cache, root / "model", steps=2)
    plan = rf.plan(rf.scan(root / "footage"), root / "model", resolution=32, frames=(1, 5))
    assert rf.encode(plan, cache, decode_workers=1).name != name
    assert run(tmp_path / "on-cache", cache, root / "model", steps=2).step == 2


def test_a_cache_that_changed_footage_cannot_repair_offers_new_data(root, tmp_path):
    footage, output = shutil.copytree(root / "footage", tmp_path / "footage"), tmp_path / "run"
    run(output, footage, root / "model", steps=1, **OPTIONS, **LAUNCH)
    (footage / "still_0.png").unlink()
    shutil.rmtree(output / "cache/shards")
    with pytest.raises(rf.ReelfeedError) as refusal:
        run(output, footage, root / "model", steps=2)
    follow_remedy(refusal.value, output)
    with pytest.raises(rf.ReelfeedError, match=r"cannot be repaired.*`new_data=True`"):
        run(output, footage, root / "model", steps=2, **LAUNCH)
    assert run(output, footage, root / "model", steps=2, new_data=True).step == 2


def test_damaged_final_weights_are_refused_and_written_again(root, output, tmp_path):
    data = (output / LORA_FILE).read_bytes()
    (output / LORA_FILE).write_bytes(data[:-8] + bytes(8))
    with pytest.raises(rf.ReelfeedError, match=f"{LORA_FILE} does not match.*the same `train` again"):
        rf.sample(root / "model", weights=output, output=tmp_path / "a.png", **SAMPLE)
    with pytest.raises(rf.ReelfeedError, match=f"{LORA_FILE} does not match"):
        run(tmp_path / "next", model=root / "model", steps=1, init_lora=output)
    go_on(root, output, 4)
    assert rf.sample(root / "model", weights=output, output=tmp_path / "a.png", **SAMPLE)


def test_a_damaged_line_of_metrics_costs_only_itself(root, output, caplog):
    path = output / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b'{"step": 2,', b"\0" * 11))
    go_on(root, output)
    assert losses(output, "step") == [1, 3, 4, 5, 6]
    assert "metrics.jsonl has lost 1 of its 4 steps" in caplog.text
