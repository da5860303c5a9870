import errno
import json
import os
import shutil
import signal

import filelock
import fsspec
import pytest
import safetensors
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.training import metrics as metrics_module
from reelfeed.training.parallel import shards
from support.training import LORA_FILE, MODEL, SYNTHETIC, losses, metrics, run, trained_weights, write_footage

PLAN = {"resolution": 32, "frames": (1, 5)}


def checkpoints(output):
    return sorted((output / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    output = tmp_path_factory.mktemp("four_steps")
    run(output, steps=4, lora_rank=2, batch_size=2, learning_rate=1e-2, checkpoint_every=2)
    return output


@pytest.fixture
def earlier(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "earlier")


@pytest.fixture(scope="module")
def footage_run(tmp_path_factory):
    """Two steps on four files, and the losses of six steps without a break."""
    root = tmp_path_factory.mktemp("footage_run")
    footage = write_footage(root / "footage")
    run(root / "run", footage, steps=2, learning_rate=1e-2, **PLAN)
    run(root / "unbroken", root / "run" / "cache", steps=6, learning_rate=1e-2)
    return root, losses(root / "unbroken")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lora", "lora_alpha": 4},
        {"method": "full", "lr_schedule": "cosine", "lr_warmup_steps": 3},
        {"method": "lora", "precision": "fp16"},
    ],
)
def test_a_crashed_run_resumes_to_the_same_bits(tmp_path, options):
    options = options | {"steps": 6, "batches_per_step": 2, "learning_rate": 1e-2, "checkpoint_every": 2}
    whole, crashed = tmp_path / "whole", tmp_path / "crashed"
    run(whole, keep_checkpoints=3, **options)
    # As after kill -9 while the checkpoint of step 4 was being written.
    shutil.copytree(checkpoints(whole)[0], crashed / "checkpoints" / checkpoints(whole)[0].name)
    (crashed / "checkpoints" / "step-000000004.partial").mkdir()
    lines = (whole / "metrics.jsonl").read_text().splitlines(keepends=True)
    (crashed / "metrics.jsonl").write_text("".join(lines[:3]) + lines[3][:20])

    run(crashed, **options)

    assert losses(crashed, "step") == [1, 2, 3, 4, 5, 6]
    for key in ("loss", "grad_norm", "learning_rate", "epoch"):
        assert losses(crashed, key) == losses(whole, key)
    torch.testing.assert_close(trained_weights(crashed), trained_weights(whole), rtol=0, atol=0)
    assert [path.name for path in checkpoints(crashed)] == [path.name for path in checkpoints(whole)]


def test_more_steps_go_on_with_the_remembered_options(earlier, tmp_path):
    assert run(earlier, steps=7).step == 7
    run(tmp_path / "whole", steps=7, lora_rank=2, batch_size=2, learning_rate=1e-2)
    assert losses(earlier) == losses(tmp_path / "whole")
    assert [path.name for path in checkpoints(earlier)] == ["step-000000006", "step-000000007"]


def test_a_finished_run_only_rewrites_its_weights(earlier):
    before = trained_weights(earlier), metrics(earlier)
    (earlier / LORA_FILE).unlink()
    assert run(earlier).weights == earlier
    torch.testing.assert_close(trained_weights(earlier), before[0], rtol=0, atol=0)
    assert metrics(earlier) == before[1]


def test_the_learning_rate_may_change_and_epochs_may_replace_steps(earlier):
    run(earlier, epochs=2, learning_rate=5e-3)
    assert losses(earlier, "learning_rate")[3:5] == [1e-2, 5e-3]
    assert sum(losses(earlier, "samples")) == 2 * 7


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lora_rank": 4}, "`lora_rank` was 2 and is now 4"),
        ({"method": "full"}, "`method` was 'lora' and is now 'full'"),
        ({"batch_size": 3}, "`batch_size` was 2 and is now 3.*`new_data=True`"),
        ({"batch_tokens": 64}, "`batch_tokens` was None and is now 64"),
        ({"seed": 1}, "`seed` was 0 and is now 1"),
        ({"batches_per_step": 2}, "`batches_per_step` was 1 and is now 2"),
        ({"steps": 3}, "at step 4, past the 3"),
        ({"model": "tiny:wan2.2-t2v"}, "model was tiny:wan2.1-t2v and is now tiny:wan2.2-t2v"),
        ({"data": "synthetic:1x32x32"}, "synthetic:1x32x32 gives other samples"),
    ],
)
def test_changes_that_cannot_resume_are_refused_by_name(earlier, change, words):
    before = metrics(earlier)
    with pytest.raises(rf.ReelfeedError, match=words):
        run(earlier, **{"steps": 6} | change)
    assert metrics(earlier) == before


