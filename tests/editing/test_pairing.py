import json

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.encoding.decoding import DecodeGroups, decode_ahead
from support.datasets import jsonl
from support.edits import MODEL, PLAN, write_edits
from support.media import frame_indices, write_image, write_video


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    write_video(root / "target.mp4", 48, 128, 64, fps=16)
    write_video(root / "fast_small.mp4", 64, 64, 32, fps=32)
    write_video(root / "brief.mp4", 3, 128, 64, fps=16)
    write_video(root / "square.mp4", 7, 64, 64, fps=16)
    write_image(root / "tall.png", 100, 300)
    write_image(root / "wide.png", 256, 128)
    (root / "broken.png").write_bytes(b"not a picture")
    samples = [
        ["fast_small.mp4", "tall.png", "target.mp4"],
        ["brief.mp4", "target.mp4"],
        ["square.mp4", "target.mp4"],
        ["broken.png", "wide.png"],
        ["tall.png", "wide.png"],
    ]
    rows = [
        {"messages": [{"path": path, "target": path == paths[-1]} for path in paths], "caption": str(number)}
        for number, paths in enumerate(samples)
    ]
    forced = {"messages": [{"path": "tall.png", "paired": True}, {"path": "wide.png", "target": True}]}
    (root / "edits.jsonl").write_text(jsonl(*rows, {**forced, "caption": "5"}))
    return rf.scan(root / "edits.jsonl", scan_workers=1)


def shapes(plan, caption):
    """The frames, height and width of each medium of the samples with this caption."""
    media = plan.media.buckets[plan.media.bucket_ids]
    return [
        media[plan.media_offsets[number] : plan.media_offsets[number + 1]].tolist()
        for number, sample in enumerate(plan.describe(range(len(plan))))
        if sample["captions"] == [caption]
    ]


def test_pairs_share_a_size_and_references_keep_their_aspect(catalog):
    plan = rf.plan(catalog, MODEL, height=32, width=64, frames=[1, 9], reference_resolution=56)
    assert shapes(plan, "0") == [[[9, 32, 64], [1, 96, 32], [9, 32, 64]]]
    assert shapes(plan, "2") == [[[5, 64, 64], [9, 32, 64]]]
    assert shapes(plan, "4") == [[[1, 96, 32], [1, 32, 64]]]
    assert shapes(plan, "5") == [[[1, 32, 64], [1, 32, 64]]]
    described = plan.describe([0, 1, 2])
    assert [sample["task"] for sample in described] == ["rv2v", "v2v", "i2i"]
    assert described[0]["sources"] == ["fast_small.mp4", "tall.png"]
    assert plan.workload().tokens[plan.workload().bucket_ids].tolist() == [24 + 12 + 24, 32 + 24, 12 + 8, 16]


def test_a_pair_shows_the_same_moments_for_as_long_as_both_last(catalog):
    plan = rf.plan(catalog, MODEL, height=32, width=64, frames=[1, 9], clips="chunks")
    assert len(shapes(plan, "0")) == 3  # The source has 2 s, and the target 3 s.
    decoded = decode_ahead(plan.media, DecodeGroups.of(plan.media, np.array([6, 8])), 1, False)
    frames = {each.clip_id: frame_indices(each.pixels) for each in decoded}
    assert frames == {8: list(range(18, 27)), 6: list(range(36, 54, 2))}


@pytest.mark.parametrize(("method", "first"), [("left", 0), ("center", 16), ("right", 32)])
@pytest.mark.parametrize("paired", [True, False])
def test_berninis_duration_takes_a_part_of_each_video(catalog, tmp_path, method, first, paired):
    root = catalog.table["location"][0].as_py().rpartition("/")[0]
    row = {
        "inputs": [{"type": "video", "paired": paired}, {"text": "snow"}, {"type": "video_gen"}],
        "videos": [
            {"video_path": f"{root}/{name}.mp4", "duration": 1, "crop_method": method}
            for name in ("fast_small", "target")
        ],
    }
    (tmp_path / "rows.jsonl").write_text(jsonl(row))
    plan = rf.plan(rf.scan(tmp_path / "rows.jsonl"), MODEL, height=32, width=64, frames=[13], clips="chunks")
    decoded = decode_ahead(plan.media, DecodeGroups.of(plan.media, np.arange(2)), 1, False)
    frames = {each.clip_id: frame_indices(each.pixels) for each in decoded}
    assert frames == {0: list(range(first, first + 26, 2)), 1: list(range(first, first + 13))}
    assert len(plan) == 1 and not plan.catalog.warnings


def test_what_cannot_pair_is_reported(catalog):
    plan = rf.plan(catalog, MODEL, **PLAN)
    reasons = {row["path"]: row["reason"] for row in plan.skipped.to_pylist()}
    assert set(reasons) == {"target.mp4", "brief.mp4", "wide.png", "broken.png"}
    assert "oo short" in reasons["target.mp4"] and "brief.mp4 ends at 0.188 s" in reasons["target.mp4"]
    assert "media item broken.png is unusable" in reasons["wide.png"]
    assert "belongs to is skipped" in reasons["brief.mp4"]
    aspects, lengths = plan.catalog.warnings
    assert "not their target's: 2, such as square.mp4" in aspects and "common part: 2" in lengths

    by_frames = rf.plan(catalog, MODEL, **PLAN, frame_step=1)
    assert any("another frame rate" in reason for reason in by_frames.skipped["reason"].to_pylist())


@pytest.mark.parametrize("options", [{"short": "pad"}, {"clips": "random"}])
def test_clips_that_cannot_be_paired_are_refused(catalog, options):
    with pytest.raises(rf.ReelfeedError, match="fixed, whole clips"):
        rf.plan(catalog, MODEL, **options)


def test_the_plan_command_forecasts_packs_of_whole_samples(tmp_path, capsys):
    data = write_edits(tmp_path)
    flags = ["--model", MODEL, "--resolution", "96", "--frames", "1,9", "--batch-tokens", "90", "--json"]
    main(["plan", str(data), *flags, "--scan-workers", "1"])
    report = json.loads(capsys.readouterr().out)
    assert [(each["frames"], each["num_samples"]) for each in report["buckets"]] == [(1, 2), (9, 2)]
    assert (report["num_samples"], report["skipped"], report["steps_per_epoch"]) == (4, [], 2)
