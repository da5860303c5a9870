import runpy
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import reelfeed as rf
from reelfeed.loading.pixels import decode, reader
from reelfeed.loading.pixels.crops import draw_boxes
from reelfeed.loading.pixels.settings import PixelSettings
from support import faults
from support.media import frame_indices, make_frame, psnr, write_image, write_video

SIZE = {"height": 48, "width": 64}


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(6):
        write_video(folder / f"clip {number}.mp4", 40, tint=number)
    (folder / "train.csv").write_text("".join(f"clip {number}.mp4 {number % 3}\n" for number in range(6)))
    return rf.scan(folder / "train.csv")


def random_plan(catalog, **options):
    return rf.plan(catalog, **SIZE, frames=4, frame_step=3, clips="random", **options)


def by_visit(loader):
    return {
        (batch["epoch"], sample): pixels
        for batch in loader
        for sample, pixels in zip(batch["sample_id"].tolist(), batch["pixels"], strict=True)
    }


def test_batches_show_the_frames_and_labels_that_they_name(catalog):
    loader = rf.Loader(random_plan(catalog, num_clips=2), batch_size=3, epochs=3)
    starts = set()
    for batch in loader:
        assert batch["pixels"].shape == (3, 2, 4, 3, 48, 64)
        assert frame_indices(batch["pixels"]) == batch["frame_indices"].tolist()
        assert (batch["frame_indices"].diff() == 3).all()
        assert batch["frame_mask"].all()
        assert batch["label"].tolist() == [int(row["path"][5]) % 3 for row in loader.describe(batch)]
        starts.update(batch["frame_indices"][:, 0, 0].tolist())
    assert len(starts) > 5
    stats = loader.stats()
    assert min(stats["bytes_read"], stats["cpu_seconds"], stats["stage_seconds"]["decode"]) > 0


def test_a_visit_is_the_same_on_any_threads_processes_and_batch_size(catalog):
    options = {"crop_scale": (0.3, 1.0), "flip": 0.5, "epochs": 2}
    children_before = set(psutil.Process().children())
    expected = by_visit(rf.Loader(random_plan(catalog), batch_size=1, num_threads=0, **options))
    found = by_visit(
        rf.Loader(random_plan(catalog), batch_size=3, num_threads=4, decode_processes=2, **options)
    )
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[visit], expected[visit]) for visit in expected)
    assert not torch.equal(expected[0, 0], expected[1, 0])
    assert set(psutil.Process().children()) <= children_before


def test_one_crop_and_flip_serve_a_whole_clip_and_its_mask(tmp_path):
    still = make_frame(5, 128, 96)
    write_video(tmp_path / "data/still.mp4", frames=[still] * 4, options={"crf": "1"}, pix_fmt="yuv444p")
    (tmp_path / "masks").mkdir()
    Image.fromarray(still).resize((256, 192)).save(tmp_path / "masks/still.png")
    plan = rf.plan(rf.scan(tmp_path / "data", masks=tmp_path / "masks"), **SIZE, frames=4)
    for batch in rf.Loader(plan, crop_scale=(0.2, 0.6), flip=0.5, epochs=6):
        clip = batch["pixels"][0]
        assert psnr(clip[0], clip[3]) > 45
        assert psnr(clip[0, 0], 255 * batch["loss_mask"][0, 0, 0]) > 25
    [plain], [mirrored] = (rf.Loader(plan, flip=share) for share in (0, 1))
    assert psnr(plain["pixels"].flip(-1), mirrored["pixels"]) > 45


def test_crops_lie_inside_the_picture_and_cover_their_ranges():
    sources = np.tile([[720, 1280], [30, 3000]], (1000, 1))
    boxes = draw_boxes(np.arange(2000)[:, None], sources, 1.0, PixelSettings(crop_scale=(0.1, 0.4)))[:, 0]
    assert (boxes >= 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= sources[:, ::-1]).all()
    areas, ratios = boxes[::2, 2:].prod(1) / (720 * 1280), boxes[:, 2] / boxes[:, 3]
    np.testing.assert_allclose([areas.min(), areas.mean(), areas.max()], [0.1, 0.25, 0.4], atol=0.01)
    np.testing.assert_allclose([ratios.min(), ratios.max()], [0.75, 1.35], atol=0.03)