def test_a_copy_of_the_model_resumes_and_other_weights_do_not(footage_run, tmp_path):
    footage, output = footage_run[0] / "footage", shutil.copytree(footage_run[0] / "run", tmp_path / "run")
    copy = shutil.copytree(rf.families.load(MODEL).checkpoint.folder(), tmp_path / "model")
    assert run(output, footage, copy, steps=3).step == 3
    denoiser = rf.families.load(copy).load_denoiser()
    denoiser.proj_out.weight.data = denoiser.proj_out.weight.data * 1.1
    denoiser.save_pretrained(tmp_path / "other")
    shutil.rmtree(copy / "transformer")
    (tmp_path / "other").rename(copy / "transformer")
    with pytest.raises(rf.ReelfeedError, match="has other weights"):
        run(output, footage, copy, steps=4)


def test_a_run_stays_on_its_manifest_until_told(footage_run, tmp_path):
    root, unbroken = footage_run
    footage, moved = root / "footage", shutil.copytree(root / "run", tmp_path / "moved")
    hidden = shutil.copytree(footage, tmp_path / "hidden")
    try:
        write_footage(footage, tints=(2,))
        rf.encode(rf.plan(rf.scan(footage), MODEL, **PLAN), moved / "cache")  # Now the newest manifest.
        run(moved, footage, steps=4, **PLAN)
        with pytest.raises(rf.ReelfeedError, match="gives other samples"):
            run(moved, footage.rename(tmp_path / "grown"), steps=5)
        run(moved, footage, steps=5)  # DATA is gone.
        run(moved, hidden, steps=6)  # It is back, under another name.
    finally:
        shutil.copytree(hidden, footage, dirs_exist_ok=True)
    assert losses(moved) == unbroken

    run(moved, tmp_path / "grown", steps=9, new_data=True)
    run(moved, tmp_path / "grown", steps=13, new_data=True)  # Nothing is new now, so the epoch goes on.
    assert losses(moved, "epoch") == [0] * 4 + [1] * 6 + [2] * 3


def test_a_lost_cache_is_named_and_found_again(footage_run, tmp_path):
    root, unbroken = footage_run
    output = shutil.copytree(root / "run", tmp_path / "run")
    (output / "cache").rename(tmp_path / "elsewhere")
    with pytest.raises(rf.ReelfeedError, match=r"without its manifest.*`cache`"):
        run(output, root / "footage", steps=3)
    run(output, root / "footage", cache=tmp_path / "elsewhere", steps=3)
    run(output, root / "footage", steps=4)
    run(output, root / "footage", steps=5, new_data=True)
    assert losses(output) == unbroken[:5] and not (output / "cache").exists()


def test_a_cache_behind_a_url_trains_and_resumes_with_a_local_copy(footage_run, tmp_path):
    root, unbroken = footage_run
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(root / "run" / "cache"), url, recursive=True)
    for steps in (2, 4):
        run(tmp_path / "run", url, steps=steps, learning_rate=1e-2, local_copy=tmp_path / f"copy-{steps}")
        assert any(path.is_file() and path.stat().st_size for path in (tmp_path / f"copy-{steps}").rglob("*"))
    assert losses(tmp_path / "run") == unbroken[:4]


def test_a_local_copy_of_a_local_cache_is_warned_of_once(footage_run, tmp_path, caplog):
    rf.dry_run(footage_run[0] / "run" / "cache", MODEL, tmp_path / "run", local_copy=tmp_path / "copy")
    assert caplog.text.count("`local_copy` has no effect") == 1


