import functools
import shutil

import numpy as np
import pytest
from PIL import Image

import reelfeed as rf
from support.browser import CHROMIUM, open_browser
from support.datasets import write
from support.media import write_video
from support.raw_footage import FPS, shot, texture, with_bars
from support.reports import MARKUP, ODD_NAME, report


def make_plan(data, scanning=None, **options):
    sizes = {"height": 64, "width": 96, "upscale": True, "frames": (1, 17), "clips": "chunks"}
    return rf.plan(rf.scan(data, scan_workers=1, **scanning or {}), "tiny:wan2.1-t2v", **sizes | options)


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    write_video(data / "walk.mp4", 17, 96, 64, fps=FPS)
    shutil.copy(data / "walk.mp4", data / "walk (copy).mp4")
    write_video(data / "blink.mp4", 3, fps=FPS)
    write_video(data / "film.mp4", frames=shot(1, 25) + shot(2, 26, 3), fps=FPS)
    write_video(data / "stuck.mp4", frames=shot(3, 17, 0), fps=FPS)
    write_video(data / "night.mp4", frames=np.zeros((17, 64, 96, 3), np.uint8), fps=FPS)
    wide = np.full((64, 288, 3), (200, 0, 0), np.uint8)
    wide[:, 96:192] = (0, 200, 0)
    y, x = np.mgrid[-32:32, -48:48]
    stills = {ODD_NAME: texture(4), "small.png": texture(5, 48, 32), "vanishing.png": texture(6)}
    stills |= {"wide.png": wide, "barred.png": with_bars(texture(7, 96, 48), 8)}
    stills |= {"moon.png": texture(8) * (x**2 + y**2 < 20**2)[..., None]}
    stills |= {"large.png": texture(9, 192, 128)}
    for name, pixels in stills.items():
        Image.fromarray(pixels).save(data / name)
    Image.open(data / "large.png").resize((96, 64)).save(data / "shrunk.jpg")
    names = ("film", "stuck", "night", "vanishing", "wide", "barred", "moon", "large", "shrunk")
    captions = {f"{name}.txt": name for name in names} | {ODD_NAME[:-3] + "txt": MARKUP}
    write(data, captions | {"walk.txt": "a crème walk", "blink.txt": "an eyelid", "w" * 200 + ".pdf": ""})
    return data


@pytest.fixture(scope="session")
def plan(footage):
    planned = make_plan(footage)
    (footage / "vanishing.png").unlink()
    (footage / "vanishing.txt").unlink()
    return planned


@pytest.fixture(scope="session")
def plan_of(footage, plan):
    return functools.partial(make_plan, footage)


@pytest.fixture(scope="session")
def written(plan, tmp_path_factory):
    return report(plan, tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH, so the page is not tested in a browser")
    with open_browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def imagined(monkeypatch):
    """For catalogs of files that do not exist."""
    monkeypatch.setattr("reelfeed.report.choosing.MAX_PREVIEWS", 0)
    monkeypatch.setattr("reelfeed.report.survey.why_unmeasurable", lambda *_: "They are imagined.")
