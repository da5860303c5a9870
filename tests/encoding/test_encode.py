import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata

import pytest
import torch
from diffusers import WanPipeline
from PIL import Image
from safetensors import safe_open

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.encoding import decoding
from reelfeed.families.runtime.encoders import LatentEncoder
from support import faults
from support.footage import FLAGS, MODEL, contents, encode_counts, plan_of, run_json, write_folder
from support.media import write_image, write_video


@pytest.fixture
def data(tmp_path):
    return write_folder(tmp_path / "data")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def test_the_cache_holds_what_diffusers_encodes(data, cache, tmp_path):
    rf.synthetic.save_tiny_model("wan2.1-t2v", tmp_path / "model")
    pipeline = WanPipeline.from_pretrained(tmp_path / "model")
    mean, std = (
        torch.tensor(pipeline.vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std")
    )
    batches = contents(rf.encode(plan_of(data, clips="chunks"), cache, cache_dtype="float32"))
    assert len(batches) == 3 * 2 + 2

    for (path, start_seconds), batch in batches.items():
        if start_seconds is None:
            pixels = rf.read_image(data / path, 32, 32)[None]
        else:
            pixels = rf.read_clip(
                data / path, num_frames=5, fps=16, start_seconds=start_seconds, height=32, width=32
            ).frames
        with torch.no_grad():
            latents = pipeline.vae.encode(
                torch.tensor(pixels).transpose(0, 1)[None] / 127.5 - 1
            ).latent_dist.mode()
            text, _ = pipeline.encode_prompt(
                (data / path).with_suffix(".txt").read_text(), max_sequence_length=512
            )
        torch.testing.assert_close(batch["latents"], (latents - mean) / std, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(batch["text_embeds"], text, atol=1e-4, rtol=1e-4)

    text_lengths = []
    for shard in cache.glob("shards/*"):
        with safe_open(shard, "pt") as file:
            assert file.metadata()["torch"] == metadata.version("torch")
            text_lengths += [len(file.get_tensor(name)) for name in file.keys() if "text_embeds" in name]  # noqa: SIM118
    assert len(text_lengths) == 6
    assert max(text_lengths) < 30


def test_only_what_changed_is_encoded(data, cache, tmp_path, capsys):
    assert encode_counts(capsys, data, cache) == (5, 5)
    first = rf.Cache(cache)
    again = run_json(capsys, "encode", data, *FLAGS, "--cache", cache)
    assert [again[f"{kind}_{fate}"] for kind in ("latents", "texts") for fate in ("encoded", "reused")] == [
        0,
        5,
        0,
        5,
    ]

    (data / "video0.txt").write_text("a new caption")
    assert encode_counts(capsys, data, cache) == (0, 1)
    for suffix in (".mp4", ".txt"):
        (data / f"video1{suffix}").rename(data / f"renamed{suffix}")
        shutil.copy(data / f"video2{suffix}", data / f"copy{suffix}")
    assert encode_counts(capsys, data, cache) == (0, 0)
    write_video(data / "video0.mp4", 12, 48, 48, 16, tint=9)
    assert encode_counts(capsys, data, cache) == (1, 0)
    assert encode_counts(capsys, data, cache, "--fps", "8") == (3, 0)
    assert encode_counts(capsys, data, cache, "--resolution", "48") == (5, 0)

    moved = cache.rename(tmp_path / "moved")
    assert encode_counts(capsys, data, moved) == (0, 0)
    assert len(rf.Cache(moved)) == 6
    assert len(contents(rf.Cache(moved, name=first.name))) == 5


def test_other_weights_redo_only_their_own_entries(data, cache, tmp_path, capsys):
    model = tmp_path / "model"
    rf.synthetic.save_tiny_model("wan2.1-t2v", model)
    encode_counts(capsys, data, cache)
    assert encode_counts(capsys, data, cache, "--model", model) == (0, 0)
    for component, expected in (("vae", (5, 0)), ("text_encoder", (0, 5))):
        [weights] = (model / component).glob("*.safetensors")
        changed = bytearray(weights.read_bytes())
        changed[-4] ^= 1
        weights.write_bytes(changed)
        assert encode_counts(capsys, data, cache, "--model", model) == expected


def test_files_that_fail_are_listed_and_tried_again(data, cache, monkeypatch, caplog):
    write_image(data / "crash.png", 48, 48, index=7)
    plan = plan_of(data)
    write_video(data / "video0.mp4", 12, 48, 48, 16, tint=9)
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "read_clips", faults.read_clips)
        result = rf.encode(plan, cache)
    reasons = {failure["path"]: failure["reason"] for failure in result.failed}
    assert "crashed" in reasons.pop("crash.png")
    assert "changed after it was scanned" in reasons.pop("video0.mp4")
    assert not reasons
    assert "crash.png" in caplog.text
    assert len(contents(result)) == 4
    assert len(rf.encode(plan_of(data), cache)) == 6


def test_non_finite_latents_are_redone_in_float32_or_left_out(data, cache, monkeypatch):
    honest = LatentEncoder.__call__

    def overflowing(self, pixels, sizes):
        fields = honest(self, pixels, sizes)
        is_bad = self.dtype != torch.float32 or pixels.shape[1] == 1
        return {"latents": fields["latents"] * float("inf")} if is_bad else fields

    monkeypatch.setattr(LatentEncoder, "__call__", overflowing)
    result = rf.encode(plan_of(data), cache, vae_dtype="bfloat16")
    assert [failure["path"] for failure in result.failed] == ["image0.png", "image1.png"]
    assert [batch["latents"].isfinite().all() for batch in contents(result).values()] == [True] * 3


def test_a_lack_of_memory_shrinks_the_batch_and_then_the_chunk(data, cache, tmp_path, monkeypatch):
    expected = contents(rf.encode(plan_of(data), tmp_path / "roomy"))
    honest, shrinks = LatentEncoder.__call__, []

    def cramped(self, pixels, sizes):
        if len(pixels) > 1 or not shrinks:
            raise torch.OutOfMemoryError
        return honest(self, pixels, sizes)

    monkeypatch.setattr(LatentEncoder, "__call__", cramped)
    monkeypatch.setattr(LatentEncoder, "shrink", lambda self: False)
    with pytest.raises(rf.ReelfeedError, match=r"out of memory.*`resolution`"):
        rf.encode(plan_of(data), cache)
    monkeypatch.setattr(LatentEncoder, "shrink", lambda self: shrinks.append(self) or True)
    for sample, batch in contents(rf.encode(plan_of(data), cache)).items():
        torch.testing.assert_close(batch["latents"], expected[sample]["latents"])


def test_padding_and_masks_reach_the_batch(data, cache, tmp_path):
    write_video(data / "short.mp4", 3, 48, 48, 16)
    mask = Image.new("RGB", (96, 96))
    mask.paste((255, 0, 0), (48, 0, 96, 96))
    (tmp_path / "masks").mkdir()
    mask.save(tmp_path / "masks/video0.png")
    plan = rf.plan(rf.scan(data, masks=tmp_path / "masks"), MODEL, resolution=32, frames=5, short="pad")
    batches = contents(rf.encode(plan, cache))
    assert batches["short.mp4", 0]["frame_mask"].tolist() == [[True] * 3 + [False] * 2]
    assert batches["video0.mp4", 0]["loss_mask"][0, 0, 0].round().tolist() == [[0, 0, 1, 1]] * 4
    assert (batches["video1.mp4", 0]["loss_mask"] == 1).all()

    Image.new("RGB", (96, 96)).save(tmp_path / "masks/video0.png")
    [failure] = rf.encode(plan, tmp_path / "other").failed
    assert "changed after it was scanned" in failure["reason"]


def test_a_full_disk_leaves_a_cache_that_opens(data, cache, monkeypatch, capsys):
    encode_counts(capsys, data, cache)
    write_image(data / "new.png", 48, 48, index=3)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert main(["encode", str(data), *FLAGS, "--cache", str(cache)]) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert len(contents(rf.Cache(cache))) == 5
    assert not list(cache.rglob("*.partial"))
    assert encode_counts(capsys, data, cache) == (1, 1)


def test_kill_loses_only_the_shard_in_progress_and_a_second_writer_does_no_harm(
    data, cache, tmp_path, capsys
):
    # A shard for each entry, and a writer that stands still after the 6 texts and 2 latents.
    script = (
        "import sys, time\nfrom reelfeed.cache import writer\nfrom reelfeed.cli import main\n"
        "writer.SHARD_BYTES, write, count = 1, writer.ShardWriter._write, iter(range(99))\n"
        "writer.ShardWriter._write = lambda *a: write(*a) if next(count) < 8 else time.sleep(600)\n"
        "main(sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", script, "encode", data, *FLAGS, "--cache", cache]) as stuck:
        try:
            while len(list(cache.glob("shards/*.safetensors"))) < 8:
                assert stuck.poll() is None
                time.sleep(0.1)
            assert run_json(capsys, "cache", "gc", cache)["writer_running"]
            assert encode_counts(capsys, data, cache, "--resolution", "48") == (5, 0)
        finally:
            stuck.send_signal(signal.SIGKILL)

    assert encode_counts(capsys, data, cache) == (3, 0)
    assert not run_json(capsys, "cache", "gc", cache)["writer_running"]
    assert run_json(capsys, "cache", "verify", cache)["damaged"] == []
    expected = contents(rf.encode(plan_of(data), tmp_path / "undisturbed"))
    for sample, batch in contents(rf.Cache(cache)).items():
        torch.testing.assert_close(batch["latents"], expected[sample]["latents"])


@pytest.mark.parametrize(
    ("options", "inside", "message"),
    [({"clips": "random"}, False, "fixed clip"), ({}, True, "inside the data folder")],
)
def test_refusals(data, cache, options, inside, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        rf.encode(plan_of(data, **options), data / "cache" if inside else cache)
    assert not cache.exists()
    assert not (data / "cache").exists()
