"""Sound from the scan, through the plan, to the batch."""

import dataclasses
import io
import json
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.planning import stored
from support.catalogs import catalog_of, video
from support.footage import run_json
from support.media import write_image, write_video
from support.released import GOLDEN
from support.s3 import running_s3
from support.sound import CONTAINERS, beep, beep_seconds, damage_sound, flash_index, write_flash_and_beep

SMALL = {"resolution": 32, "audio_rate": 16000}


@pytest.fixture(scope="module")
def containers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    for extension, codec in CONTAINERS:
        write_flash_and_beep(folder / f"{codec}.{extension}", codec=codec)
    return rf.scan(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write_flash_and_beep(folder / "loud.mp4", sound=beep(0, 2, 48000, 300, 2) / 5 + beep(1, 2, 48000))
    write_flash_and_beep(folder / "faster.mkv", fps=50)
    write_video(folder / "silent.mp4", 50)
    write_image(folder / "still.png")
    return folder


@pytest.fixture(scope="module")
def catalog(folder):
    return rf.scan(folder)


def samples(data, batch_size=8, **options):
    """Each sample's path, and its row of every key."""
    loader = rf.Loader(data, batch_size, **options)
    return [
        (about["path"], {key: value[row] for key, value in batch.items() if key in KEYS})
        for batch in loader
        for row, about in enumerate(loader.describe(batch))
    ]


KEYS = ("pixels", "audio", "has_audio", "frame_mask", "weight")


def assert_in_sync(sample, fps):
    assert sample["has_audio"]
    assert beep_seconds(sample["audio"]) == pytest.approx(flash_index(sample["pixels"]) / fps, abs=0.003)


@pytest.mark.parametrize(
    ("cutting", "loading"),
    [
        ({"frames": 32}, {}),
        ({"frames": 32, "clips": "random", "fps": 25}, {"decode_processes": 1}),
        ({"frames": 32, "clips": "random"}, {"pack": True}),
    ],
)
def test_the_flash_and_the_beep_meet_in_every_container(containers, cutting, loading):
    found = samples(rf.plan(containers, **SMALL, **cutting), **loading)
    assert len(found) == len(CONTAINERS)
    for _, sample in found:
        assert (sample["audio"].shape, sample["audio"].dtype) == ((2, 20480), torch.float32)
        assert_in_sync(sample, 25)


def test_a_clip_has_the_sound_of_its_own_times(folder, catalog):
    plan = rf.plan(catalog.filter("path == 'loud.mp4'"), frames=4, fps=10, clips="chunks", **SMALL)
    batch = next(iter(rf.Loader(plan, 5, shuffle=False)))
    for about, audio in zip(plan.describe(batch["sample_id"]), batch["audio"], strict=True):
        assert np.array_equal(audio, rf.read_audio(folder / "loud.mp4", about["start_seconds"], 0.4))


def test_files_without_sound_are_silent_and_flagged(catalog):
    found = dict(samples(rf.plan(catalog, frames=8, fps=5, **SMALL)))
    assert {
        path: (bool(each["has_audio"]), bool(each["audio"].any()), each["audio"].shape[1])
        for path, each in found.items()
    } == {
        "loud.mp4": (True, True, 25600),
        "faster.mkv": (True, True, 25600),
        "silent.mp4": (False, False, 25600),
        "still.png": (False, False, 3200),
    }


def test_without_the_option_no_sound_is_read(catalog, monkeypatch):
    monkeypatch.delattr(rf.media.Media, "read_sound")
    plans = [rf.plan(catalog, resolution=32, **options) for options in ({}, {"audio_rate": 0})]
    assert plans[0].fingerprint == plans[1].fingerprint != rf.plan(catalog, **SMALL).fingerprint
    assert not any({"audio", "has_audio"} & sample.keys() for plan in plans for _, sample in samples(plan))


def test_clips_of_other_rates_are_padded_to_the_longest(catalog):
    found = dict(samples(rf.plan(catalog, frames=50, clips="middle", stills_as_clips=True, **SMALL)))
    assert {each["audio"].shape for each in found.values()} == {(2, 32000)}
    assert_in_sync(found["loud.mp4"], 25)
    assert_in_sync(found["faster.mkv"], 50)
    assert not found["faster.mkv"]["audio"][:, 16000:].any() and not found["still.png"]["has_audio"]


def test_padding_after_a_cut_is_silent(folder, tmp_path):
    (table := tmp_path / "cuts.csv").write_text(f"path,caption,start,end\n{folder}/loud.mp4,a,0.6,1.4")
    [(_, sample)] = samples(rf.plan(rf.scan(table), frames=32, fps=25, short="pad", **SMALL))
    assert_in_sync(sample, 25)
    assert sample["frame_mask"].sum() == 20
    assert sample["audio"][:, 12700:12800].any() and not sample["audio"][:, 12800:].any()


def test_stacked_clips_each_have_their_sound(catalog):
    plan = rf.plan(catalog.filter("path == 'faster.mkv'"), frames=16, num_clips=2, **SMALL)
    [(_, sample)] = samples(plan, num_views=3)
    assert sample["audio"].shape == (2, 2, 5120) and sample["has_audio"].tolist() == [True, True]
    assert [beep_seconds(each) for each in sample["audio"]] == [None, pytest.approx(0, abs=0.003)]


def test_a_clip_that_the_track_does_not_reach_has_no_sound(tmp_path):
    write_flash_and_beep(tmp_path / "a.mkv", 1.6, sound_start_seconds=1.2)
    found = samples(rf.plan(rf.scan(tmp_path), frames=25, clips="chunks", **SMALL), shuffle=False)
    assert [bool(sample["has_audio"]) for _, sample in found] == [False, True]


@pytest.mark.parametrize("cutting", [{"clips": "whole"}, {"spacing": "vjepa2"}])
def test_a_change_of_speed_mutes_and_says_so(catalog, cutting, caplog):
    found = samples(rf.plan(catalog, **SMALL, **cutting))
    assert "2 of the 4 samples are muted" in caplog.text
    assert not any(sample["has_audio"] or sample["audio"].any() for _, sample in found)


def test_a_whole_video_at_its_own_speed_keeps_its_sound(catalog):
    found = dict(samples(rf.plan(catalog, frames=50, clips="whole", **SMALL)))
    assert_in_sync(found["loud.mp4"], 25)
    assert not found["faster.mkv"]["has_audio"]


def test_a_mix_needs_one_rate_and_may_have_silent_plans(catalog):
    loud = catalog.filter("path == 'loud.mp4'")
    plans = [rf.plan(loud, resolution=32, audio_rate=rate) for rate in (16000, None, 8000)]
    found = [sample for _, sample in samples(rf.mix(plans[:2]))]
    assert sorted((bool(each["has_audio"]), bool(each["audio"].any())) for each in found) == [
        (False, False),
        (True, True),
    ]
    with pytest.raises(rf.SettingsError, match="differ in `audio_rate`"):
        rf.Loader(rf.mix(plans))


def test_the_silence_of_a_plan_without_sound_lasts_as_long_as_its_clips(catalog):
    plans = [rf.plan(catalog, resolution=32, frames=4, fps=8, audio_rate=rate) for rate in (16000, None)]
    loader = rf.Loader(rf.mix([plan.filter("frames > 1") for plan in plans]), 1)
    assert [batch["audio"].shape[-1] for batch in loader] == [8000] * 6


def test_remote_files_and_members_of_tars(tmp_path, monkeypatch):
    clips = [write_flash_and_beep(tmp_path / "data" / name) for name in ("a.mp4", "b.mkv", "c.ts")]
    with tarfile.open(tmp_path / "data" / "shard.tar", "w") as tar:
        for clip in clips:
            tar.add(clip, clip.name)
            tar.addfile(tarfile.TarInfo(f"{clip.stem}.txt"), io.BytesIO())
    with running_s3() as s3:
        url = s3.upload(tmp_path / "data", "s3://sound")
        assert beep_seconds(rf.read_audio(f"{url}/b.mkv", 0.7)) == pytest.approx(0.3, abs=0.003)
        for tar, shuffle in ((tmp_path / "data" / "shard.tar", True), (f"{url}/shard.tar", "shards")):
            found = samples(rf.plan(rf.scan(tar, where="has_audio"), frames=32, **SMALL), shuffle=shuffle)
            assert len(found) == 3
            for _, sample in found:
                assert_in_sync(sample, 25)


def test_damaged_sound_fails_its_sample_and_only_in_plans_with_sound(tmp_path, caplog):
    write_flash_and_beep(tmp_path / "good.mp4")
    damage_sound(write_flash_and_beep(tmp_path / "bad.mp4"), 1.03)
    found = dict(samples(rf.plan(rf.scan(tmp_path), frames=32, **SMALL)))
    assert found.keys() == {"good.mp4", None} and "its sound does not decode" in caplog.text
    assert not (found[None]["weight"] or found[None]["has_audio"] or found[None]["audio"].any())
    verified = rf.scan(tmp_path, verify=True)
    [skipped] = rf.plan(verified, **SMALL).skipped.to_pylist()
    assert skipped["path"] == "bad.mp4" and "its sound does not decode" in skipped["reason"]
    assert len(rf.plan(verified, resolution=32)) == 2


def test_filters_know_which_files_have_sound(folder, catalog):
    assert rf.scan(folder, where="has_audio").skipped["path"].to_pylist() == ["silent.mp4", "still.png"]
    assert len(rf.plan(catalog, resolution=32).filter("not has_audio and frames > 1")) == 1


def test_a_trusted_table_finds_out_when_it_reads(folder, tmp_path):
    rows = "".join(f"{folder}/{name}.mp4,a,64,48,25,50\n" for name in ("loud", "silent"))
    (table := tmp_path / "table.csv").write_text("path,caption,width,height,fps,num_frames\n" + rows)
    found = samples(rf.plan(rf.scan(table, trust_table=True), **SMALL), shuffle=False)
    assert [bool(sample["has_audio"]) for _, sample in found] == [True, False]
    with pytest.raises(rf.SettingsError, match="not known which files have sound"):
        rf.scan(table, trust_table=True, where="has_audio")
    assert len(rf.scan(table, trust_table=True, verify=True, where="has_audio").skipped) == 1


def test_the_commands_and_the_report_show_sound(folder, tmp_path, capsys):
    files = run_json(capsys, "scan", folder)["files"]
    assert [file["path"] for file in files if file["has_audio"]] == ["faster.mkv", "loud.mp4"]
    flags = ["--resolution=32", "--audio-rate=16000", "--clips=whole", "--frames=50"]
    assert main(["plan", str(folder), *flags, f"--report={tmp_path}/report.html"]) == 0
    printed = capsys.readouterr().out
    assert "With sound: 2 of 3 videos." in printed
    assert "Sound at 16,000 Hz: 1 sample with it, 2 without, 1 muted because" in printed
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ("sound at 16,000 Hz", "<strong>Muted.", "<strong>No sound."))
    table = pq.read_table(tmp_path / "report.files.parquet").to_pydict()
    assert (table["has_audio"], table["muted"]) == ([True, True, False, False], [True, False, False, False])


