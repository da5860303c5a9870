import base64
import io
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import reelfeed as rf
from reelfeed.report import page, write_report
from reelfeed.scheduling import ScheduleSettings, forecast
from support.browser import CHROMIUM, open_browser
from support.catalogs import catalog_of, image
from support.datasets import write
from support.media import frame_indices, write_image, write_video

MARKUP = "</script><img src=x onerror='document.title=1'>{{ 7*7 }} --flag &amp;"
ODD_NAME = '<b>"x" & y.png'


def report(plan, path):
    write_report(plan, path, forecast(plan.workload(), ScheduleSettings(batch_size=2), 2))
    return path


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    write_video(data / "walk.mp4", 40, 128, 96, fps=16)
    write_video(data / "blink.mp4", 3, fps=16)
    shutil.copy(write_image(data / ODD_NAME, 128, 96), data / "copy.png")
    write_image(data / "small.png", 32, 24)
    write_image(data / "vanishing.png", 128, 96, tint=1)
    wide = np.zeros((96, 256, 3), np.uint8)
    wide[12:84] = (200, 0, 0)
    wide[12:84, 64:192] = (0, 200, 0)
    Image.fromarray(wide).save(data / "wide.png")
    captions = {f"{name}.txt": name for name in ("copy", "wide", "vanishing")}
    write(
        data, captions | {"walk.txt": "a crème walk", ODD_NAME[:-3] + "txt": MARKUP, "w" * 200 + ".pdf": ""}
    )
    options = {"height": 96, "width": 128, "upscale": True, "frames": (1, 17), "clips": "middle"}
    planned = rf.plan(rf.scan(data, scan_workers=1), "tiny:wan2.1-t2v", **options)
    (data / "vanishing.png").unlink()
    return planned