def test_training_from_pixels_equals_training_from_the_cache_and_resumes(tmp_path):
    footage = write_footage(tmp_path / "footage")
    options = PLAN | {"learning_rate": 1e-2, "batch_size": 2}
    run(tmp_path / "cached", footage, steps=4, cache_dtype="float32", **options)
    run(tmp_path / "pixels", footage, steps=2, from_pixels=True, **options)
    run(tmp_path / "flipped", footage, steps=1, from_pixels=True, flip=1, **options)
    write_footage(footage, tints=(2,))
    run(tmp_path / "pixels", footage, steps=4)

    assert losses(tmp_path / "pixels") == pytest.approx(losses(tmp_path / "cached"), rel=1e-4)
    assert losses(tmp_path / "flipped")[0] != pytest.approx(losses(tmp_path / "cached")[0], rel=1e-4)
    assert not (tmp_path / "pixels" / "cache").exists()
    (footage / "clip_0.mp4").unlink()
    with pytest.raises(rf.ReelfeedError, match="gives other samples"):
        run(tmp_path / "pixels", footage, steps=5)


def test_sigterm_ends_the_run_at_a_checkpoint(earlier, tmp_path, monkeypatch):
    shutil.copytree(earlier, tmp_path / "unbroken")
    run(tmp_path / "unbroken", steps=9)
    handler, line = signal.getsignal(signal.SIGTERM), metrics_module.plain_line

    def stop_after_six(row, num_steps):
        if row["step"] == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return line(row, num_steps)

    monkeypatch.setattr(metrics_module, "plain_line", stop_after_six)
    command = ["train", SYNTHETIC, "--model", MODEL, "--output", str(earlier), "--steps", "9"]
    with pytest.raises(SystemExit) as stopped:
        main(command)
    assert stopped.value.code == 128 + signal.SIGTERM
    assert checkpoints(earlier)[-1].name == "step-000000007"
    assert signal.getsignal(signal.SIGTERM) == handler
    assert main(command) == 0
    assert losses(earlier) == losses(tmp_path / "unbroken")


def test_a_full_disk_leaves_the_earlier_checkpoints(earlier, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = checkpoints(earlier)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "save_file", fail)
        with pytest.raises(rf.ReelfeedError, match=r"No space left.*intact"):
            run(earlier, steps=5)
    assert checkpoints(earlier) == before
    run(earlier, steps=5)
    assert losses(earlier, "step") == [1, 2, 3, 4, 5]


def test_a_checkpoint_is_json_and_safetensors_alone(four_steps):
    files = [path for path in checkpoints(four_steps)[-1].rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    for path in files:
        assert (
            json.loads(path.read_text())
            if path.suffix == ".json"
            else safetensors.safe_open(path, "pt").keys()
        )


def test_a_newer_format_is_refused(earlier):
    path = checkpoints(earlier)[-1] / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(rf.ReelfeedError, match="format version 99"):
        run(earlier, steps=5)


@pytest.mark.parametrize("name", ["state.json", "tensors/transformer/rank-00000.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: os.truncate(path, 100)])
def test_a_damaged_checkpoint_is_named(earlier, name, damage):
    damage(checkpoints(earlier)[-1] / name)
    with pytest.raises(rf.ReelfeedError, match="step-000000004 is damaged"):
        run(earlier, steps=5)


def test_weights_without_a_checkpoint_are_not_overwritten(earlier):
    shutil.rmtree(earlier / "checkpoints")
    with pytest.raises(rf.ReelfeedError, match=f"would replace .*{LORA_FILE}"):
        run(earlier, steps=1)


def test_two_runs_cannot_share_a_folder(earlier):
    with filelock.FileLock(earlier / ".lock"), pytest.raises(rf.ReelfeedError, match="Another run"):
        run(earlier, steps=5)


def test_a_cache_of_another_vae_gets_a_warning(tmp_path, caplog):
    cache = rf.encode(
        rf.plan(rf.scan(write_footage(tmp_path / "data", [0])), MODEL, **PLAN), tmp_path / "cache"
    )
    run(tmp_path / "same", cache.location, steps=1)
    assert "VAE" not in caplog.text
    config = rf.synthetic.save_tiny_model(MODEL, tmp_path / "model") / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"latents_mean": [5.0] * 16}))
    run(tmp_path / "other", cache.location, tmp_path / "model", steps=1)
    assert "whose VAE is not that of" in caplog.text
