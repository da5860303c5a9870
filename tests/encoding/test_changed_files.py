"""Files and masks that do not fit, or that change after the scan."""

import shutil
from unittest.mock import Mock

import pytest
from PIL import Image

import reelfeed as rf
from reelfeed import storage
from support.footage import MODEL, PLAN, contents, write_folder
from support.media import write_image


def masked_plan(folder, *sizes):
    for number, size in enumerate(sizes):
        write_image(folder / f"data/{number}.png", 64, 48, tint=number)
        write_image(folder / f"masks/{number}.png", *size)
    return rf.plan(rf.scan(folder / "data", masks=folder / "masks"), MODEL, **PLAN)


def test_an_equal_file_stands_in_for_one_that_has_gone(tmp_path):
    data = write_folder(tmp_path / "data", 1, 0)
    for name in ("video1", "video2"):
        shutil.copy(data / "video0.mp4", data / f"{name}.mp4")
    for name in ("video0", "video1", "video2"):
        write_image(tmp_path / f"masks/{name}.png", 48, 48)
    plan = rf.plan(rf.scan(data, masks=tmp_path / "masks"), MODEL, **PLAN)
    expected = contents(rf.encode(plan, tmp_path / "before"))["video2.mp4", 0]
    (data / "video0.mp4").unlink()
    write_image(data / "video1.mp4", format="PNG")
    (tmp_path / "masks/video0.png").unlink()
    found = contents(rf.encode(plan, tmp_path / "after"))["video2.mp4", 0]
    assert all(found[key].equal(expected[key]) for key in ("latents", "loss_mask"))


@pytest.mark.parametrize("decode_processes", [0, 1])
def test_the_pixel_loader_refuses_a_mask_that_has_changed(tmp_path, caplog, decode_processes):
    plan = masked_plan(tmp_path, *[(64, 48)] * 3)
    Image.new("L", (64, 48)).save(tmp_path / "masks/1.png")
    (tmp_path / "masks/2.png").touch()
    loader = rf.Loader(plan, decode_processes=decode_processes)
    assert sorted(bool(batch["weight"]) for batch in loader) == [False, True, True]
    assert "masks/1.png is unusable. It changed after it was scanned" in caplog.text


def test_a_mask_of_another_aspect_is_listed(tmp_path):
    skipped = masked_plan(tmp_path, (128, 96), (21, 16), (48, 64), (64, 64), (640, 500)).skipped.to_pydict()
    assert skipped["path"] == ["2.png", "3.png", "4.png"]
    assert "At 48x64, it has another aspect than the picture's 64x48" in skipped["reason"][0]


def test_the_pixel_loader_hashes_a_touched_file_once(tmp_path, monkeypatch):
    write_image(tmp_path / "data/0.png", 64, 48)
    plan = rf.plan(rf.scan(tmp_path / "data"), height=16, width=16)
    (tmp_path / "data/0.png").chmod(0o400)
    monkeypatch.setattr(storage, "content_hash", hashing := Mock(wraps=storage.content_hash))
    assert [bool(batch["weight"]) for batch in rf.Loader(plan, epochs=3)] == [True] * 3
    assert hashing.call_count == 1
