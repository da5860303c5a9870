"""Shots, borders, copies and scores in plans, judged by the frames that a loader gives."""

import contextlib
import dataclasses
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import reelfeed as rf
from reelfeed.catalog import measuring, remembering
from reelfeed.curation import worker
from reelfeed.planning.cleaning import count_cleaned, kept_paths
from reelfeed.planning.shots import crosses_cut
from support import raw_footage
from support.footage import MODEL, contents, run_json
from support.media import psnr, write_video
from support.raw_footage import FPS, shot, texture, with_bars
from support.sound import beep_seconds, write_flash_and_beep

# The film's shots: one that pans, one that is too short, a fast one, a frozen one and a black one.
EDGES = [0, 30, 37, 67, 97, 127]
FILM = [*shot(1, 30), *shot(2, 7), *shot(3, 30, 3), *shot(4, 30, 0), *[0 * texture(0)] * 30]
SMALL = {"resolution": 32, "frames": (1, 9)}


def save(path, picture, **options):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(picture).save(path, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw")
    write_video(root / "film/film.mp4", frames=FILM, fps=FPS)
    times = np.cumsum([1] * 37 + [3] * 30 + [1] * 60) - 1
    write_video(root / "uneven/film.mp4", frames=FILM, fps=FPS, times=times.tolist())
    write_video(root / "bars/barred.mp4", frames=list(map(with_bars, shot(5, 12))), fps=FPS)
    write_video(root / "bars/plain.mp4", frames=shot(6, 12), fps=FPS)
    save(root / "bars/still.png", with_bars(texture(7)))
    save(root / "masks/still.png", with_bars(np.full((32, 48, 3), 255, np.uint8), 8))
    for seed in range(10, 18):
        save(root / f"copies/{seed}.png", texture(seed, 192, 128))
        save(root / f"copies/{seed}-small.jpg", texture(seed, 192, 128)[::2, ::2], quality=90)
    (root / "copies/10-small.txt").write_text("the only caption")
    shutil.copy(root / "copies/11.png", root / "copies/again.png")
    for folder in ("film", "uneven", "bars", "copies"):
        rf.plan(rf.scan(root / folder, scan_workers=1), clean=True, **SMALL)
    return root


@pytest.fixture
def no_decoding(root, monkeypatch):
    monkeypatch.setattr(measuring, "_ask", lambda *_: pytest.fail("A file was measured."))


def shots_shown(plan):
    """For each clip, the numbers of the shots that it shows, and the frames."""
    frames = [
        row.numpy()
        for batch in rf.Loader(plan)
        for row in batch["frame_indices"][0].view(-1, plan.buckets[0, 0])
    ]
    return [set(np.searchsorted(EDGES, row, "right").tolist()) for row in frames], np.concatenate(frames)


def reasons(table):
    return dict(zip(table["path"].to_pylist(), table["reason"].to_pylist(), strict=True))


@pytest.mark.parametrize(
    "options",
    [
        *({"clips": clips, "fps": 12} for clips in ("head", "sliding", "whole", "random")),
        *({"clips": clips, "frame_step": 2} for clips in ("middle", "chunks", "full", "random")),
        {"clips": "even", "clips_per_video": 2},
        {"clips": "stills", "clips_per_video": 30, "frames": 1},
        {"clips": "random", "spacing": "vjepa2", "num_clips": 2, "frames": 8},
    ],
    ids=str,
)
def test_each_shot_stands_for_a_video(root, no_decoding, options):
    """The rate varies, so a shot's times do not give its frames."""
    options = {"resolution": 32, "frames": 9, "repeats": 4 if options["clips"] == "random" else 1} | options
    plan = rf.plan(rf.scan(root / "uneven"), split_shots=True, **options)
    shown, frames = shots_shown(plan)
    assert all(len(each) == 1 for each in shown)
    assert set().union(*shown) >= {1, 3, 4, 5}
    assert not {edge - side for edge in EDGES[1:-1] for side in (0, 1)} & set(frames.tolist())
    assert not crosses_cut(plan, np.arange(len(plan))).any()


def test_clips_that_cross_a_cut_are_told(root, no_decoding):
    plan = rf.plan(rf.scan(root / "film"), clips="sliding", clip_stride=3, fps=12, resolution=32, frames=9)
    batches = {int(batch["sample_id"]): batch["frame_indices"][0].numpy() for batch in rf.Loader(plan)}
    truth = [len(set(np.searchsorted(EDGES, batches[n], "right"))) > 1 for n in range(len(plan))]
    assert crosses_cut(plan, np.arange(len(plan))).tolist() == truth
    assert 0 < sum(truth) < len(plan)


def test_a_tables_times_bound_its_shots_and_are_no_copies(root, no_decoding, tmp_path):
    film = root / "film/film.mp4"
    (tmp_path / "a.csv").write_text(f"path,caption,start,end\n{film},a,0.5,3.25\n{film},b,0.5,1.5")
    plan = rf.plan(rf.scan(tmp_path / "a.csv"), clean=True, clips="whole", **SMALL)
    found = [(row["captions"], row["start_seconds"] * FPS) for row in plan.describe(range(len(plan)))]
    assert found == [(["a"], 8), (["a"], 38), (["b"], 8)]
    assert shots_shown(plan)[1].max() == 51


def test_clean_lists_all_that_it_leaves_out_and_yields_to_a_flag(root, no_decoding, capsys, tmp_path):
    flags = [root / "film", "--clean", "--frames", "9", "--resolution", "32"]
    result = run_json(capsys, "plan", *flags, "--save", tmp_path / "plan")
    assert result["num_samples"] == 2
    listed = {round(row["start_seconds"] * FPS): row["reason"] for row in result["skipped_clips"]}
    assert listed.keys() == {30, 68, 98}
    assert ["too short" in listed[30], "never changes" in listed[68], "black" in listed[98]] == [True] * 3
    assert run_json(capsys, "plan", tmp_path / "plan", "--split-shots") == result
    unsplit = run_json(capsys, "plan", *flags, "--no-split-shots", "--clips", "chunks")
    assert (unsplit["num_samples"], unsplit["cleaning"]["num_short_shots"]) == (7, 0)
    with pytest.raises(rf.NoSamplesError, match="None of its shots is long enough"):
        rf.plan(rf.scan(root / "film"), split_shots=True, frames=33)


def test_what_is_not_asked_for_is_not_measured_and_changes_nothing(tmp_path, no_decoding):
    save(tmp_path / "a.png", with_bars(texture(20)))
    catalog = rf.scan(tmp_path, where="width < 10 and motion > 1 or height > 10")
    off = dict.fromkeys(["clean", "split_shots", "crop_borders", "drop_duplicates"], False)
    plans = [rf.plan(catalog, holdout=0.5, **options) for options in ({}, off)]
    assert plans[0].fingerprint == plans[1].fingerprint
    assert rf.plan(catalog, split_shots=True).fingerprint == rf.plan(catalog).fingerprint


@pytest.mark.parametrize("options", [{}, {"crop_scale": (0.5, 1)}, {"num_views": 2}], ids=str)
def test_no_view_shows_a_border(root, no_decoding, options):
    catalog = rf.scan(root / "bars", masks=root / "masks")
    plan = rf.plan(catalog, crop_borders=True, height=32, width=32, frames=(1, 9))
    for batch in rf.Loader(plan, **options):
        assert batch["pixels"].float().mean(dim=(-1, -3)).min() > 50
        assert batch["loss_mask"].min() > 0.9
        assert batch["source_size"].tolist() == [[64, 96]]


def test_the_box_reaches_buckets_the_cache_and_only_its_own_keys(root, no_decoding, tmp_path):
    catalog = rf.scan(root / "bars", masks=root / "masks")
    assert {tuple(each[1:]) for each in rf.plan(catalog, crop_borders=True, frames=9).buckets} == {(64, 96)}
    seen = []

    def encode(**options):
        seen.clear()
        plan = rf.plan(catalog, height=32, width=48, frames=(1, 9), **options)
        plan.save(saved := tmp_path / f"plan{len(options)}")
        keep = lambda pixels: seen.append(len(pixels)) or {"seen": pixels}  # noqa: E731
        return rf.encode(
            rf.Plan.open(saved), tmp_path / "cache", encoder=keep, identity="a", decode_workers=1
        )

    whole, cropped = encode(), encode(crop_borders=True)
    assert sum(seen) == 2
    assert whole.fingerprint != cropped.fingerprint
    batches = contents(cropped)
    for key, picture in ((("still.png", None), texture(7)), (("barred.mp4", 0), shot(5, 1)[0])):
        expected = np.asarray(Image.fromarray(picture).resize((48, 32), Image.BICUBIC)).transpose(2, 0, 1)
        assert psnr(batches[key]["seen"][0, 0].numpy(), expected) > 28
        assert batches[key]["loss_mask"].min() > 0.9


def test_the_captioned_copy_is_kept_and_then_the_best(root, no_decoding):
    plan = rf.plan(rf.scan(root / "copies"), drop_duplicates=True, **SMALL)
    kept = [row["path"] for row in plan.describe(range(len(plan)))]
    assert kept == ["10-small.jpg", *(f"{seed}.png" for seed in range(11, 18))]
    assert "copy of 10-small.jpg" in reasons(plan.skipped)["10.png"]
    assert "copy of 11.png" in reasons(plan.skipped)["again.png"]
    # The captioned one is too small now, so it cannot stand for the other.
    large = rf.plan(rf.scan(root / "copies"), drop_duplicates=True, height=128, width=128)
    assert large.describe([0])[0]["path"] == "10.png"


def test_copies_that_are_kept_stay_on_one_side(root, no_decoding):
    def sides(**options):
        plan = rf.plan(rf.scan(root / "copies", exclude="again.png"), holdout=0.5, **SMALL | options)
        return plan.held_out.reshape(8, 2).sum(1).tolist()

    assert 1 in sides()
    assert set(sides(clean=True, drop_duplicates=False)) == {0, 2}


def test_scores_are_a_shots_or_a_files(root, no_decoding, tmp_path):
    def starts(plan):
        return [round(row["start_seconds"] * FPS) for row in plan.describe(range(len(plan)))]

    catalog = rf.scan(root / "film", columns="speed=motion")
    split, test = rf.plan(catalog, split_shots=True, **SMALL), "motion > 30 and width == 96"
    speeds = {int(batch["sample_id"]): float(batch["speed"]) for batch in rf.Loader(split)}
    # A pixel in each frame is a sixth of the width in a second.
    assert [speeds[n] for n in (0, 2, 3)] == pytest.approx([100 / 6, 0, 0], rel=0.25)
    assert speeds[1] > 2 * speeds[0]
    for filtered in (rf.scan(root / "film", where=test), catalog.filter(test), catalog.filter("speed > 30")):
        assert starts(rf.plan(filtered, split_shots=True, **SMALL)) == starts(split.filter(test)) == [38]
        with pytest.raises(rf.NoSamplesError, match="Left out by"):
            rf.plan(filtered, **SMALL)
    twice = catalog.filter("motion < 30").filter("brightness > 0.1")
    assert starts(rf.plan(twice, split_shots=True, **SMALL)) == [0, 68]
    assert len(rf.plan(rf.scan(root / "bars"), **SMALL).filter("motion > 1 and sharpness > 0")) == 2

    (tmp_path / "a.csv").write_text(f"path,motion\n{root}/film/film.mp4,777")
    own = rf.scan(tmp_path / "a.csv", where="motion == 777", columns="motion")
    assert len(rf.plan(own, split_shots=True, **SMALL).filter("motion == 777")) == 4


def test_a_users_score_is_a_column_and_is_remembered_only_by_name(root, no_decoding, tmp_path):
    calls = []

    def light(pixels):
        calls.append(len(pixels))
        return pixels.float().mean(dim=(1, 2, 3, 4))

    plan = rf.plan(rf.scan(root / "film"), split_shots=True, **SMALL)
    view = plan.filter("motion < 30").score("light", light, identity="light@1")
    scored = plan.score("light", light, identity="light@1")
    assert (calls, scored.fingerprint) == ([3, 1], plan.fingerprint)
    scored.save(tmp_path / "plan")
    for each, count in ((view, 2), (rf.Plan.open(tmp_path / "plan"), 3)):
        batches = list(rf.Loader(each.filter("light > 20")))
        assert len(batches) == count
        assert all(torch.allclose(batch["light"].float(), light(batch["pixels"])) for batch in batches)
    rescored = rf.Plan.open(tmp_path / "plan").score("again", light, identity="light@1").filter("again > 20")
    sent = pickle.loads(pickle.dumps(rescored))  # as to a DataLoader's worker
    assert sent.read_columns(np.arange(3)) == rescored.read_columns(np.arange(3))
    with pytest.raises(rf.SettingsError, match="one number for each clip"):
        plan.score("light", lambda pixels: pixels)
    with pytest.raises(rf.SettingsError, match="no column can have that name"):
        plan.score("pixels", light)


def test_results_go_by_content_and_outlast_damage_to_their_store(root, tmp_path, monkeypatch):
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "home"))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("film/film.mp4", "bars/barred.mp4", "bars/still.png"):
            tar.add(root / name, os.path.basename(name))
    asked, ask = [], measuring._ask
    monkeypatch.setattr(measuring, "_ask", lambda pool, files, _: asked.extend(files) or ask(pool, files))
    monkeypatch.setattr(remembering, "_LOSABLE_SECONDS", 0)
    catalog = rf.scan(tmp_path / "a.tar", scan_workers=1)
    fresh = rf.plan(catalog, clean=True, **SMALL)
    assert len(rf.plan(rf.scan(root / "film"), clean=True, **SMALL)) == 2
    assert (len(fresh), len(asked)) == (4, 3)
    next((tmp_path / "home").glob("measurements/*/rows/*")).write_bytes(b"damaged")
    assert rf.plan(catalog, clean=True, **SMALL).fingerprint == fresh.fingerprint
    assert len(asked) == 4


