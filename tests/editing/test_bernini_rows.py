import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reelfeed as rf
from support.edits import MODEL, bernini_row, moments, saved, write_bernini

V2V = ["special_token", "video", "image", "text", "video_gen"]


class Trap:
    """Unpickling it writes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def good_row(**columns):
    return bernini_row(V2V, [moments(0, 1, 6, 2)], [moments(1, 3), moments(2, 3)]) | columns


def test_rows_reach_the_loader_normalised_and_shared_media_once(tmp_path, planner):
    rows = [
        good_row(source_name="RV2V$web"),
        bernini_row(["image", "text", "image_gen"], [moments(0, 1, 6, 2), moments(3)]),
    ]
    write_bernini(tmp_path / "data/part-0.parquet", rows)
    plan = rf.plan(rf.scan(tmp_path / "data"), MODEL)
    assert plan.catalog.layout == "bernini" and plan.buckets.tolist() == [[1, 32, 32], [9, 32, 32]]
    with pytest.raises(rf.ReelfeedError, match="cannot be saved"):
        plan.save(tmp_path / "plan")
    cache = rf.encode(plan, tmp_path / "cache", planner=planner, cache_dtype="float32")
    assert len(set(cache.slots["latents"].entries)) == 4

    [keys] = rf.Loader(cache, batch_size=2, shuffle=False, keys="bernini")
    assert keys["task"] == ["rv2v", "i2i"]
    assert keys["input_vae_shape"].tolist() == [[3, 4, 4], [1, 6, 2], [3, 4, 4], [1, 6, 2], [1, 4, 4]]
    config = rf.families.load(MODEL).checkpoint.configs["vae"]
    mean, std = (torch.tensor(config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    source = (moments(1, 3)[0, :16] - mean) / std
    assert torch.allclose(keys["input_vae_latents"][5], source[:, 1:2, :2, 2:], atol=1e-5)
    assert torch.equal(keys["visual_embeds"][:6].flatten(), moments(1, 3).flatten()[:96])

    drawn = rf.encode(plan, tmp_path / "cache", posterior="sample", cache_dtype="float32")
    [batch] = rf.Loader(drawn, batch_size=2, shuffle=False)
    spread = (moments(1, 3)[0, 16:] / 2).exp() / std
    cells = batch["tokens"][:12].view(3, 2, 2, 16, 2, 2).permute(3, 0, 1, 4, 2, 5).reshape(source.shape)
    assert ((cells - source) / spread).std().item() == pytest.approx(1, abs=0.1)


def test_bad_rows_are_reported_by_plan_and_nothing_is_unpickled(tmp_path):
    trap = tmp_path / "sprung"
    bad = {
        "need 2 of the row's videos, and it has 1": bernini_row(V2V, [moments(0)], [moments(1, 3)]),
        "need 1 of the row's images, and it has 2": bernini_row(["image_gen"], [moments(0), moments(1)]),
        "0 in image_embeds": good_row(image_embeds=[]),
        "for the grid [1, 4, 4]": good_row(image_grid_thw=[[1, 4, 4]]),
        "no target": bernini_row(["image", "text"], [moments(0)]),
        "odd height or width": bernini_row(["image_gen"], [moments(0, 1, 3, 4)]),
        "and not (1, 2C, T, H, W)": good_row(image_vae_latents=[saved(torch.zeros(4, 4))]),
        "other than one tensor": good_row(image_vae_latents=[saved(Trap(trap))]),
        "from torch.save": good_row(image_vae_latents=[b"junk"]),
    }
    # Its first object is a tensor, so only loading it shows what follows.
    hidden = good_row(image_vae_latents=[saved([moments(0), Trap(trap)])])
    data = write_bernini(tmp_path / "data/rows.parquet", [*bad.values(), hidden, good_row()])
    plan = rf.plan(rf.scan(data), MODEL)
    reasons = {row["path"].split("/")[1]: row["reason"] for row in plan.skipped.to_pylist()}
    assert len(reasons) == len(bad)
    for number, words in enumerate(bad, 1):
        assert words in reasons[str(number)]

    cache = rf.encode(plan, tmp_path / "cache")
    assert len(cache) == 1 and "more than a tensor" in str(cache.failed) and not trap.exists()


def test_rows_of_another_vae_are_refused(tmp_path):
    data = write_bernini(
        tmp_path / "data/rows.parquet", [bernini_row(["image_gen"], [moments(0, channels=12)])]
    )
    with pytest.raises(rf.ReelfeedError, match="shrinks sides by 8"):
        rf.plan(rf.scan(data), "tiny:wan2.2-ti2v")
    with pytest.raises(rf.ReelfeedError, match="12 channels"):
        rf.encode(rf.plan(rf.scan(data), MODEL), tmp_path / "cache")


def test_planning_them_does_not_import_torch(tmp_path):
    data = write_bernini(tmp_path / "rows.parquet", [good_row()])
    code = f"import sys, reelfeed as rf; plan = rf.plan(rf.scan(sys.argv[1]), {MODEL!r}); "
    code += "print(len(plan), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, data], text=True).split() == ["1", "False"]
