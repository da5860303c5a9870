"""The manual's tutorials run, its commands and links exist, and its reference is up to date."""

import importlib.util
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors import safe_open

import reelfeed as rf
from reelfeed import cli
from reelfeed.api import encode as encoding
from reelfeed.synthetic.footage import write_footage
from support import edits
from support.training import losses, metrics, stop_after

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
OUTSIDE_THE_SITE = [*ROOT.glob("*.md"), ROOT / "benchmarks" / "README.md"]
PAGES = sorted([*OUTSIDE_THE_SITE, *DOCS.glob("*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    """The arguments of each `reelfeed` command on a page."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if "reelfeed" in words:
            yield words[words.index("reelfeed") + 1 :]


@pytest.fixture
def footage(tmp_path, monkeypatch):
    """The tutorials send a reader who has no clips to the demo's."""
    monkeypatch.chdir(tmp_path)
    write_footage(Path("footage"))


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "scripts" / "reference.py"))


def sort_footage():
    """Into the tutorial's two folders, and `new` for ten of the videos."""
    media = sorted(path for path in Path("footage").iterdir() if path.suffix != ".txt")
    photos = [path for path in media if path.suffix in (".jpg", ".png", ".webp")]
    videos = [path for path in media if path not in photos]
    for folder, paths in {"photos": photos, "clips": videos[:-10], "new": videos[-10:]}.items():
        Path(folder).mkdir()
        for path in paths:
            for file in Path("footage").glob(f"{path.stem}.*"):
                shutil.copy(file, folder)
    return {f"clips/{path.name}" for path in videos[-10:]}


def test_the_lora_tutorial(footage, capsys, caplog, monkeypatch):
    page, new_clips = DOCS / "first-lora.md", sort_footage()
    text = page.read_text("utf-8")
    real_recipe, tiny_recipe = blocks(page, "yaml")
    real, tiny = (
        yaml.safe_load(real_recipe.replace("ComfyUI/models", "stand-ins")),
        yaml.safe_load(tiny_recipe),
    )
    sizes = {name: tiny[name] for name in tiny if re.match("datasets|steps|checkpoint_every|sample_", name)}
    assert tiny == real | sizes
    plan, dry_run, train, resume, sample = commands(page)

    for line in re.findall(r"`(model: .*?)`", text):  # Planning for a model to download needs no weights.
        Path("lora.yaml").write_text(line + "\n" + real_recipe.split("\n", 3)[3])
        assert cli.main(plan[: plan.index("--report")]) == 0
    capsys.readouterr()
    caplog.clear()

    module, folder = re.search(r"python -m (\S+) (\S+)", text).groups()
    monkeypatch.setattr(sys, "argv", [module, folder])
    runpy.run_path(importlib.util.find_spec(module).origin, run_name="__main__")
    Path("lora.yaml").write_text(tiny_recipe)
    assert cli.main(plan) == cli.main(dry_run) == 0
    for report in re.findall(r"`(report-.*?)`", text):
        assert "ohwx" in Path(report).read_text("utf-8")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        stop_after(patch, 2)
        cli.main(train)
    shutil.copytree("new", "clips", dirs_exist_ok=True)
    results, encode = [], encoding.encode_with_report
    monkeypatch.setattr(encoding, "encode_with_report", lambda *a: results.append(encode(*a)) or results[-1])
    assert cli.main(resume) == 0

    printed = "".join(capsys.readouterr()) + caplog.text
    assert "Warning" not in printed
    assert blocks(page, "text")[-1].removesuffix("...\n") in printed
    assert "fits a GPU of 24 GB" in printed
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < before
    assert [row["step"] for row in metrics(Path("run"))] == list(range(1, tiny["steps"] + 1))
    clips = rf.Cache("run/cache/dataset-clips")
    paths = [f"clips/{row['path']}" for row in clips.describe(range(len(clips)))]
    assert new_clips < set(paths)
    assert sum(report.latents_encoded for _, report in results) == sum(path in new_clips for path in paths)
    seen = pq.read_table("run/sample-losses.parquet").to_pydict()
    assert {path.partition("/")[0] for path in seen["path"]} == {"photos", "clips"}
    assert new_clips & set(seen["path"])
    assert all(caption.startswith("ohwx") for caption in seen["caption"])

    html = Path("run/index.html").read_text("utf-8")
    held_out = {row["step"]: row["holdout_loss"] for row in metrics(Path("run"))[2:] if "holdout_loss" in row}
    best = min(held_out, key=held_out.get)
    assert len(held_out) > 1
    assert f"Step {best} has the lowest held-out loss" in html
    assert [Path("run", video).is_file() for video in re.findall('<video src="(.*?)"', html)] == [True] * 3
    sample = [word.replace("000001500", f"{best:09}") for word in sample]
    files = [f"run/{link}" for link in re.findall('For ComfyUI: <a .*?href="(.*?)"', html)]
    assert files == [word for word in sample if word.startswith("run/")]
    assert cli.main(sample) == 0
    assert rf.probe("sample.mp4").num_frames == tiny["sample_frames"]
    for file in files:
        with safe_open(file, "np") as lora:
            assert "diffusion_model.blocks.0.self_attn.q.lora_down.weight" in set(lora.keys())
            assert lora.metadata()["modelspec.trigger_phrase"] == "ohwx"


def test_the_loader_tutorial(footage, capsys):
    exec("\n".join(blocks(DOCS / "own-loop.md", "python")), {})

    printed = capsys.readouterr().out
    step, batches = re.search(r"^step (\d+) (.*)", printed, re.MULTILINE).groups()
    shares = [json.loads(share) for share in re.findall(r"^rank \d (.*)", printed, re.MULTILINE)]
    assert step == "3"
    assert len(shares) == 2
    assert sorted(shares[0] + shares[1]) == sorted(json.loads(batches))
    assert Path("lora/pytorch_lora_weights.safetensors").is_file()


def test_the_objectives_of_the_training_page(footage):
    names = {"rf": rf, "torch": torch}
    exec("\n".join(blocks(DOCS / "training.md", "python")), names)

    options = {"steps": 2, "batch_size": 3, "eval_samples": 0, "image_dropout": 0.3} | edits.PLAN
    data = edits.write_edits(Path("edits").absolute())
    rf.train(data, edits.MODEL, "built-in", "edit-cache", **options)
    rf.train(data, edits.MODEL, "own", "edit-cache", objective=names["packed_error"], **options)
    assert losses(Path("own")) == pytest.approx(losses(Path("built-in")), rel=1e-5)


def test_the_contributors_examples(footage):
    format_source, family_source, field_source = blocks(ROOT / "CONTRIBUTING.md", "python")
    Path("more_formats").mkdir()
    Path("more_formats/notes.py").write_text(format_source)
    Path("footage/notes.ini").write_text(f"{(image := min(Path('footage').glob('*.jpg'))).name} = a cat\n")
    script = f"""
import reelfeed.datasets.formats
reelfeed.datasets.formats.__path__.append("more_formats")
{family_source}
{field_source}
from reelfeed.encoding.fields import FIELDS
FIELDS.append(FileBytes)
plan = rf.plan(rf.scan("footage"), "tiny:smooth-wan", resolution=32)
loader = rf.Loader(rf.encode(plan, "cache"))
[batch] = loader
print(plan.catalog.layout, loader.describe(batch)[0]["captions"], batch["file_bytes"].tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == f"notes ['a cat'] [[{image.stat().st_size}]]\n", done.stderr


def test_the_reference_is_up_to_date(reference):
    stored = {path.name: path.read_text("utf-8") for path in reference["FOLDER"].iterdir()}
    assert stored == reference["pages"](), "Run `make generated`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_commands_have_the_flags_shown(page, reference):
    for command, *words in commands(page):
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert flags <= {*reference["parser_of"](command)._option_string_actions}


def test_the_site_builds_with_no_broken_link(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    for page in OUTSIDE_THE_SITE:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            target = (page.parent / path).resolve()
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                built = tmp_path / target.relative_to(DOCS).with_suffix("") / "index.html"
                assert f'id="{anchor}"' in built.read_text("utf-8"), f"{page.name} links to #{anchor}"