def test_a_file_that_fails_is_listed_and_a_slow_one_is_not(tmp_path, monkeypatch):
    write_video(tmp_path / "slow.mp4", frames=shot(30, 40), fps=FPS)
    for seed, name in enumerate(["crash", "changed", "gone"], 31):
        save(tmp_path / f"{name}.png", texture(seed))
    shutil.copy(tmp_path / "gone.png", tmp_path / "twin.png")
    catalog = rf.scan(tmp_path, scan_workers=1)
    vars(catalog)["settings"] = catalog.settings.replace(time_limit_seconds=1.2)
    save(tmp_path / "changed.png", texture(40))
    (tmp_path / "gone.png").unlink()
    monkeypatch.setattr(worker, "measure_files", raw_footage.measure_files)
    steps = []
    monkeypatch.setattr(measuring, "progress_bar", lambda *_: contextlib.nullcontext(steps.append))
    found = reasons(rf.plan(catalog, crop_borders=True, **SMALL).skipped)
    assert sum(steps) == 40 + 3 and max(steps) < 20  # The bar counts frames, and moves within a file.
    assert found.keys() == {"crash.png", "changed.png"}
    assert "crashed" in found["crash.png"]
    assert "changed after it was scanned" in found["changed.png"]


def test_a_shots_sound_ends_with_it(tmp_path):
    """The beep is on the third frame of the second shot, whose first is the margin."""
    write_flash_and_beep(tmp_path / "a.mp4", 18 / FPS, 2, FPS, frames=shot(50, 16) + shot(51, 16))
    options = {"frames": 24, "fps": FPS, "short": "pad", "audio_rate": 8000, "resolution": 32}
    batch = next(iter(rf.Loader(rf.plan(rf.scan(tmp_path), split_shots=True, **options), 2, shuffle=False)))
    assert batch["audio"][0].abs().max() < 0.05
    assert beep_seconds(batch["audio"][1].numpy(), 8000) == pytest.approx(1 / FPS, abs=0.01)


