"""Whole frames, several views of a clip, and batches of mixed shapes."""

import numpy as np
import pytest
import torch
from PIL import Image

import reelfeed as rf
from support.media import frame_indices, psnr, write_image, write_video
from support.streams import plain_decode

SIZES = {"a.mp4": (48, 96), "b.mp4": (80, 34), "c.png": (21, 33), "d.mp4": (48, 96)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for tint, (name, (height, width)) in enumerate(SIZES.items()):
        write = write_image if name.endswith("png") else write_video
        write(folder / name, width=width, height=height, tint=tint)
    return folder


@pytest.fixture(scope="module")
def catalog(folder):
    return rf.scan(folder)


def resized(frame, height, width):
    picture = Image.fromarray(np.asarray(frame).transpose(1, 2, 0))
    return np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


def test_own_size_gives_the_frames_of_a_plain_decode(folder, catalog):
    [batch] = rf.Loader(rf.plan(catalog, short_side=0, frames=3), 4, pack=True)
    for sample, pixels in zip(batch["sample_id"], batch["pixels"], strict=True):
        np.testing.assert_array_equal(pixels, plain_decode(folder / list(SIZES)[sample])[:3])


@pytest.mark.parametrize(("upscale", "small"), [(False, (21, 33)), (True, (24, 38))])
def test_a_short_side_scales_the_whole_picture(folder, catalog, upscale, small):
    plan = rf.plan(catalog, short_side=24, frames=2, upscale=upscale)
    found = {
        int(i): each for b in rf.Loader(plan, 2) for i, each in zip(b["sample_id"], b["pixels"], strict=True)
    }
    for sample, size in enumerate([(24, 48), (56, 24), small, (24, 48)]):
        assert found[sample].shape[2:] == size
        assert psnr(found[sample][0], resized(plain_decode(folder / list(SIZES)[sample])[0], *size)) > 35


def test_num_workers_leads_to_the_option_that_a_plan_has(catalog):
    with pytest.raises(rf.SettingsError, match=r"no option `num_workers`.*give `num_threads`"):
        rf.Loader(rf.plan(catalog, short_side=0), num_workers=2)


def test_what_short_side_cannot_do_is_refused_or_listed(catalog, tmp_path):
    with pytest.raises(rf.SettingsError, match="short_side"):
        rf.plan(catalog, short_side=0, resolution=32)
    with pytest.raises(rf.SettingsError, match="short_side"):
        rf.plan(catalog, "tiny:wan2.1-t2v", short_side=32)
    with pytest.raises(rf.SettingsError, match="num_views"):
        rf.Loader(rf.plan(catalog, short_side=0), num_views=2)
    Image.new("L", (40_000, 1)).save(tmp_path / "line.png")
    with pytest.raises(rf.NoSamplesError, match="over 32,767 pixels"):
        rf.plan(rf.scan(tmp_path), short_side=0)


@pytest.mark.parametrize("pack", [False, True])
def test_views_run_from_edge_to_edge_of_each_clip(folder, catalog, pack):
    plan = rf.plan(catalog, height=32, width=32, frames=2, num_clips=2, clips="random")
    [batch] = rf.Loader(plan, 3, num_views=3, shuffle=False, pack=pack)
    wide, tall = plain_decode(folder / "a.mp4"), plain_decode(folder / "b.mp4")
    for row, crops in enumerate(
        [[wide[..., x : x + 48] for x in (0, 24, 48)], [tall[:, :, y : y + 34] for y in (0, 23, 46)]]
    ):
        assert batch["pixels"][row].shape == (2, 3, 2, 3, 32, 32)
        for views, indices in zip(batch["pixels"][row], batch["frame_indices"][row], strict=True):
            for view, crop in zip(views, crops, strict=True):
                assert psnr(view[1], resized(crop[indices[1]], 32, 32)) > 35


def test_random_views_differ_and_count_against_the_budget(catalog):
    plan = rf.plan(catalog, height=32, width=32, frames=2)  # 8 tokens a view
    options = {"num_views": 4, "crop_scale": (0.2, 0.5), "batch_tokens": 64}
    batches = list(rf.Loader(plan, transform=lambda clip, generator: clip[:1], **options))
    assert sorted(batch["pixels"].shape for batch in batches) == [(n, 4, 1, 3, 32, 32) for n in (1, 2)]
    assert len(batches[0]["pixels"][0].unique(dim=0)) == 4


@pytest.mark.parametrize("size", [{"batch_size": 4}, {"batch_tokens": 200}], ids=str)
def test_a_pack_mixes_lengths_and_holds_the_samples_of_plain_batches(catalog, size):
    plans = [rf.plan(catalog, short_side=32, frames=frames, clips="random") for frames in (2, 5)]

    def by_visit(batches):
        columns = ("dataset_id", "sample_id", "pixels", "frame_indices")
        return {
            (batch["epoch"], int(dataset), int(sample)): rest
            for batch in batches
            for dataset, sample, *rest in zip(*map(batch.get, columns), strict=True)
        }

    packs = list(rf.Loader(rf.mix(plans), pack=True, epochs=2, **size))
    assert any({2, 5} <= set(map(len, batch["pixels"])) for batch in packs)
    found, expected = by_visit(packs), by_visit(rf.Loader(rf.mix(plans), epochs=2))
    assert len(found) == 16
    for visit, (pixels, indices) in found.items():
        assert torch.equal(pixels, expected[visit][0])
        assert frame_indices(pixels) == indices.tolist()
