import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.tools import check as checking
from support.training import (
    MODEL,
    SYNTHETIC,
    check_families,
    losses,
    metrics,
    on_ranks,
    run,
    run_each,
    trained_weights,
    write_footage,
    write_model_cache,
)

# With its usual epsilon, AdamW turns the rounding of near-zero gradients into whole steps.
OPTIONS = {"batches_per_step": 2, "balance_ranks": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3}


def test_every_layout_matches_one_process_on_four_ranks():
    (rows,) = on_ranks(4, check_families, ["wan2.1-t2v"])[0]
    assert {row[0] for row in rows} == {"DDP", "FSDP2", "hybrid", "Ulysses + DDP", "Ulysses + FSDP2"}
    assert all(is_equal for _, _, is_equal, _ in rows), rows


def test_joint_attention_and_masked_text_split_unevenly():
    for rows in on_ranks(2, check_families, ["flux-dev", "qwen-image"])[0]:
        assert len(rows) == 8 and all(is_equal for _, _, is_equal, _ in rows), rows


def test_check_catches_a_wrongly_scaled_gradient():
    (rows,) = on_ranks(2, check_families, ["wan2.1-t2v"], wrong_scale=1.001)[0]
    assert {layout for layout, _, is_equal, _ in rows if not is_equal} == {"Ulysses + DDP", "Ulysses + FSDP2"}


def test_the_check_command_starts_its_own_processes(capsys):
    assert main(["check", "--processes", "2", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count(" ok") == 8


@pytest.mark.parametrize("error", [2e-5, float("nan")])
def test_the_check_command_fails_on_a_difference(monkeypatch, capsys, error):
    rows = [checking.Comparison("DDP", "full", 0, 0), checking.Comparison("FSDP2", "full", 0, error)]
    monkeypatch.setattr(checking, "check_in_new_processes", lambda *_: rows)
    assert main(["check"]) == 1
    assert "1e-05: FSDP2." in capsys.readouterr().err


def test_a_run_stopped_on_two_ranks_follows_the_same_losses_on_one_or_three(tmp_path):
    footage = write_footage(tmp_path / "footage", tints=range(4))
    data = {
        "data": footage,
        "cache": tmp_path / "cache",
        "resolution": 48,
        "frames": (1, 5),
        "eval_samples": 3,
    }
    common = {
        "full": OPTIONS | data | {"method": "full"},
        "lora": OPTIONS | data | {"lora_rank": 2, "prompt": "a cat", "sample_steps": 2},  # 2 rows for 3 ranks
    }
    # On two ranks, the batches of a step default to two, and stay two from then on.
    defaults = {"batches_per_step": None, "balance_ranks": None, "steps": 3}
    on_two = [
        common["full"] | defaults | {"output": tmp_path / "full-3", "sharding": "full"},
        common["lora"] | defaults | {"output": tmp_path / "lora-3"},
    ]
    assert on_ranks(2, run_each, on_two) == [None] * 2
    for method in common:
        shutil.copytree(tmp_path / f"{method}-3", tmp_path / f"{method}-1")
        run(tmp_path / f"{method}-1", footage, steps=6, eval_samples=3)
        run(tmp_path / method, steps=6, **common[method])
    resumed = {"data": footage, "eval_samples": 3}
    on_three = [
        resumed | {"output": tmp_path / "full-3", "steps": 4, "sharding": "full"},
        resumed | {"output": tmp_path / "full-3", "steps": 6},
        resumed | {"output": tmp_path / "lora-3", "steps": 4, "sharding": "hybrid", "shard_ranks": 1},
        resumed | {"output": tmp_path / "lora-3", "steps": 6, "sharding": "full", "sequence_ranks": 3},
    ]
    assert on_ranks(3, run_each, on_three) == [None] * 3

    for method in common:
        expected = tmp_path / method
        for output in (tmp_path / f"{method}-1", tmp_path / f"{method}-3"):
            for key in ("step", "loss", "grad_norm", "samples", "tokens"):
                assert losses(output, key) == pytest.approx(losses(expected, key), rel=1e-4), (output, key)
            last, last_expected = (metrics(folder)[-1]["fixed_noise_loss"] for folder in (output, expected))
            assert last == pytest.approx(last_expected, rel=1e-4)
            torch.testing.assert_close(trained_weights(output), trained_weights(expected), rtol=0, atol=1e-4)
    images = [
        rf.read_image(tmp_path / name / "samples" / "step-000000006-0.png") for name in ("lora", "lora-3")
    ]
    assert abs(images[0].astype(int) - images[1]).max() <= 1


def test_sigterm_to_torchrun_leaves_a_checkpoint_of_the_last_step(tmp_path):
    flags = [
        "--model",
        MODEL,
        "--output",
        tmp_path / "run",
        "--synthetic-samples",
        "7",
        "--eval-samples",
        "0",
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [
        *torchrun,
        "--nproc-per-node",
        "2",
        "-m",
        "reelfeed",
        "train",
        SYNTHETIC,
        *flags,
        "--sharding",
        "full",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        assert any(line.startswith("step 2/") for line in job.stderr)
        job.send_signal(signal.SIGTERM)
        job.communicate()
    done = len(losses(tmp_path / "run"))
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == [f"step-{done:09}"]

    run(tmp_path / "run", steps=done + 2)
    run(tmp_path / "unbroken", steps=done + 2, batches_per_step=2, balance_ranks=2)
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-5)


def test_sharding_in_half_precision_packed_and_with_two_experts(tmp_path):
    options = OPTIONS | {"steps": 3, "recompute": 1}
    narrow = tmp_path / "narrow.safetensors"  # Sharding loads this as it is, and widens block by block.
    save_file(rf.families.load(MODEL).load_denoiser(dtype=torch.bfloat16).state_dict(), narrow)
    cases = {
        "narrow": (options | {"denoiser_file": narrow, "method": "full"}, 1e-4),
        "bf16": (options | {"precision": "bf16"}, 2e-2),
        "fp16": (options | {"precision": "fp16", "method": "full"}, 2e-2),
        "packed": (options | {"pack": True, "batch_tokens": 40, "method": "full"}, 1e-4),
        "experts": (options | {"model": "tiny:wan2.2-i2v"}, 1e-4),
    }
    for name, (given, _) in cases.items():
        run(tmp_path / name, **given)
    sharded = [
        given | {"output": tmp_path / f"{name}-2", "sharding": "full"} for name, (given, _) in cases.items()
    ]
    assert on_ranks(2, run_each, sharded) == [None] * 2
    for name, (_, tolerance) in cases.items():
        for key in ("loss", "grad_norm"):
            assert losses(tmp_path / f"{name}-2", key) == pytest.approx(
                losses(tmp_path / name, key), rel=tolerance
            )


def test_every_rank_stops_and_names_a_bad_file_that_one_of_them_had(tmp_path):
    def spoil(samples):
        samples[1]["latents"][0]["latents"][:] = torch.nan

    cache = write_model_cache(tmp_path / "cache", [(1, 32, 32)] * 2, spoil)
    for message in on_ranks(2, run, tmp_path / "run", cache.location, MODEL, steps=1):
        assert message.endswith("\n  clip1.mp4: not finite\n  clip0.mp4")
