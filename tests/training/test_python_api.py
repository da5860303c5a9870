"""`rf.train`, `rf.sample` and their like, as a script or a notebook calls them."""

import concurrent.futures
import functools
import inspect
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.devices import HostMemory
from reelfeed.generation import sampling
from reelfeed.generation.generator import PromptSampler
from reelfeed.settings import names_of
from reelfeed.training.options import RESUME_RULES, Options
from support.training import MODEL, SYNTHETIC, losses, run, write_footage

ROOT = Path(__file__).parents[2]


def flow_matching(denoiser, batch):
    """Wan's own loss, written out."""
    model, clean, sigma = rf.families.load(MODEL), batch["latents"].float(), batch["sigma"]
    level = sigma.view(-1, 1, 1, 1, 1)
    predicted = model.predict(denoiser, (1 - level) * clean + level * batch["noise"], sigma, batch)
    return (predicted.float() - (batch["noise"] - clean)).square().flatten(1).mean(1)


def test_an_objective_that_spells_out_the_familys_gives_its_losses(tmp_path):
    options = {"steps": 3, "batch_size": 2, "timesteps": "mode", "loss_weighting": "bell", "eval_samples": 2}
    built_in, own = run(tmp_path / "a", **options), run(tmp_path / "b", objective=flow_matching, **options)
    assert losses(tmp_path / "b") == pytest.approx(losses(tmp_path / "a"), rel=1e-5)
    assert own.loss_after == pytest.approx(built_in.loss_after, rel=1e-5)

    run(tmp_path / "c", objective=lambda *args: 2 * flow_matching(*args), **options)
    assert losses(tmp_path / "c")[0] == pytest.approx(2 * losses(tmp_path / "a")[0], rel=1e-5)


def test_a_new_objective_is_named_and_its_losses_are_not_compared_with_the_old(tmp_path, caplog):
    first = run(tmp_path, steps=1, eval_samples=1)
    doubled = functools.wraps(flow_matching)(lambda *arguments: 2 * flow_matching(*arguments))
    result = run(tmp_path, steps=2, eval_samples=1, objective=functools.partial(doubled))
    assert "the objective was the built-in one, and is now flow_matching" in caplog.text
    assert result.loss_before == pytest.approx(2 * first.loss_after, rel=1e-4)
    assert rf.dry_run(SYNTHETIC, MODEL, tmp_path, objective=flow_matching).steps_done == 2


def test_a_run_with_its_own_objective_resumes_only_with_one(tmp_path):
    run(tmp_path, steps=1, objective=flow_matching, precision="bf16")
    with pytest.raises(rf.SettingsError, match="its own objective, flow_matching"):
        run(tmp_path, steps=2)
    assert run(tmp_path, steps=2, objective=flow_matching).step == 2


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        (lambda *args: flow_matching(*args).mean(), r"of shape \(1,\), not one of shape \(\)"),
        (lambda denoiser, batch: torch.ones(1), "no gradient"),
        (lambda denoiser, batch: None, "not NoneType"),
        ("mse", "must be a function"),
    ],
)
def test_a_wrong_objective_is_explained(objective, words, tmp_path):
    with pytest.raises(rf.SettingsError, match=words):
        run(tmp_path, steps=1, objective=objective)


def test_train_names_skipped_files_and_runs_off_the_main_thread(tmp_path, caplog):
    footage = write_footage(tmp_path / "footage", [0])
    (footage / "broken.mp4").write_bytes(b"no video")
    with caplog.at_level(logging.WARNING, "reelfeed"), concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(rf.train, footage, MODEL, tmp_path / "run", steps=1, resolution=32, frames=[1, 5])
        assert call.result().weights == tmp_path / "run"
    assert "'broken.mp4' is skipped" in caplog.text


def test_sample_writes_what_the_command_does_and_keeps_it_when_interrupted(tmp_path, monkeypatch):
    run(tmp_path / "run", steps=1, learning_rate=0.1)
    (tmp_path / "prompts.txt").write_text("two\n")
    options = {"prompt": "one", "prompt_file": tmp_path / "prompts.txt", "weights": tmp_path / "run"}
    options |= {"sample_frames": 1, "sample_height": 32, "sample_width": 32, "sample_steps": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["sample", f"--model={MODEL}", f"--output={tmp_path / 'command'}", *flags]) == 0

    expected = [path.read_bytes() for path in sorted(tmp_path.glob("command/*"))]
    assert [
        path.read_bytes() for path in rf.sample(MODEL, output=tmp_path / "call", fit=24, **options)
    ] == expected

    def interrupted(*args, generate=PromptSampler.generate):
        yield next(generate(*args))
        raise KeyboardInterrupt

    monkeypatch.setattr(PromptSampler, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rf.sample(MODEL, output=tmp_path / "cut", **options)
    assert [path.read_bytes() for path in tmp_path.glob("cut/*")] == expected[:1]


def test_fit_for_sampling_honours_what_is_given_or_says_that_nothing_fits(monkeypatch):
    monkeypatch.setattr(sampling, "host_memory", lambda: HostMemory(64 << 30, 64 << 30))

    def fitted(**given):
        settings = DenoiserSettings(precision="bf16", **given)
        chosen = sampling._fitted(rf.families.load("flux-dev"), settings, 1024, torch.device("cpu"))
        return chosen.offload_blocks, chosen.fp8_base

    share, is_fp8 = fitted(fit=16)  # Its weights take 24 GB.
    assert 0.25 < share < 0.6
    assert not is_fp8
    assert fitted(fit=16, offload_blocks=0) == (0, True)
    assert fitted(fit=48) == (0, False)
    with pytest.raises(rf.SettingsError, match="No settings fit"):
        fitted(fit=1)


def test_a_recipe_gives_keyword_arguments(tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"model: {MODEL}\nlearning-rate: 1e-3\nsteps: 7\nsave: no\n")
    recipe = rf.read_recipe(tmp_path / "recipe.yaml")
    assert recipe == {"model": MODEL, "learning_rate": 0.001, "steps": 7, "save": False}
    assert rf.dry_run(SYNTHETIC, output=tmp_path / "run", **recipe).steps == 7


@pytest.mark.parametrize(
    "call", [rf.scan, rf.plan, rf.encode, rf.Loader.__init__, rf.train, rf.dry_run, rf.sample]
)
def test_help_shows_and_explains_every_argument(call):
    for name, parameter in inspect.signature(call).parameters.items():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert name == "self" or f"\n    {name}: " in inspect.getdoc(call), name


def test_every_option_of_a_run_is_in_its_signature_once():
    options = Options.of({})
    assert len(RESUME_RULES) == len(names_of(*map(type, vars(options).values())))
    assert RESUME_RULES.keys() <= inspect.signature(rf.train).parameters.keys()


def test_the_option_types_for_editors_are_current():
    written = subprocess.run(
        [sys.executable, ROOT / "scripts/option_types.py"], capture_output=True, text=True
    )
    assert written.stdout == (ROOT / "src/reelfeed/_options.pyi").read_text(), "Run `make generated`."
    assert written.stderr == "", "Importing reelfeed lets other packages' warnings through."
