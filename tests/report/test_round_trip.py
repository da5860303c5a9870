"""Editing on the page, in a browser, and planning with the table that it gives."""

import csv
import dataclasses

import pytest

import reelfeed as rf
from reelfeed.datasets.edits import guard, read_edits
from reelfeed.report.edits import describe_table
from support.catalogs import catalog_of, video
from support.reports import MARKUP, ODD_NAME, choose, click, download, press, report, shown, text_of

CAPTION = f'=1+1, "café"; 🪁\n{MARKUP}'


@pytest.fixture
def browser(browser):
    yield browser
    browser.evaluate("localStorage.clear()")


def captions_of(plan):
    clips = plan.describe(range(len(plan)))
    return {(clip["path"], clip["start_seconds"]): clip["captions"][0] for clip in clips}


def rows_of(table):
    with table.open(encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def edit_caption(browser, name, text, place=0):
    click(browser, "#clips .edit", name, place)
    before = browser.evaluate("document.activeElement.value")
    browser.type("textarea", text)
    press(browser, "Escape")
    return before


def test_edits_survive_a_reload_change_the_plan_and_can_be_taken_back(browser, written, plan_of, tmp_path):
    browser.open(written)
    click(browser, "#clips input", "film.mp4", 1)
    click(browser, "#files input", "walk (copy).mp4")
    assert edit_caption(browser, "film.mp4", CAPTION, 2) == "film"
    assert edit_caption(browser, ODD_NAME, "1984") == MARKUP
    click(browser, "#clips input", "moon.png")
    click(browser, "#files input", "moon.png")  # It is the same tick.

    browser.open(written)
    assert text_of(browser, "#changes b") == "4 edits."
    choose(browser, "show", "changed")
    assert shown(browser, "#clips") == ["film.mp4", "film.mp4", ODD_NAME]
    assert text_of(browser, "#clips .caption.edited") == CAPTION
    first = download(browser, tmp_path / "first")
    assert first.read_bytes().startswith(
        b"\xef\xbb\xbfpath,start,end,caption,keep,version\r\nfilm.mp4,1.0625,2.1250,,no,1\r\n"
    )
    before, edited = plan_of(), plan_of({"edits": first})
    expected = captions_of(before) | {("film.mp4", 2.125): CAPTION, (ODD_NAME, None): "1984"}
    gone = {key: expected.pop(key) for key in [("film.mp4", 1.0625), ("walk (copy).mp4", 0)]}
    assert captions_of(edited) == expected
    assert edited.catalog.warnings == before.catalog.warnings

    # The next report starts afresh, and its table holds the rows of the first, with the user's own columns.
    own = [["My, Notes", "", "stars", "Stars"], [CAPTION, "x", "-1", "007"], *[["", "", "a b", "0,5"]] * 3]
    rows = [[*cells[:2], *row, *cells[2:]] for row, cells in zip(rows_of(first), own, strict=True)]
    with first.open("w", encoding="utf-8") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    scanning = {"trigger": "ohwx", "caption_prefix": "A photo:"}
    browser.open(report(plan_of(scanning | {"edits": first}), tmp_path / "r.html", "dataset-b"))
    assert browser.evaluate("document.querySelector('#changes').hidden")
    click(browser, "#left-out input")
    click(browser, "#files input", "walk (copy).mp4")
    assert edit_caption(browser, ODD_NAME, "true") == "1984"
    click(browser, "#files input", "wide.png")
    assert "add edits: edits-dataset-b.csv to this dataset's entry" in text_of(browser, "#changes")
    second = download(browser, tmp_path / "second", "edits-dataset-b.csv")
    assert [row[6:] for row in rows_of(second)] == [own[0], [f"'{CAPTION}", *own[1][1:]], *own[2:], [""] * 4]
    del expected["wide.png", None]
    assert captions_of(plan_of({"edits": second})) == expected | gone | {(ODD_NAME, None): "true"}


def test_editing_by_keyboard(browser, written):
    browser.open(written, 390, 700)
    browser.type("input", "film")
    press(browser, "Tab", "Tab", "Tab", "Tab", "Enter", "ArrowRight", "k", "Escape")
    ticks = "[...document.querySelectorAll('#clips li:not([hidden]) input')].map(box => box.checked)"
    assert browser.evaluate(ticks) == [True, False, True]
    browser.evaluate("new Promise(requestAnimationFrame)")
    press(browser, "Tab", " ")  # The focus has followed to the second clip.
    assert browser.evaluate(ticks) == [True, True, True]
    assert browser.evaluate("document.querySelector('#changes').hidden")


def test_edits_made_before_the_store_opens_are_guarded_and_then_join_the_stored_ones(browser, written):
    browser.open(written)
    click(browser, "#files input", "wide.png")
    late = "indexedDB.databases = () => new Promise((done) => (window.answer = done))"
    browser.evaluate(f"{late}; window.slow = new Changes(); slow.set('[]', {{keep: false}})")
    assert browser.evaluate("[slow.size, slow.isStored]") == [1, False]
    browser.evaluate("answer(); slow.opened")
    stored = "JSON.parse(localStorage.getItem(table.key)).length"
    assert browser.evaluate(f"[slow.size, slow.isStored, {stored}]") == [2, True, 2]


def test_the_page_guards_text_as_the_reader_expects(browser, written):
    browser.open(written)
    for text in ("=a", "'=a", "''-1", "'tis", "@me", " a", "3/4", "1E5", "3 cats", "TRUE", "truly", "١٢"):
        assert browser.evaluate(f"textCell({text!r})") == guard(text)


def test_a_table_that_the_page_cannot_hold_is_not_replaced(browser, plan_of, tmp_path, monkeypatch):
    (tmp_path / "old.csv").write_text("path,caption\nmoon.png,the moon\n")
    plan = plan_of({"edits": tmp_path / "old.csv"})
    assert describe_table(plan)["rows"] == [["moon.png", None, None, "the moon", None]]
    monkeypatch.setattr("reelfeed.report.edits.MAX_TABLE_BYTES", 10)
    monkeypatch.setattr("reelfeed.report.page.draw_previews", lambda *_: ({}, {}))
    browser.open(report(plan, tmp_path / "r.html"))
    click(browser, "#files input", "wide.png")
    assert "Add them to the end of that table" in text_of(browser, "#changes")
    more = download(browser, tmp_path / "new", "more-edits.csv")
    assert read_edits(str(more)).table["path"].to_pylist() == ["wide.png"]


def test_unsaved_edits_belong_to_one_dataset_and_plan():
    def key(data="imagined", frames=5, **file):
        catalog = dataclasses.replace(catalog_of(video(99, **file)), data=data)
        return describe_table(rf.plan(catalog, frames=frames))["key"]

    assert len({key(), key(), key("other"), key(content_hash=b"x" * 16), key(frames=9)}) == 4
