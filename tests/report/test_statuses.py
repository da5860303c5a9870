import functools

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.cli.printing import as_flags
from reelfeed.report.choosing import MAX_PREVIEWS, choose_samples, spread_samples
from reelfeed.report.findings import MAX_CAUSES, find_causes
from reelfeed.report.losses import describe_losses
from reelfeed.report.statuses import file_statuses
from reelfeed.report.templates import load_templates
from support.catalogs import catalog_of, image, video
from support.reports import report, words_of


def statuses_of(*files, **options):
    return file_statuses(rf.plan(catalog_of(*files), **options))


@pytest.mark.parametrize(
    ("options", "used_seconds"),
    [
        ({"clips": "head"}, [2, 2]),
        ({"clips": "chunks"}, [6, 2]),
        ({"clips": "sliding", "clip_stride": 5}, [7, 3]),
        ({"clips": "even", "clips_per_video": 2}, [4, 3]),
        ({"clips": "random"}, [7, 3]),
    ],
)
def test_time_in_several_clips_counts_once(options, used_seconds):
    files = video(70, 10), video(100, 10, start_seconds=4, end_seconds=7), image(64, 64), video(5, 10)
    statuses = statuses_of(*files, fps=10, frames=20, **options)
    assert statuses["seconds"].to_pylist() == [7, 3, None, 0.5]
    assert statuses["used_seconds"].to_pylist() == [*map(pytest.approx, used_seconds), None, 0]
    assert statuses["status"].to_pylist() == ["ok", "ok", "ok", "skipped"]


def test_cropping_and_scaling():
    statuses = statuses_of(image(256, 128), image(32, 32), height=64, width=64, upscale=True)
    assert (statuses["crop_share"].to_pylist(), statuses["scale"].to_pylist()) == ([0.5, 0], [0.5, 2])


def test_only_the_same_part_of_the_same_bytes_is_a_duplicate():
    same = {"content_hash": b"x" * 16}
    files = [
        video(99, path="skipped", reason="Left out.", **same),
        video(99, path="first", **same),
        video(99),
    ]
    files += [video(99, **same), video(99, start_seconds=1, **same), video(99, **same)]
    assert statuses_of(*files)["duplicate_of"].to_pylist() == [None, None, None, "first", None, "first"]


def test_reasons_that_differ_in_particulars_are_one_cause():
    missing = [
        image(9, 9, reason=f"t.csv, line {n}: there is no file '{name}'.") for n, name in enumerate("abc")
    ]
    causes = find_causes(statuses_of(video(2), *missing, video(3), video(99)))
    assert [(cause.title, cause.count) for cause in causes] == [("1", 3), ("0", 2)]


def test_previews_reach_rare_buckets_and_files():
    files = [video(16 * 2000), *[image(512, 512)] * 300, image(256, 512)]
    plan = rf.plan(catalog_of(*files), clips="chunks")
    is_notable = np.arange(len(plan)) == 77
    chosen = choose_samples(spread_samples(plan), [is_notable], np.ones(len(plan), bool))
    assert len(set(chosen)) == MAX_PREVIEWS
    assert set(plan.clips.row[chosen]) == set(range(len(files)))
    assert (chosen[0], set(plan.bucket_ids[chosen[1:4]])) == (77, {0, 1, 2})


def test_every_cause_is_counted(imagined, tmp_path):
    encodings = [f"{name}.txt, line 1: byte 0x{byte} is not utf-8 text." for name, byte in ("aE", "bF", "cA")]
    reasons = [*encodings, *(f"It is {'very ' * number}odd." for number in range(MAX_CAUSES + 2))]
    plan = rf.plan(catalog_of(video(99), *(image(9, 9, reason=reason) for reason in reasons)))
    assert [cause.count for cause in find_causes(file_statuses(plan))] == [3, *[1] * (MAX_CAUSES - 1), 3]
    words = words_of(report(plan, tmp_path / "r.html"))
    assert "more causes of skipping" in words
    assert "3 files Skipped for 3 further causes." in words


@pytest.mark.parametrize("clips", ["head", "middle"])
def test_chunks_are_advised_only_where_they_give_more(clips):
    for num_frames in (30, 39, 42):
        catalog = catalog_of(video(num_frames), image(64, 64))
        plan, chunks = (rf.plan(catalog, fps=16, frames=20, clips=each) for each in (clips, "chunks"))
        assert describe_losses(plan, file_statuses(plan))["num_with_room"] == len(chunks) - len(plan)


def test_options_in_advice_are_marked_up_as_the_caller_spells_them():
    flags = functools.partial(as_flags, is_option=bool)
    shown = [load_templates(spell).filters["advice"]("Pass `split` <b>") for spell in (str, flags)]
    assert shown == ["Pass <code>split</code> &lt;b&gt;", "Pass <code>--split</code> &lt;b&gt;"]
