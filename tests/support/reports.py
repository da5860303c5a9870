"""Writing reports, and using them in a browser as a person would."""

import re
import time

from reelfeed.cli.printing import as_flags
from reelfeed.report import write_report
from reelfeed.scheduling import ScheduleSettings, forecast

MARKUP = "</script><img src=x onerror='document.title=1'>{{ 7*7 }} --flag &amp;"
ODD_NAME = "=<b>\"x\" & 'y', é.png"
_KEY_CODES = {"Enter": 13, "Escape": 27, " ": 32, "Tab": 9, "ArrowRight": 39, "ArrowLeft": 37, "k": 75}


def report(plan, path, dataset=""):
    outlook = forecast(plan.workload(), ScheduleSettings(batch_size=2), 2)
    write_report(plan, path, outlook, lambda text: as_flags(text, is_option=str.isidentifier), dataset)
    return path


def words_of(path):
    """The page's text, without its markup."""
    body = re.sub(r"(?s)<(style|script).*?</\1>|<[^>]*>", "", path.read_text())
    return " ".join(body.split())


def shown(browser, section):
    return browser.evaluate(
        f"[...document.querySelectorAll('{section} :is(li, figure):not(:has(figure))')]"
        ".filter(item => item.offsetParent).map(item => item.querySelector('.path').textContent)"
    )


def text_of(browser, selector):
    return browser.evaluate(f"document.querySelector({selector!r}).innerText")


def click(browser, selector, name=None, place=0):
    """With `name`, within that file's entry of a list, or its `place`-th."""
    root = "document"
    if name:
        section, selector = selector.split(" ", 1)
        root = (
            f"[...document.querySelectorAll('{section} li')]"
            f".filter(item => item.querySelector('.path').textContent == {name!r})[{place}]"
        )
    browser.evaluate(f"{root}.querySelector({selector!r}).click()")


def choose(browser, menu, value):
    browser.evaluate(
        f"{{ const menu = document.querySelector('[name={menu}]'); menu.value = {value!r};"
        "menu.dispatchEvent(new Event('input', {bubbles: true})) }"
    )


def press(browser, *keys):
    for key in keys:
        text = {"Enter": "\r"}.get(key, key * (len(key) == 1))
        for kind in ("keyDown", "keyUp"):
            browser.send(
                "Input.dispatchKeyEvent", type=kind, key=key, text=text, windowsVirtualKeyCode=_KEY_CODES[key]
            )


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def download(browser, folder, name="edits.csv"):
    folder.mkdir()
    browser.send("Page.setDownloadBehavior", behavior="allow", downloadPath=str(folder))
    click(browser, "[name=download]")
    wait_for((folder / name).exists)
    return folder / name
