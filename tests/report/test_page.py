"""What the written page and its table hold."""

import base64
import io
import json
import re

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.report import listing, survey
from reelfeed.report.choosing import spread_samples
from support.catalogs import catalog_of, image, video
from support.media import frame_indices, write_image
from support.reports import ODD_NAME, report, words_of

RELEASED_COLUMNS = (
    "path status reason captions has_caption label kind width height has_audio muted seconds used_seconds "
    "num_samples repeats held_out crop_share scale duplicate_of border_share decode_error"
)


def card_of(written, name):
    """Its picture (3, H, W), the file that the viewer shows, and the crop in that."""
    card = next(card for card in written.read_text().split("<li class=")[1:] if f">{name}</p>" in card)
    whole, picture = (io.BytesIO(base64.b64decode(data)) for data in re.findall(r'base64,([^"]+)', card)[:2])
    crop = json.loads(re.search("data-view='(.*?)'", card)[1])["crop"]
    return np.asarray(Image.open(picture)).transpose(2, 0, 1), whole, crop


def table_of(written):
    return pq.read_table(written.with_suffix(".files.parquet"))


def test_pictures_are_the_planned_frames_and_crops(written):
    strip, movie, _ = card_of(written, "walk.mp4")
    assert frame_indices([strip[..., start : start + 96] for start in (0, 97, 194)]) == [0, 8, 16]
    with av.open(movie) as container:
        assert container.streams.video[0].average_rate == 16
        frames = [frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in container.decode(video=0)]
    assert frame_indices(frames) == list(range(17))
    (red, green, _), whole, crop = card_of(written, "wide.png")
    assert green.min() > 150 > red.max()
    assert (Image.open(whole).size, crop) == ((288, 64), [0.3333, 0, 0.3333, 1])


def test_the_table_beside_the_page_has_every_file(plan, written):
    table = table_of(written)
    assert table.column_names == RELEASED_COLUMNS.split()
    assert table.schema.metadata == {b"reelfeed_report_version": b"1"}
    files = {row["path"]: row for row in table.to_pylist()}
    assert list(files) == plan.catalog.table["path"].to_pylist()
    assert "too short" in files["blink.mp4"]["reason"]
    assert files["walk.mp4"]["duplicate_of"] == "walk (copy).mp4"
    assert files["wide.png"]["crop_share"] == pytest.approx(2 / 3)
    assert [files[name]["border_share"] for name in ("barred.png", "moon.png", "blink.mp4")] == [
        0.25,
        0,
        None,
    ]
    assert files["walk.mp4"]["used_seconds"] == 17 / 16
    assert (files["vanishing.png"]["status"], bool(files["vanishing.png"]["decode_error"])) == ("ok", True)
    assert ODD_NAME in files


def test_findings_name_the_flag_that_acts_on_them(written):
    words = words_of(written)
    for finding, flag in {
        "1 clip Across a cut.": "--split-shots",
        "1 file Black borders.": "--crop-borders",
        "4 files Copies.": "--drop-duplicates",
        "1 clip Black.": "--clean",
        "1 clip Frozen.": "--clean",
    }.items():
        assert re.search(r"--[a-z-]+", words.split(finding)[1])[0] == flag
    assert "To stay quick" not in words


def test_a_file_that_fails_to_decode_is_not_counted_as_used(written):
    words = words_of(written)
    assert "Files used12 2 skipped, 1 failed" in words
    assert (
        re.search(r'class="failed">Failed</b>.*?class="path">(.*?)<', written.read_text(), re.S)[1]
        == "vanishing.png"
    )


def test_a_clean_plan_shows_what_cleaning_did(written, plan_of, tmp_path):
    cleaned = report(plan_of(clean=True), tmp_path / "r.html")
    words = words_of(cleaned)
    assert re.search("None found: across a cut, copies, black borders, black, frozen", words)
    assert re.search(r"The one to keep walk\.mp4 [^K]*Keep Left out walk \(copy\)\.mp4", words)
    assert re.search(r"Left out night\.mp4\S* ?0\.0\u20131\.1&nbsp;s The picture is black", words)
    picture, _, crop = card_of(cleaned, "barred.png")
    assert picture.max(axis=0).min() > 30
    assert crop == [0.125, 0.125, 0.75, 0.75]


def test_only_a_stated_selection_is_measured(plan, written, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MAX_FILES", 3)
    monkeypatch.setattr("reelfeed.report.choosing.MAX_PREVIEWS", 0)
    partial = report(plan, tmp_path / "r.html")
    assert "the report measured 3 of the 13 files" in words_of(partial)
    assert re.search(r"The one to keep walk\.mp4", words_of(partial))  # Equal bytes need no measuring.


@pytest.mark.parametrize(("minutes", "num_measured"), [([4] * 10, 3), ([60, 30, 90], 1), ([0.01] * 600, 500)])
def test_the_selection_is_bounded_by_footage_and_holds_a_video(minutes, num_measured):
    plan = rf.plan(catalog_of(*(video(round(1500 * each), 25, 1280, 720) for each in minutes)), frames=5)
    rows = plan.clips.row[spread_samples(plan)]
    chosen = rows[survey._are_affordable(plan, rows)]
    assert [minutes[row] for row in chosen] == [min(minutes)] * num_measured


def test_a_report_is_never_written_into_the_data(plan):
    with pytest.raises(rf.ReelfeedError, match="inside the data folder"):
        report(plan, f"{plan.catalog.data}/report.html")


def test_a_page_that_would_be_too_large_lists_a_sample_with_every_status(imagined, tmp_path, monkeypatch):
    files = [image(64, 64, captions=['"' * 5000] * 5) for _ in range(500)]
    plan = rf.plan(catalog_of(*files, image(9, 9, path="rare.png", reason="Rare.")))
    monkeypatch.setattr(listing, "CONTENT_BYTES", 2_000_000)
    html = report(plan, tmp_path / "r.html").read_text()
    assert 500_000 < len(html) < 1_000_000
    assert '<p class="path">rare.png</p>' in html
    assert "of 501 files" in html
    assert "… (5,000 characters in all)" in html
    assert len(table_of(tmp_path / "r.html")) == 501


def test_an_editing_plan_shows_its_sources_as_used(tmp_path):
    write_image(tmp_path / "after/a.png", 64, 64)
    write_image(tmp_path / "before/a.png", 64, 64, tint=1)
    catalog = rf.scan(tmp_path / "after", control=tmp_path / "before", scan_workers=1)
    html = report(rf.plan(catalog, "tiny:wan2.1-t2v", resolution=64), tmp_path / "r.html").read_text()
    assert f"from {tmp_path}/before/a.png" in html
    assert set(re.findall("data-target='(.*?)'", html)) == {'["a.png",null,null]'}
    assert table_of(tmp_path / "r.html")["num_samples"].to_pylist() == [1, 1]


def test_there_is_a_page_when_every_file_is_skipped(written, tmp_path, capsys):
    write_image(tmp_path / "data/tiny.png", 16, 16)
    flags = ["--height=512", "--width=512", f"--report={tmp_path}/r.html"]
    assert main(["plan", str(tmp_path / "data"), *flags]) != 0
    assert "r.html" in "".join(capsys.readouterr())
    assert re.search(
        r"Every file is skipped 1 file Skipped tiny\.png: .*--upscale", words_of(tmp_path / "r.html")
    )
    assert table_of(tmp_path / "r.html").schema.equals(table_of(written).schema, check_metadata=True)
