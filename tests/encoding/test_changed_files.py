"""Files and masks that do not fit, or that change after the scan."""

import shutil
from unittest.mock import Mock, create_autospec

import pytest
from PIL import Image

import reelfeed as rf
from reelfeed import storage
from reelfeed.media import scanned
from reelfeed.workers import SupervisedPool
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


@pytest.mark.parametrize("is_large", [False, True])
def test_the_pixel_loader_hashes_a_touched_file_once(tmp_path, monkeypatch, is_large):
    path = write_folder(tmp_path / "data", 1, 0) / "video0.mp4"
    plan = rf.plan(rf.scan(path.parent), height=16, width=16, frames=2, clips="head")
    path.chmod(0o400)
    monkeypatch.setattr(storage, "content_hash", hashing := Mock(wraps=storage.content_hash))
    monkeypatch.setattr(scanned, "_SMALL_BYTES", 0 if is_large else 2**30)
    for _ in range(3):
        assert [bool(batch["weight"]) for batch in rf.Loader(plan)] == [True]
        if is_large:  # A new worker process starts with nothing in memory.
            scanned._hash_once.cache_clear()
    assert hashing.call_count == 1


@pytest.mark.parametrize("decode_processes", [0, 1])
def test_bad_pictures_do_not_cost_those_that_are_decoded_with_them(
    tmp_path, monkeypatch, caplog, decode_processes
):
    paths = [write_image(tmp_path / f"{number}.bmp", 64, 48, tint=number) for number in range(8)]
    plan = rf.plan(rf.scan(tmp_path), height=48, width=64)
    paths[1].unlink()
    paths[2].touch()
    write_image(paths[4], 64, 48, tint=9)
    paths[6].write_bytes(paths[6].read_bytes() + b"more")
    monkeypatch.setattr(
        SupervisedPool, "call", calls := create_autospec(SupervisedPool.call, side_effect=SupervisedPool.call)
    )
    options = {"num_threads": 1, "decode_processes": decode_processes, "max_failures": 3}
    [batch] = rf.Loader(plan, batch_size=8, shuffle=False, **options)
    assert batch["sample_id"].tolist() == [0, -1, 2, 3, -1, 5, -1, 7]
    for row in (0, 2, 3, 5, 7):
        assert batch["pixels"][row, 0].permute(1, 2, 0).numpy().tobytes() == Image.open(paths[row]).tobytes()
    assert caplog.text.count("changed after it was scanned") == 2
    assert calls.call_count == decode_processes
