"""What is said of options, flags and recipes that do less than they seem to, and what is not said."""

import json
from pathlib import Path

import pytest
from safetensors.torch import save_file

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.training.forecast.forecaster import Forecaster
from support.footage import write_folder
from support.option_cases import EXPERTS, I2V, SMALL
from support.training import MODEL, losses, run

RECIPES = sorted(Path(__file__).parents[2].glob("recipes/*/*.yaml"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.collect", lambda: None)


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("stills"), num_videos=0, num_images=1)


def warnings(caplog):
    found = [record.message for record in caplog.records if record.levelname == "WARNING"]
    caplog.clear()
    return found


def test_a_run_warns_once_and_never_of_what_it_remembers(stills, caplog):
    run("run", stills, steps=1, resolution=32, clip_stride=2, vit_frames=2, logit_mean=1, balance_ranks=2)
    assert len(warnings(caplog)) == 4
    run("run", stills, steps=2, new_data=True)
    assert warnings(caplog) == []
    run("run", stills, steps=3, logit_std=2)
    assert warnings(caplog) == ["Warning: `logit_std` has no effect without `timesteps='logit-normal'`."]


def test_the_loader_warns_too(stills, caplog):
    rf.Loader(plan := rf.plan(rf.scan(stills), resolution=32), crop_scale=(0.5, 1), crop_ratio=(1, 1))
    assert warnings(caplog) == []
    rf.Loader(plan, crop_ratio=(1, 1))
    assert warnings(caplog) == ["Warning: `crop_ratio` has no effect without `crop_scale`."]
    edits = rf.Cache(Path(__file__).parents[1] / "golden/editing-cache-v1/cache")
    rf.Loader(edits, planner_stream=False, mask_ratio=0.5)
    assert "`mask_ratio` has no effect" in warnings(caplog)[0]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_shipped_recipe_gets_no_warning(recipe, stills, monkeypatch, caplog):
    if "axes:" in recipe.read_text():
        assert main(["sweep", str(recipe), "--dry-run"]) == 0
    else:
        options = {"data": stills, "output": "run"} | rf.read_recipe(recipe)
        options["model"] = "tiny:" + rf.families.load(options["model"]).family
        monkeypatch.setattr(Forecaster, "forecast", lambda _: 1 / 0)  # All is checked by then.
        with pytest.raises(ZeroDivisionError):
            rf.dry_run(**options, world_size=8 if "sharding" in options else 1)
    assert warnings(caplog) == []


def test_check_starts_no_processes_under_torchrun(monkeypatch, caplog):
    monkeypatch.setattr("reelfeed.cli.check.is_distributed", lambda: True)
    monkeypatch.setattr("reelfeed.tools.check.check_here", lambda *_: [])
    assert main(["check", "--processes=2"]) == 0
    assert warnings(caplog) == ["Warning: `processes` has no effect because torchrun has started them."]


def test_a_flag_that_is_given_twice(stills, caplog):
    assert main(["plan", str(stills), "--resolution", "32", "--resolution=48"]) == 0
    assert warnings(caplog) == ["Warning: `resolution` is given 2 times, and only the last counts."]


def test_sampling_with_a_training_recipe_says_what_it_passes_over_and_that_it_lacks_the_weights(caplog):
    Path("lora.yaml").write_text(
        json.dumps({"model": MODEL, "output": "run", "steps": 1, "lora_rank": 2} | SMALL)
    )
    run("run", steps=1)
    assert main(["sample", "--config=lora.yaml", "--prompt=a kite", "--weights=run"]) == 0
    assert caplog.messages.count("This command does not use these keys of lora.yaml: steps, lora_rank.") == 1
    assert warnings(caplog) == []
    assert main(["sample", "--config=lora.yaml", "--prompt=a kite"]) == 0
    assert "without `weights`" in warnings(caplog)[0]


def test_only_stills_for_a_model_that_continues_a_frame(stills, caplog):
    rf.plan(rf.scan(stills), I2V, resolution=32)
    run("run", "synthetic:1x32x32", I2V, steps=1)
    assert ["every sample is a still" in line for line in warnings(caplog)] == [True, True]
    run("mixed", "synthetic:1x32x32,5x32x32", I2V, steps=1)
    assert warnings(caplog) == []


def test_the_rank_that_a_lora_has_already_is_no_fault(caplog):
    run("first", steps=1, lora_rank=4)
    run("second", steps=1, lora_rank=4, init_lora="first")
    assert warnings(caplog) == []


def test_a_lora_target_that_matches_nothing_is_refused_unless_the_run_has_begun(stills, monkeypatch):
    with pytest.raises(rf.SettingsError, match=r"targets ffn\.7 match no layer"):
        run("run", stills, steps=1, resolution=32, lora_targets="to_q,ffn.7")
    assert not Path("run/cache").exists()
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("reelfeed.families.runtime.lora.unmatched_targets", lambda *_: [])
        run("run", steps=1, lora_targets="to_q,ffn.7")
    assert run("run", steps=2).step == 2


def test_a_lone_denoiser_file_is_the_trained_experts(caplog):
    weights = rf.families.load(EXPERTS).load_denoiser().state_dict()
    save_file({name: 1.5 * each for name, each in weights.items()}, "low.safetensors")
    for steps in (1, 2):
        run("lone", model=EXPERTS, experts="low", denoiser_file="low.safetensors", steps=steps)
    run("second", model=EXPERTS, experts="low", second_denoiser_file="low.safetensors", steps=2)
    assert losses("lone") == losses("second")

    options = {"model": EXPERTS, "prompt": "a kite", "weights": "lone", **SMALL, "sample_steps": 4}
    Path("low.yaml").write_text(json.dumps(options))
    assert main(["sample", "--config=low.yaml", "--denoiser-file=low.safetensors", "--output=kite.png"]) == 0
    assert "as `second_denoiser_file` too" in caplog.text
    [expected] = rf.sample(**options, second_denoiser_file="low.safetensors")
    assert Path("kite.png").read_bytes() == expected.read_bytes()
    assert warnings(caplog) == []


@pytest.mark.parametrize(
    ("command", "flag"),
    [(["plan"], "--seed=42"), (["train", "--output=run", "--dry-run"], "--sample-seed=42")],
)
def test_a_recipe_key_for_another_command_is_warned_of_only_as_a_flag(command, flag, stills, caplog):
    recipe = {"data": str(stills), "model": MODEL, "resolution": 32, "seed": 42, "sample_seed": 42}
    Path("lora.yaml").write_text(json.dumps(recipe | {"clip_stride": 2}))  # No command can use the stride.
    assert main([*command, "--config=lora.yaml"]) == 0
    assert ["`clip_stride`" in line for line in warnings(caplog)] == [True]
    assert main([*command, "--config=lora.yaml", flag]) == 0
    assert "seed` has no effect" in warnings(caplog)[1]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_sampling_recipe_with_the_seed_of_training(rank, monkeypatch, caplog):
    monkeypatch.setattr("reelfeed.settings.find_rank", lambda: (rank, 2))
    monkeypatch.setattr(rf, "sample", lambda *_, **__: [])
    Path("kite.yaml").write_text(json.dumps({"model": MODEL, "prompt": "a kite", "seed": 42}))
    assert main(["sample", "--config=kite.yaml"]) == 0
    assert ["set `sample_seed`" in line for line in warnings(caplog)] == [True] * (rank == 0)


def test_a_remembered_value_that_is_now_out_of_range(monkeypatch, caplog):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("reelfeed.settings._BOUNDS", ())
        run("run", steps=1, sample_steps=20_000)
    with pytest.raises(
        rf.SettingsError, match=r"from the run's checkpoint\. Give another with `sample_steps`"
    ):
        run("run", steps=2)
    with caplog.at_level("INFO", "reelfeed"):
        assert run("run", steps=2, sample_steps=20).step == 2
    assert "`sample_steps` was 20000 and is now 20" in caplog.text


def test_options_that_have_part_of_their_effect(stills, caplog):
    caplog.set_level("INFO", "reelfeed")
    run("run", steps=1, lr_scaling="linear", batch_tokens=64, batches_per_step=2)
    assert "counts only `batches_per_step`, which is 2" in caplog.text
    for _ in range(2):
        rf.encode(rf.plan(rf.scan(stills), MODEL, resolution=32), "cache", vae_dtype="float32")
    assert caplog.text.count("Clips reused from the cache: 1.") == 1
    assert warnings(caplog) == []
    run("held", write_folder(Path("data"), num_videos=0, num_images=8), steps=1, resolution=32, holdout=0.5)
    assert ["no loss is measured" in line for line in warnings(caplog)] == [True]


def test_an_option_without_effect_keeps_the_first_loss():
    first = run("run", steps=1, eval_samples=1)
    assert run("run", steps=2, eval_samples=1, logit_mean=1).loss_before == first.loss_before


def test_mistyped_new_data_is_not_blamed_on_the_options(stills):
    run("run", stills, epochs=1, resolution=32)
    with pytest.raises(rf.ReelfeedError, match="mistyped") as caught:
        run("run", "mistyped", epochs=2, new_data=True)
    assert "the run's options" not in str(caught.value)


def test_a_lora_target_that_is_no_single_layer():
    with pytest.raises(rf.SettingsError, match=r"to_q, attn1: [\w ]+\. Name single layers"):
        run("run", steps=1, lora_targets="to_q,attn1")
