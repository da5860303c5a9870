"""LTX-2's connectors under the memory savers, and its padded sound, on the device."""

import pytest

import reelfeed as rf
from reelfeed.training.steps import TrainStep
from support import gpu
from support.sound import write_flash_and_beep
from support.training import losses, run

MODEL = "tiny:ltx-2"


def test_the_memory_savers_reach_the_connectors_and_padded_sound_causes_no_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(rf.families.Ltx2, "text_limit", ("tokenizer", 128))
    for fps in (15, 30):
        write_flash_and_beep(tmp_path / f"data/{fps}.mp4", 0.1, 0.7, fps)
    catalog = rf.scan(tmp_path / "data", default_caption="a flash", scan_workers=1)
    plan = rf.plan(catalog, MODEL, height=32, width=32, frames=9, clips="head", frame_step=1)
    cache, seen, accumulate = rf.encode(plan, tmp_path / "cache", decode_workers=1), [], TrainStep.accumulate

    def watched(step, *args):
        with gpu.counting() as counts:
            batch_losses = accumulate(step, *args)
        layer = step._model._placed_connectors.video_connector.transformer_blocks[0].attn1.to_q
        seen.append((counts.syncs, layer.weight.itemsize, "weight" in layer._parameters))
        return batch_losses

    monkeypatch.setattr(TrainStep, "accumulate", watched)
    options = {"steps": 1, "batch_size": 2, "save": False}
    run(tmp_path / "plain", cache.location, MODEL, **options)
    run(tmp_path / "lean", cache.location, MODEL, fp8_base=True, offload_blocks=1, **options)

    assert seen == [([], 2, True), ([], 1, False)]
    assert losses(tmp_path / "lean") == pytest.approx(losses(tmp_path / "plain"), rel=0.03)