def test_a_cleaned_plan_that_was_stored_opens_and_needs_no_footage(no_decoding):
    """It is that of the folder of bars, with `clean`."""
    plan = rf.Plan.open(Path(__file__).parents[1] / "golden/plan-v4-clean")
    assert plan.boxes(range(3)).tolist() == [[0, 16, 96, 64], [0, 0, 96, 64], [0, 16, 96, 64]]
    assert [row["path"] for row in plan.filter("motion > 1").describe([0, 1])] == ["barred.mp4", "plain.mp4"]
    assert plan.fingerprint == rf.Plan.fingerprint.func(plan)

    # Such a plan holds its causes in these words alone, and is summed up from them.
    files = pa.chunked_array([["It is a copy of a, b.png, which `drop_duplicates` keeps.", "It is empty."]])
    clips = [
        "The picture never changes, so `clean` leaves it out.",
        "The shot is too short: it has 2 frames.",
    ]
    clips += ["The picture is black, so `clean` leaves it out."]
    counts = count_cleaned(
        dataclasses.replace(plan, reasons=files, skipped_clips=pa.table({"reason": clips}))
    )
    assert counts == {
        "num_short_shots": 1,
        "num_cropped": 2,
        "num_copies": 1,
        "num_black": 1,
        "num_frozen": 1,
    }
    assert kept_paths(files).to_pylist() == ["a, b.png", None]


def test_what_cannot_be_cleaned_is_refused(root, tmp_path):
    (tmp_path / "a.csv").write_text(f"path,width,height\n{root}/bars/still.png,96,96")
    with pytest.raises(rf.SettingsError, match="trust_table"):
        rf.plan(rf.scan(tmp_path / "a.csv", trust_table=True), clean=True)
    with pytest.raises(rf.SettingsError, match="sources cannot take `crop_borders`"):
        rf.plan(rf.scan(root / "bars", control=root / "masks"), MODEL, crop_borders=True)
