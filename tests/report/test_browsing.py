"""Finding things on the page, in a browser."""

import dataclasses
import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import reelfeed as rf
from support.catalogs import catalog_of, image
from support.reports import MARKUP, choose, click, press, report, shown, text_of, wait_for

FITS = "[document.documentElement, viewer].every(each => each.scrollWidth <= each.clientWidth)"


def test_the_page_stands_alone_and_keeps_text_as_text(browser, written, plan):
    browser.open(written)
    sizes = browser.evaluate(
        "Promise.all([...document.querySelectorAll('img[src]')]"
        ".map(img => (img.loading = 'eager', img.decode().then(() => img.naturalWidth))))"
    )
    assert len(sizes) == len(plan) - 1 + 4  # One file has vanished, and there are two pairs of copies.
    assert all(sizes)
    assert MARKUP in browser.evaluate("[...document.querySelectorAll('.caption')].map(p => p.textContent)")
    assert sorted(shown(browser, "#files")) == sorted(plan.catalog.table["path"].to_pylist())
    totals = browser.evaluate("[...document.querySelectorAll('dt')].map(dt => dt.textContent)")
    assert {"Steps per epoch", "Cache size", "Idle share"} < set(totals)
    assert text_of(browser, ".histogram").split()[-1] == "50\u2013100"
    style = "getComputedStyle(document.querySelector('.findings strong')).textDecorationLine"
    assert browser.evaluate(style) == "underline"
    urls = [event["request"]["url"] for event in browser.happened("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [written.as_uri()]
    assert not browser.happened("Runtime.exceptionThrown") + browser.happened("Log.entryAdded")


def test_searching_and_filtering(browser, written):
    browser.open(written)
    for words in ("CRÈME walk", "creme"):
        browser.type("input", words)
        assert shown(browser, "#files") == shown(browser, "#clips") == ["walk.mp4"]
    for words in ("too short", "an eyelid"):
        browser.type("input", words)
        assert (shown(browser, "#files"), shown(browser, "#clips")) == (["blink.mp4"], [])
    expected = {"upscaled": "small.png", "bordered": "barred.png", "cropped": "wide.png"}
    for tag, name in (expected | {"cut": "film.mp4", "black": "night.mp4", "frozen": "stuck.mp4"}).items():
        click(browser, f"[href='#show={tag}']")
        assert shown(browser, "#files") == shown(browser, "#clips") == [name], tag
    click(browser, "[href='#show=duplicated']")
    assert shown(browser, "#copies") == ["large.png", "shrunk.jpg", "walk.mp4", "walk (copy).mp4"]


def test_back_undoes_a_filter_and_the_menu_agrees_with_the_list(browser, written):
    def state():
        return browser.evaluate("document.querySelector('[name=show]').value"), len(shown(browser, "#files"))

    browser.open(written)
    everything = state()
    click(browser, "[href='#show=bordered']")
    browser.open(written.parent)
    for expected in (("bordered", 1), everything):
        browser.evaluate("history.back()")
        wait_for(lambda: browser.evaluate("document.body?.className") == "ready" and state() == expected)  # noqa: B023


def test_a_clip_opens_large_and_moving_with_its_crop_outlined(browser, written):
    def box(selector):
        return browser.evaluate(f"viewer.querySelector('{selector}').getBoundingClientRect().toJSON()")

    browser.open(written)
    browser.type("input", "wide")
    click(browser, "#clips .open")
    picture, outline = box("img"), box(".outline")
    assert picture["width"] > 800
    assert [outline["x"] - picture["x"], outline["width"]] == pytest.approx([picture["width"] / 3] * 2, abs=1)
    press(browser, "Escape")

    browser.type("input", "film")
    paths = "[...document.querySelectorAll('#files li:not([hidden]) path')].map(path => path.getBBox().x)"
    # The shots, the clips that lie within one, and the clip that does not.
    assert browser.evaluate(paths) == pytest.approx([0, 1000 * 25 / 51, 0, 1000 * 17 / 51], abs=0.1)
    click(browser, "#clips .open")
    wait_for(lambda: browser.evaluate("viewer.querySelector('video').currentTime") > 0)
    press(browser, "ArrowRight")
    assert "1.1\u20132.1\xa0s Across a cut" in text_of(browser, "#viewer")
    assert browser.evaluate("viewer.querySelector('.here').getBBox().x") == pytest.approx(333, abs=1)
    browser.evaluate(
        "{ const line = viewer.querySelector('.timeline'), clientX = line.getBoundingClientRect().right - 5;"
        "line.dispatchEvent(new MouseEvent('click', {clientX, bubbles: true})) }"
    )
    assert text_of(browser, "#viewer .place") == "3 of 3"


def test_sorting_by_a_measured_score(browser, written):
    browser.open(written)
    choose(browser, "sort", "up:brightness")
    assert shown(browser, "#clips")[:2] == shown(browser, "#files")[:2] == ["night.mp4", "moon.png"]
    assert set(shown(browser, "#files")[-3:]) > {"blink.mp4", "vanishing.png"}


def test_long_lists_are_counted_ranked_sorted_and_paged(browser, imagined, tmp_path, monkeypatch):
    files = [image(64, 64, captions=[f"a cat, number 1{number}"]) for number in range(299)]
    catalog = catalog_of(
        *[file | {"has_caption": False} for file in files], image(64, 64, captions=["a cat"])
    )
    scores = pa.array([None, float("nan"), *range(-298, 0)], pa.float64())
    table = catalog.table.append_column("column:my score", scores)
    table = table.append_column("column:odd", pa.array([True, None] * 150)).append_column(
        "column:tag", table["path"]
    )
    catalog = dataclasses.replace(catalog, table=table)
    monkeypatch.setattr("reelfeed.report.choosing.MAX_LISTED_FILES", 60)
    browser.open(report(rf.plan(catalog), tmp_path / "r.html"))
    assert len(shown(browser, "#files")) == 50
    browser.evaluate("document.querySelector('#files .more').focus()")
    press(browser, "Enter")
    assert len(shown(browser, "#files")) == 60
    assert (
        browser.evaluate("document.activeElement.querySelector('.path').textContent")
        == shown(browser, "#files")[50]
    )

    click(browser, "[href='#show=uncaptioned']")
    assert text_of(browser, "#showing") == "Uncaptioned: 0 of 299 samples, 59 of 299 files. Show all"
    click(browser, "#showing a")
    browser.type("input", "A cat")
    assert shown(browser, "#files")[0] == "299"
    choose(browser, "sort", "up:my score")
    assert shown(browser, "#files")[:3] == ["2", "3", "4"]


def test_light_and_dark_at_the_width_of_a_phone(browser, written):
    levels = {}
    for scheme in ("light", "dark"):
        browser.open(written, 340, 600, scheme)
        assert browser.evaluate(FITS)
        levels[scheme] = np.asarray(Image.open(io.BytesIO(browser.screenshot())).convert("L")).mean()
    assert levels["light"] > 200 > 70 > levels["dark"]
    click(browser, "[href='#show=bordered']")
    assert text_of(browser, "#showing") == "Black borders: 1 file. Show all"
    assert 0 < browser.evaluate("showing.getBoundingClientRect().top") < 200
    click(browser, "#clips .open")
    assert browser.evaluate(FITS)
