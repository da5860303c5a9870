import multiprocessing
import os
import signal
import threading

import pytest
import torch

import reelfeed as rf
from reelfeed.training import checkpoints, metrics
from reelfeed.training.parallel import shards
from support.training import losses, run, run_until_killed, trained_weights

OPTIONS = {"steps": 4, "checkpoint_every": 2, "learning_rate": 1e-2}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run(output := tmp_path_factory.mktemp("unbroken"), **OPTIONS)
    return output


def test_training_goes_on_meanwhile_and_the_checkpoint_keeps_its_own_step(unbroken, tmp_path, monkeypatch):
    is_two_steps_on, save_file, line = threading.Event(), shards.save_file, metrics.plain_line

    def slow_disk(*args):
        assert is_two_steps_on.wait(60)
        save_file(*args)

    def note(row, num_steps):
        if row["step"] == 4:
            is_two_steps_on.set()
        return line(row, num_steps)

    monkeypatch.setattr(shards, "save_file", slow_disk)
    monkeypatch.setattr(metrics, "plain_line", note)
    run(tmp_path, **OPTIONS)
    run(tmp_path / "two", **OPTIONS | {"steps": 2})
    written, expected = (checkpoints.checkpoint_path(output, 2) for output in (tmp_path, tmp_path / "two"))
    for name in ("tensors/transformer/rank-00000.safetensors", "comfyui/transformer.safetensors"):
        assert (written / name).read_bytes() == (expected / name).read_bytes()


def test_a_write_that_fails_stops_the_run_at_once(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    save = checkpoints.CheckpointWriter.save
    monkeypatch.setattr(shards, "save_file", fail)
    monkeypatch.setattr(
        checkpoints.CheckpointWriter,
        "save",
        lambda writer, at: (save(writer, at), writer._pending.exception()),
    )
    with pytest.raises(rf.ReelfeedError, match="step-000000003: No space left"):
        run(tmp_path, steps=100, checkpoint_every=3)
    assert losses(tmp_path, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("after", "whole"),
    [
        ("parallel.shards.save_file", [2]),
        ("checkpoints.save_lora", [2]),
        ("checkpoints.RunState.write", [2]),
        ("checkpoints.list_checkpoints", [2]),
    ],
)
def test_a_kill_leaves_each_checkpoint_whole_or_absent(unbroken, tmp_path, after, whole):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["reelfeed.training.launching"])
    arguments = (tmp_path, os.environ["REELFEED_HOME"], after, OPTIONS)
    (process := context.Process(target=run_until_killed, args=arguments)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert checkpoints.list_checkpoints(tmp_path) == [
        checkpoints.checkpoint_path(tmp_path, step) for step in whole
    ]

    run(tmp_path, **OPTIONS)
    assert losses(tmp_path) == losses(unbroken)
    torch.testing.assert_close(trained_weights(tmp_path), trained_weights(unbroken), rtol=0, atol=0)
