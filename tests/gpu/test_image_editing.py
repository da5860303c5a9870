"""The families that edit images, with sources, on the device."""

import pytest

from reelfeed.training.steps import TrainStep
from support import gpu
from support.media import write_image
from support.training import losses, run


@pytest.mark.parametrize("model", ["tiny:flux2-klein", "tiny:qwen-image-edit"])
def test_a_run_samples_an_edit_and_its_step_never_waits(model, tmp_path, monkeypatch):
    for number in range(2):
        write_image(tmp_path / f"after/{number}.png", 128, 128, index=number)
        (tmp_path / f"after/{number}.txt").write_text("edit " * (1 + number))
        write_image(tmp_path / f"before/{number}_0.png", 128, 128, index=number, tint=1)
        write_image(tmp_path / f"before/{number}_1.png", 64, 160, tint=2)
    steps, accumulate = [], TrainStep.accumulate

    def counted(*args):
        with gpu.counting() as counts:
            batch_losses = accumulate(*args)
        steps.append(counts)
        return batch_losses

    monkeypatch.setattr(TrainStep, "accumulate", counted)
    options = {"control": tmp_path / "before", "batch_size": 2, "steps": 1, "scan_workers": 1, "save": False}
    options |= {"prompt": "edit", "sample_source": tmp_path / "before/0_0.png", "sample_steps": 1}
    run(tmp_path / "run", tmp_path / "after", model, decode_workers=1, **options)

    assert losses(tmp_path / "run", "tokens") == [2 * (64 + 64 + 40)]
    assert list((tmp_path / "run").rglob("*.png"))
    assert steps[0].syncs == []
