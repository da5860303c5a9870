"""What a run leaves to choose from: its LoRAs, its best step, its branches and its page."""

import hashlib
import json
import shutil
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import reelfeed as rf
from reelfeed.cli.main import main
from reelfeed.training import recording
from reelfeed.training.branches import Branch
from reelfeed.training.checkpoints import CheckpointWriter
from reelfeed.training.history import History
from reelfeed.training.outliers import Visits
from reelfeed.workers import Ranks
from support.browser import CHROMIUM, open_browser
from support.training import LORA_FILE, MODEL, losses, metrics, run, stop_after, write_model_cache

EXPERTS = "tiny:wan2.2-t2v"
MARKUP = "</script><img src=x onerror='document.title=1'>{{ 7*7 }} &amp;"
NAME = 'my <b>run #1 "é"'
SIZE = {"sample_frames": 5, "sample_height": 32, "sample_width": 32, "sample_steps": 1, "sample_guidance": 1}
OPTIONS = {"steps": 8, "batch_size": 4, "checkpoint_every": 2, "eval_samples": 2, "learning_rate": 0.03}
OPTIONS["lora_targets"] = "blocks.1.ffn.net.2"  # Adding and saving layers is most of a tiny run's time.
BAD_SAMPLE = 3
GOLDEN = Path(__file__).parents[1] / "golden"


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.suffix in (".safetensors", ".mp4")}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    def spoil(samples):
        samples[BAD_SAMPLE]["latents"][0]["latents"] *= 3

    folder = tmp_path_factory.mktemp("data") / "cache"
    write_model_cache(folder, [(1, 32, 32)] * 10, spoil, held_out=np.arange(10) >= 8)
    return folder