def test_a_rate_that_cannot_be_honoured_is_refused(catalog, tmp_path, caplog):
    with pytest.raises(rf.SettingsError, match="has no sound"):
        rf.plan(catalog, "tiny:wan2.1-t2v", **SMALL)
    with pytest.raises(rf.SettingsError, match="at least 1,000"):
        rf.plan(catalog, audio_rate=16)
    with pytest.raises(rf.SettingsError, match="gets only pixels"):
        rf.encode(rf.plan(catalog, **SMALL), tmp_path, encoder=dict, identity="mine")
    rf.plan(catalog.filter("not has_audio"), **SMALL)
    assert "gives only silence" in caplog.text


def test_a_saved_plan_gives_the_same_sound(catalog, tmp_path):
    plan = rf.plan(catalog, clips="random", **SMALL)
    plan.save(tmp_path / "sound")
    rf.plan(catalog, resolution=32).save(tmp_path / "silent")
    for (_, first), (_, second) in zip(samples(plan), samples(rf.Plan.open(tmp_path / "sound")), strict=True):
        assert torch.equal(first["audio"], second["audio"])
    headers = (json.loads((tmp_path / name / stored.HEADER).read_text()) for name in ("sound", "silent"))
    assert [header["version"] for header in headers] == [3, 1]


