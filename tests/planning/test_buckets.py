import json
from pathlib import Path

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.planning.buckets import nemo_table
from support.catalogs import catalog_of, image

NEMO = json.loads((Path(__file__).parents[1] / "golden/nemo_buckets.json").read_text())


def sizes_of(plan):
    """Width and height of each sample."""
    return [(width, height) for _, height, width in plan.buckets[plan.bucket_ids].tolist()]


def test_common_shapes_get_wans_own_sizes():
    catalog = catalog_of(image(1920, 1080), image(1080, 1920), image(4000, 3000), image(2000, 2000))
    plan = rf.plan(catalog, "wan2.1-t2v", resolution=632)
    assert sizes_of(plan) == [(832, 480), (480, 832), (720, 544), (624, 624)]


@pytest.mark.parametrize("resolution", [16, 64, 250, 632, 1024])
def test_buckets_stay_within_area_and_source_and_mirror_each_other(resolution):
    sources = np.random.default_rng(resolution).integers(16, 3000, (300, 2))
    sizes, mirrored = (
        np.array(
            sizes_of(
                rf.plan(catalog_of(*(image(*s) for s in each.tolist())), "wan2.1-t2v", resolution=resolution)
            )
        )
        for each in (sources, sources[:, ::-1])
    )
    assert (sizes % 16 == 0).all()
    assert (sizes <= sources).all()
    assert (sizes.prod(1) <= resolution**2).all()
    assert (sizes == mirrored[:, ::-1]).all()


def test_a_small_file_keeps_its_size_unless_upscaled():
    catalog = catalog_of(image(320, 240), image(640, 360), image(10, 200))
    plan = rf.plan(catalog, "wan2.1-t2v", resolution=632)
    assert sizes_of(plan) == [(320, 240), (624, 352)]
    assert "`upscale`" in plan.skipped["reason"][0].as_py()
    assert sizes_of(rf.plan(catalog, "wan2.1-t2v", resolution=632, upscale=True))[:2] == [
        (720, 544),
        (832, 480),
    ]


def test_each_resolution_gives_a_sample_until_the_file_has_no_more_pixels():
    catalog = catalog_of(image(2000, 2000), image(640, 640), image(512, 512), image(100, 100))
    plan = rf.plan(catalog, "wan2.1-t2v", resolution=[1024, 256, 512])
    sides = [
        [w for (w, _), row in zip(sizes_of(plan), plan.clips.row, strict=True) if row == n] for n in range(4)
    ]
    assert sides == [[256, 512, 1024], [256, 512, 640], [256, 512], [96]]


def test_a_fixed_size_lists_smaller_files():
    plan = rf.plan(catalog_of(image(1000, 1000), image(800, 1000)), "wan2.1-t2v", height=480, width=832)
    assert sizes_of(plan) == [(832, 480)]
    assert plan.skipped["path"].to_pylist() == ["1"]


@pytest.mark.parametrize("config", NEMO["configs"], ids=lambda c: f"{c['max_pixels']}-{c['quantization']}")
def test_nemo_policy_gives_nemos_buckets(config):
    assert nemo_table(config["max_pixels"], config["quantization"])[:, ::-1].tolist() == config["buckets"]
    plan = rf.plan(
        catalog_of(*(image(*source) for source in NEMO["sources"])),
        max_pixels=config["max_pixels"],
        pixel_multiple=config["quantization"],
        buckets="nemo",
        upscale=True,
    )
    assert sizes_of(plan) == [tuple(config["buckets"][bucket]) for bucket in config["assigned"]]