@pytest.fixture(scope="module")
def finished(cache, tmp_path_factory):
    """A run that was stopped after step 3, and resumed."""
    output = tmp_path_factory.mktemp("runs") / NAME
    options = OPTIONS | SIZE | {"prompt": [MARKUP, "a kite"], "sample_every": 4}
    with pytest.MonkeyPatch.context() as patch:
        stop_after(patch, 3)
        assert "Stopped at step 3 of 8" in run(output, cache, **options).page.read_text("utf-8")
    return output, run(output, cache, **options)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The LoRAs of two experts."""
    output = tmp_path_factory.mktemp("experts") / "pair"
    data = [{"data": "synthetic:1x32x32"}, {"data": "synthetic:1x32x48", "trigger": "zx"}]
    options = {"learning_rate": 0.3, "lora_targets": "ffn.net.2", "save_dtype": "bfloat16"}
    return run(output, data, EXPERTS, steps=1, trigger="ohwx", synthetic_samples=1, **options)


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "run"))


def test_every_lora_stays_and_only_checkpoints_are_pruned(finished, cache, tmp_path):
    output, _ = finished
    assert names(output / "checkpoints") == ["step-000000006", "step-000000008"]
    kept = [f"{NAME}-step-{step:09}.safetensors" for step in (2, 3, 4, 6, 8)]
    assert names(output / "loras", "*.safetensors") == kept

    run(tmp_path, cache, **OPTIONS | {"steps": 2})
    assert (output / "loras" / kept[0]).read_bytes() == (
        tmp_path / "comfyui/transformer.safetensors"
    ).read_bytes()
    assert (output / "loras/diffusers/step-000000002" / LORA_FILE).read_bytes() == (
        tmp_path / LORA_FILE
    ).read_bytes()


def test_a_new_run_does_not_replace_them(finished, cache, tmp_path):
    shutil.copytree(finished[0] / "loras", tmp_path / "loras")
    with pytest.raises(rf.SettingsError, match="would replace the LoRAs"):
        run(tmp_path, cache, **OPTIONS)


def test_the_loras_of_a_released_checkpoint_outlast_it(tmp_path):
    output = Path(shutil.copytree(GOLDEN / "checkpoint-v2/lora", tmp_path / "run"))
    with CheckpointWriter(output, rf.families.load(MODEL), [], Ranks.join(False), None, "run", 0):
        assert contents(output / "loras") == contents(output / "checkpoints") - contents(
            output / "checkpoints/step-000000002/tensors"
        )


def test_files_say_what_they_are(pair):
    assert [path.name for path in pair.loras] == [
        f"pair-step-000000001-{n}.safetensors" for n in ("high", "low")
    ]
    for path, timesteps in zip(pair.loras, ("875,1000", "0,875"), strict=True):
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        data = path.read_bytes()
        digest = hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()
        expected = {
            "modelspec.architecture": "wan2.2-t2v/lora",
            "modelspec.trigger_phrase": "ohwx, zx",
            "modelspec.timestep_range": timesteps,
            "modelspec.hash_sha256": f"0x{digest}",
            "ss_sd_model_name": EXPERTS,
            "ss_steps": "1",
        }
        assert expected.items() <= metadata.items()
        assert json.loads(metadata["ss_tag_frequency"]) == {"1_ohwx": {"ohwx": 1}, "1_zx": {"zx": 1}}
        assert {tensor.dtype for tensor in load_file(path).values() if tensor.ndim} == {torch.bfloat16}


def test_sampling_takes_a_pair_of_files_and_a_strength(pair, tmp_path):
    high, low = pair.loras

    def picture(**options):
        size = SIZE | {"sample_frames": 1, "sample_steps": 3}
        (path,) = rf.sample(EXPERTS, prompt="a kite", output=tmp_path, **size, **options)
        return np.asarray(Image.open(path), float)

    for path in pair.loras:
        halved = {
            name: tensor / 2 if "lora_up" in name else tensor for name, tensor in load_file(path).items()
        }
        save_file(halved, tmp_path / path.name)
    both, half = picture(weights=high, second_weights=low), picture(weights=pair.weights, lora_strength=0.5)
    assert np.abs(half - picture(weights=tmp_path / high.name, second_weights=tmp_path / low.name)).max() <= 1
    assert min(np.abs(both - other).mean() for other in (half, picture(weights=high))) > 0.5

    with pytest.raises(rf.SettingsError, match="the other expert's"):
        picture(weights=low, second_weights=high)
    with pytest.raises(rf.SettingsError, match="needs a LoRA"):
        picture(lora_strength=2)
    with pytest.raises(rf.SettingsError, match="must be from -100"):
        picture(weights=high, lora_strength=float("nan"))


def test_the_closing_message_names_the_best_step(finished, cache, copy, capsys):
    _, result = finished
    measured = {row["step"]: row["holdout_loss"] for row in metrics(copy) if "holdout_loss" in row}
    assert list(measured) == [2, 4, 6, 8]
    best = min(measured, key=measured.get)
    assert (result.best_step, result.best_loss) == (best, measured[best])

    rows = [row | {"holdout_loss": 0.25} if row["step"] == 4 else row for row in metrics(copy)]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["train", str(cache), f"--model={MODEL}", f"--output={copy}", "--prompt="]) == 0
    printed = capsys.readouterr().out
    assert "Step 4 has the lowest held-out loss, 0.2500." in printed
    assert f"models/loras:\n  {copy / 'loras' / NAME}-step-000000004.safetensors\n" in printed


def test_losses_from_before_a_change_are_not_compared_with_later_ones(tmp_path):
    history = History(tmp_path)
    history.add({"step": 1, "loss": 1, "holdout_loss": 0.1})
    history.add({"step": 2, "loss": 1, "holdout_loss": 0.2})
    history.note(2, holdout_loss=0.9)
    history.add({"step": 3, "loss": 1, "holdout_loss": 0.8})
    history.add({"step": 4, "loss": 1, "holdout_loss": 0.7})
    assert history.best({1, 2, 3}).step == 3


def test_a_branch_deletes_nothing_and_goes_on_after_a_stop(finished, cache, copy, monkeypatch):
    before, earlier = contents(copy), losses(copy)
    History(copy).note(6, holdout_loss=9.0)  # as if the run had taken up other data there
    options = {"resume_from": 6, "learning_rate": 0.001, "steps": 10, "checkpoint_every": 1, "prompt": ""}
    options["eval_samples"] = OPTIONS["eval_samples"]
    stop_after(monkeypatch, 8)
    assert run(copy, cache, **options).step == 8
    assert run(copy, cache, **options).step == 10

    assert before <= contents(copy) and names(copy / "branches") == ["1"]
    assert [each.step for each in History(copy).curves()[-1]] == [0, 2, 4, 6, 7, 8, 9, 10]
    assert losses(copy)[:7] == earlier[:7] and losses(copy)[7] != earlier[7]
    assert names(copy / "checkpoints") == [f"step-{step:09}" for step in (6, 9, 10)]
    assert (copy / "loras/run-branch1-step-000000008.safetensors").exists()
    page = (copy / "index.html").read_text("utf-8")
    assert 'href="branches/1/index.html"' in page and "step-000000008-0.mp4" not in page
    assert "step-000000008-0.mp4" in (copy / "branches/1/index.html").read_text("utf-8")

    run(copy / "branches/1", cache, steps=9, prompt="")
    assert losses(copy / "branches/1")[:8] == earlier


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume_from": 4}, "pruned.*step 6 or 8.*init_lora.*diffusers.step-000000004"),
        ({"resume_from": 5}, "no checkpoint of step 5.*step 6 or 8"),
        ({"resume_from": 6, "lora_rank": 2}, "cannot resume"),
    ],
)
def test_a_branch_that_is_refused_moves_nothing(cache, copy, options, message):
    with pytest.raises(rf.SettingsError, match=message):
        run(copy, cache, **options)
    assert not (copy / "branches").exists()


def test_what_a_release_stored_of_a_run_opens_and_a_later_version_is_refused(tmp_path):
    output = Path(shutil.copytree(GOLDEN / "run-history-v1", tmp_path / "run"))
    assert [each.step for each in History(output).curves()[0]] == [0, 2, 4, 6, 8]
    assert Visits(output).outliers()[0].path == "clip3.mp4"
    assert Branch.current(output).step == 6

    (output / "history.jsonl").write_text('{"version": 2, "step": 0}')
    with pytest.raises(rf.ReelfeedError, match="Upgrade"):
        History(output)


def test_a_bad_file_leads_the_list(finished, cache):
    first, second, *_ = Visits(finished[0]).outliers()
    assert first.path == rf.Cache(cache).describe([BAD_SAMPLE])[0]["path"]
    assert first.ratio > 2 > second.ratio and first.num_steps == 4


def test_a_file_that_only_drew_hard_noise_levels_does_not(tmp_path):
    rng = np.random.default_rng(0)
    files, sigma = rng.integers(20, size=600), rng.uniform(0.05, 0.95, 600)
    sigma = np.select([files == 0, files == 1], [0.65 + sigma / 3, sigma / 3 + 0.05], sigma)
    loss = np.exp(4 * sigma) * rng.uniform(0.9, 1.1, 600) * np.where(files == 1, 1.5, 1)
    columns = {"step": np.arange(600), "expert": np.zeros(600, np.int8), "sigma": sigma, "loss": loss}
    described = [{"path": str(file), "start_seconds": None, "captions": []} for file in files]
    Visits(tmp_path).add(columns, described)
    first, second, *_ = Visits(tmp_path).outliers()
    assert first.path == "1" and second.ratio < 1.1


def test_a_page_that_fails_or_has_lost_its_files_does_not_end_the_run(cache, copy, monkeypatch, caplog):
    for name in ("history.jsonl", "sample-losses.parquet"):
        (copy / name).write_bytes(b"\xff{")
    monkeypatch.setattr(recording, "write_run_page", lambda *_, **__: 1 / 0)
    assert run(copy, cache, steps=9, prompt="").step == 9
    assert caplog.text.count("page could not be written") == caplog.text.count("is unreadable") == 1


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_the_page_in_a_browser(finished, tmp_path):
    output, result = finished
    with open_browser(tmp_path) as browser:

        def each(selector, what="textContent.trim()"):
            return browser.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => e.{what})")

        browser.open(result.page, height=1400)
        assert each("h1") == [NAME] and each("#status") == ["Finished at step 8 of 8"]
        assert each(".grid .caption") == [MARKUP, "a kite"] and not each("img")
        assert [text.split()[1] for text in each(".grid tr:first-child th + th")] == ["0", "4", "8"]
        played = (
            "new Promise(done => { video.ontimeupdate = () => done(video.videoWidth); video.onerror = done })"
        )
        videos = "[...document.querySelectorAll('video')]"
        assert browser.evaluate(f"Promise.all({videos}.map(video => {played}))") == [32] * 6

        assert each("#training polyline", "points.length") == [8]
        assert each("#fixed polyline", "points.length") == [5]
        assert each("circle.best") == [f"Step {result.best_step}: {result.best_loss:.4f}"]
        assert each("#saved td:has(.best)") == [f"{result.best_step} Best"]
        assert [urllib.parse.unquote(link) for link in each("#best a", "href")] == [
            f"file://{result.loras[0]}"
        ]
        assert each("#outliers .path")[0] == Visits(output).outliers()[0].path
        assert not browser.happened("Runtime.exceptionThrown") and not browser.happened("Log.entryAdded")

        browser.open(result.page, width=390)
        assert browser.evaluate("document.documentElement.scrollWidth") <= 390