@pytest.fixture(scope="module")
def written(plan, tmp_path_factory):
    return report(plan, tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH, so the page is not tested in a browser")
    with open_browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def picture_of(written, name):
    card = next(card for card in written.read_text().split("<li data-tags") if f">{name}</p>" in card)
    data = base64.b64decode(re.search(r'class="crop" src="data:image/jpeg;base64,([^"]+)', card)[1])
    return np.asarray(Image.open(io.BytesIO(data))).transpose(2, 0, 1)


def test_pictures_are_the_planned_frames_and_crops(written):
    strip = picture_of(written, "walk.mp4")
    assert frame_indices([strip[..., start : start + 128] for start in range(0, strip.shape[2], 130)]) == [
        11,
        16,
        22,
        27,
    ]
    red, green, _ = picture_of(written, "wide.png")[:, 20:76]
    assert green.min() > 150 > red.max()


def test_the_table_beside_the_page_has_every_file(plan, written):
    files = {row["path"]: row for row in pq.read_table(written.with_name("report.files.parquet")).to_pylist()}
    assert list(files) == plan.catalog.table["path"].to_pylist()
    assert "too short" in files["blink.mp4"]["reason"]
    assert files["copy.png"]["duplicate_of"] == ODD_NAME
    assert (files["wide.png"]["crop_share"], files["wide.png"]["border_share"]) == (
        0.5,
        pytest.approx(0.25, abs=0.05),
    )
    assert files["walk.mp4"]["used_seconds"] == 17 / 16
    assert files["vanishing.png"]["decode_error"]


def test_a_report_is_never_written_into_the_data(plan):
    with pytest.raises(rf.ReelfeedError, match="inside the data folder"):
        report(plan, f"{plan.catalog.data}/report.html")


def test_a_page_that_would_be_too_large_lists_a_sample_with_every_status(tmp_path, monkeypatch):
    files = [image(64, 64, captions=['"' * 5000] * 5, location=str(tmp_path / "a.png")) for _ in range(2000)]
    write_image(tmp_path / "a.png", 64, 64)
    plan = rf.plan(catalog_of(*files, image(9, 9, path="rare.png", reason="Rare.")))
    monkeypatch.setattr("reelfeed.report.previews.MAX_PREVIEWS", 20)
    monkeypatch.setattr(page, "PREVIEW_BYTES", 100_000)
    html = report(plan, tmp_path / "r.html").read_bytes()
    assert page.LISTING_BYTES * 0.9 < len(html) < page.LISTING_BYTES + 200_000
    assert b'<p class="path">rare.png</p>' in html
    assert b"of 2,001 files" in html
    assert len(pq.read_table(tmp_path / "r.files.parquet")) == 2001


def test_an_editing_plan_shows_its_sources_as_used(tmp_path):
    write_image(tmp_path / "after/a.png", 64, 64)
    write_image(tmp_path / "before/a.png", 64, 64, tint=1)
    catalog = rf.scan(tmp_path / "after", control=tmp_path / "before", scan_workers=1)
    html = report(rf.plan(catalog, "tiny:wan2.1-t2v", resolution=64), tmp_path / "r.html").read_text()
    assert f"from {tmp_path}/before/a.png" in html
    assert pq.read_table(tmp_path / "r.files.parquet")["num_samples"].to_pylist() == [1, 1]


def shown(browser, section):
    return browser.evaluate(
        f"[...document.querySelectorAll('{section} li')].filter(item => item.offsetParent)"
        ".map(item => item.querySelector('.path').textContent)"
    )


def test_the_page_stands_alone_and_keeps_text_as_text(browser, written, plan):
    browser.open(written)
    sizes = browser.evaluate(
        "Promise.all([...document.images]"
        ".map(img => (img.loading = 'eager', img.decode().then(() => img.naturalWidth))))"
    )
    assert len(sizes) == 2 * (len(plan) - 1)
    assert all(sizes)
    assert MARKUP in browser.evaluate("[...document.querySelectorAll('.caption')].map(p => p.textContent)")
    assert sorted(shown(browser, "#files")) == sorted(plan.catalog.table["path"].to_pylist())
    totals = browser.evaluate("[...document.querySelectorAll('dt')].map(dt => dt.textContent)")
    assert {"Steps per epoch", "Cache size", "Idle share"} < set(totals)
    urls = [event["request"]["url"] for event in browser.happened("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [written.as_uri()]
    assert not browser.happened("Runtime.exceptionThrown") + browser.happened("Log.entryAdded")


def test_searching_and_filtering(browser, written):
    browser.open(written)
    browser.type("input", "CRÈME walk")
    assert shown(browser, "#files") == shown(browser, "#crops") == ["walk.mp4"]
    browser.type("input", "too short")
    assert (shown(browser, "#files"), shown(browser, "#crops")) == (["blink.mp4"], [])
    expected = {"uncaptioned": "small.png", "upscaled": "small.png", "duplicated": "copy.png"}
    expected |= {"bordered": "wide.png", "cropped": "wide.png", "undecodable": "vanishing.png"}
    for tag, name in expected.items():
        browser.evaluate(f"document.querySelector('[data-show={tag}]').click()")
        assert shown(browser, "#files") == [name], tag


def test_long_lists_come_a_page_at_a_time(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("reelfeed.report.previews.MAX_PREVIEWS", 0)
    browser.open(report(rf.plan(catalog_of(*[image(64, 64)] * 60)), tmp_path / "r.html"))
    assert len(shown(browser, "#files")) == 50
    browser.evaluate("document.querySelector('#files .more').click()")
    assert len(shown(browser, "#files")) == 60


def test_light_and_dark_at_the_width_of_a_phone(browser, written):
    levels = {}
    for scheme in ("light", "dark"):
        browser.open(written, 340, 600, scheme)
        assert browser.evaluate(
            "document.documentElement.scrollWidth <= document.documentElement.clientWidth"
        )
        levels[scheme] = np.asarray(Image.open(io.BytesIO(browser.screenshot())).convert("L")).mean()
    assert levels["light"] > 200 > 70 > levels["dark"]