def test_hooks_run_in_order_and_draw_from_the_visits_seed(catalog):
    def loader():
        return rf.Loader(
            random_plan(catalog, num_clips=2),
            batch_size=2,
            shared_transform=lambda frames, generator: frames[:, :1] * 0 + torch.rand(1, generator=generator),
            transform=lambda clip, generator: clip[:2, :, :8, :8] + 1,
            collate=lambda batch: batch["pixels"],
        )

    first = torch.cat(list(loader()))
    assert first.shape == (6, 2, 2, 1, 8, 8)
    assert [len(sample.unique()) for sample in first] == [1] * 6
    assert len(first.unique()) == 6
    assert torch.equal(first, torch.cat(list(loader())))


def test_a_mix_keeps_each_datasets_length_and_stills_become_clips(catalog, tmp_path):
    write_image(tmp_path / "picture.png", index=9)
    stills = rf.plan(rf.scan(tmp_path), **SIZE, frames=2, stills_as_clips=True)
    batches = list(rf.Loader(rf.mix([random_plan(catalog), stills], weights=[3, 1], samples_per_epoch=8)))
    assert (
        sorted((batch["dataset_id"].item(), batch["pixels"].shape[1]) for batch in batches)
        == [(0, 4)] * 6 + [(1, 2)] * 2
    )
    still = next(batch for batch in batches if batch["dataset_id"] == 1)
    assert (frame_indices(still["pixels"]), still["label"].tolist(), still["caption"]) == (
        [[9, 9]],
        [-1],
        ["picture"],
    )


def test_a_file_that_fails_in_mid_run_becomes_a_filler_until_the_budget_is_spent(tmp_path, caplog):
    for name in ("fine", "gone", "replaced"):
        write_video(tmp_path / f"{name}.mp4")
    plan = rf.plan(rf.scan(tmp_path), **SIZE, frames=4)
    (tmp_path / "gone.mp4").unlink()
    write_video(tmp_path / "replaced.mp4", tint=1)

    [batch] = rf.Loader(plan, batch_size=3, shuffle=False, max_failures=2)
    assert batch["sample_id"].tolist() == [0, -1, -1]
    assert batch["weight"].tolist() == pytest.approx([1 / 3, 0, 0])
    assert "gone.mp4" in caplog.text
    assert "changed after it was scanned" in caplog.text
    with pytest.raises(rf.ReelfeedError, match="max_failures"):
        list(rf.Loader(plan, max_failures=1))


def test_a_task_holds_one_decoded_file_at_a_time(catalog, monkeypatch):
    decoded, held, decode_sample = weakref.WeakSet(), [], decode._decode_sample

    def counting(opened, *arguments):
        decoded.add(opened)
        held.append(len(decoded))
        return decode_sample(opened, *arguments)

    monkeypatch.setattr(decode, "_decode_sample", counting)
    list(rf.Loader(random_plan(catalog), batch_size=6, num_threads=0))
    assert held == [1] * 6


def test_a_crash_in_a_worker_costs_one_file(tmp_path, monkeypatch):
    for name in ("a", "crash", "z"):
        write_video(tmp_path / f"{name}.mp4")
    monkeypatch.setattr(reader, "decode_samples", faults.decode_samples)
    plan = rf.plan(rf.scan(tmp_path), **SIZE, frames=4)
    [batch] = rf.Loader(plan, batch_size=3, shuffle=False, num_threads=2, decode_processes=1)
    assert batch["sample_id"].tolist() == [0, -1, 2]
    assert frame_indices(batch["pixels"][::2]) == [[0, 1, 2, 3]] * 2


def test_the_classifier_example_learns(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/classify_clips.py"))
    assert example["train"](example["write_dataset"](tmp_path)) > 0.7