def made_up_plan(**options):
    """With `audio_rate=16000`, the plan that tests/golden/plan-v3 holds."""
    files = [video(40, has_audio=True), video(90, has_audio=True), video(40, has_audio=False)]
    return rf.plan(catalog_of(*files), frames=40, clips="whole", **options)


def test_a_plan_of_version_3_opens():
    opened = rf.Plan.open(GOLDEN / "plan-v3")
    assert opened.fingerprint == made_up_plan(audio_rate=16000).fingerprint
    assert (opened.settings.audio_rate, opened.count_sounds()) == (16000, (1, 1))


def test_a_plan_from_before_sound_is_shown_and_can_be_saved_again(tmp_path, capsys):
    plan = made_up_plan()
    table = plan.catalog.table.drop_columns(["has_audio", "audio_error"])
    dataclasses.replace(plan, catalog=dataclasses.replace(plan.catalog, table=table)).save(tmp_path)
    plan.save(tmp_path)
    assert main(["plan", str(tmp_path)]) == 0 and "sound" not in capsys.readouterr().out.replace(
        str(tmp_path), ""
    )
    with pytest.raises(rf.SettingsError, match="not known which files have sound"):
        rf.Plan.open(tmp_path).filter("has_audio")


def test_a_model_with_sound_sets_the_rate(catalog):
    model = "tiny:ltx-2"
    assert rf.plan(catalog, model, frames=9, resolution=32).settings.audio_rate == 16000
    assert rf.plan(catalog, model, frames=9, resolution=32, audio_rate=0).count_sounds() == (0, 0)
    with pytest.raises(rf.SettingsError, match="at 16000 samples a second, not 48000"):
        rf.plan(catalog, model, audio_rate=48000)


def test_a_model_gets_no_sound_beside_frames_that_are_unevenly_spaced(tmp_path):
    write_flash_and_beep(tmp_path / "a.mkv", times=[*range(5), *range(20, 50)])
    plans = [
        rf.plan(rf.scan(tmp_path), "tiny:ltx-2", frames=33, resolution=32, **{pace: value})
        for pace, value in (("frame_step", 1), ("fps", 25))
    ]
    assert [bool(samples(plan)[0][1]["has_audio"]) for plan in plans] == [False, True]
