"""The manual's tutorials run, its commands and links exist, and its reference is up to date."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors import safe_open

import reelfeed as rf
from reelfeed import cli
from reelfeed.synthetic.footage import write_footage
from support import edits
from support.training import losses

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


def test_the_lora_tutorial(footage, capsys, caplog):
    page = DOCS / "first-lora.md"
    real_recipe, tiny_recipe = blocks(page, "yaml")
    real, tiny = yaml.safe_load(real_recipe), yaml.safe_load(tiny_recipe)
    sizes = {"resolution", "frames", "steps", "sample_frames", "sample_height", "sample_width"}
    assert tiny == real | {"model": f"tiny:{real['model']}"} | {name: tiny[name] for name in sizes}

    Path("lora.yaml").write_text(real_recipe)
    assert cli.main(next(commands(page))) == 0  # Planning needs no weights.
    Path("lora.yaml").write_text(tiny_recipe)
    for command in commands(page):
        assert cli.main(command) == 0, command

    printed, errors = capsys.readouterr()
    assert "Warning" not in printed + errors + caplog.text
    assert blocks(page, "text")[-1].removesuffix("...\n") in printed
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < before
    assert "ohwx" in Path("report.html").read_text("utf-8")
    assert rf.probe("sample.mp4").num_frames == tiny["sample_frames"]
    with safe_open(re.search(r"Copy `(run/.*?)`", page.read_text("utf-8"))[1], "np") as lora:
        assert "diffusion_model.blocks.0.self_attn.q.lora_down.weight" in set(lora.keys())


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
