"""What `pip install .` gives, without the extra `train`."""

import os
import subprocess
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from support.footage import write_folder

ROOT = Path(__file__).parents[2]
PROGRAM = """
import importlib.util, sys
import reelfeed as rf
from reelfeed.cli import main
from reelfeed.compat.bernini import bernini_process_sample
from reelfeed.compat.nemo import build_video_multiresolution_dataloader
from reelfeed.compat.veomni import build_dummy_dataset
from reelfeed.compat.vjepa2 import init_data

assert importlib.util.find_spec("diffusers") is None
plan = rf.plan(rf.scan("data"), height=32, width=32, frames=(1, 5))
cache = rf.encode(plan, "cache", encoder=lambda pixels: {"sum": pixels.flatten(1).sum(1)}, identity="sum")
assert len(list(rf.Loader(cache))) == len(list(rf.Loader(plan))) == 2
assert main(["plan", "data", "--model", "wan2.1-t2v", "--resolution", "32", "--report", "report.html"]) == 0
assert main(["train", "data", "--model", "tiny:wan2.1-t2v", "--output", "run"]) == 1
try:
    rf.train
except ModuleNotFoundError as error:
    print(error)
"""


def required_packages():
    """The project's dependencies and all of theirs, each with the extras that are asked of it."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    waiting, found = list(map(Requirement, listed)), {}
    for wanted in waiting:
        if (key := (wanted.name, *sorted(wanted.extras))) not in found:
            found[key] = metadata.distribution(wanted.name)
            waiting += [
                each
                for each in map(Requirement, found[key].requires or [])
                if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ["", *wanted.extras])
            ]
    return found.values()


def test_loading_needs_no_extra_and_training_names_its_own(tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    installed = Path(sysconfig.get_path("purelib"))
    names = {
        line.partition("/")[0].partition(",")[0]
        for package in [*required_packages(), metadata.distribution("reelfeed")]
        for line in package.read_text("RECORD").splitlines()
    }
    for name in names - {".."}:
        (site / name).symlink_to(installed / name)
    write_folder(tmp_path / "data", 1, 1)
    done = subprocess.run(
        [home / "bin/python", "-c", PROGRAM],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "extra `train`" in done.stderr
    assert "reelfeed.train needs" in done.stdout
