import ast
import contextlib
import io
import json
import re
import shutil
import sys
import types

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.generation.generator import write_video
from reelfeed.training.meters import training_flops
from support.training import LORA_FILE, MODEL, losses, metrics, run, trained_weights, write_model_cache

SAMPLE = {
    "prompt": "a red square",
    "sample_steps": 2,
    "sample_frames": 5,
    "sample_height": 32,
    "sample_width": 48,
}
SAMPLE_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SAMPLE.items()]


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    output = tmp_path_factory.mktemp("lora_run")
    options = {"lora_rank": 2, "lora_alpha": 8, "learning_rate": 1e-2, "eval_samples": 4, "eval_every": 4}
    return output, run(
        output, steps=10, sample_every=6, trackers=["tensorboard"], profile_step=2, **options, **SAMPLE
    )


def pipeline(model=MODEL, **components):
    return diffusers.WanPipeline.from_pretrained(rf.families.load(model).checkpoint.folder(), **components)


def difference(*videos):
    first, second = (rf.read_frames(video, range(5)).astype(float) for video in videos)
    return np.abs(first - second).mean()


def test_the_loss_on_fixed_noise_falls(lora_run):
    output, result = lora_run
    measured = {row["step"]: row["fixed_noise_loss"] for row in metrics(output) if "fixed_noise_loss" in row}
    assert list(measured) == [4, 8, 10]
    assert result.loss_before > measured[4] > measured[10] == result.loss_after


def test_diffusers_loads_the_lora_with_its_alpha(lora_run):
    output, _ = lora_run
    trained = load_file(output / "checkpoints/step-000000010/tensors/transformer/rank-00000.safetensors")
    down, up = (trained[f"blocks.1.attn1.to_q.lora_{which}.default.weight"] for which in "AB")
    loaded = pipeline()
    expected = loaded.transformer.blocks[1].attn1.to_q.weight + 8 / 2 * up @ down
    assert up.abs().max() > 0.01

    loaded.load_lora_weights(output)
    loaded.fuse_lora()

    torch.testing.assert_close(loaded.transformer.blocks[1].attn1.to_q.base_layer.weight, expected)
    assert "diffusion_model.blocks.1.self_attn.q.lora_up.weight" in load_file(
        output / "comfyui/transformer.safetensors"
    )


def test_a_lora_goes_on_from_an_existing_one_and_resumes_without_it(lora_run, tmp_path):
    output, earlier = lora_run
    start = tmp_path / "start.safetensors"
    start.write_bytes((output / LORA_FILE).read_bytes())
    assert run(tmp_path / "whole", init_lora=start, steps=2, eval_samples=4).loss_before == earlier.loss_after
    run(tmp_path / "parts", init_lora=start, steps=1)
    start.unlink()
    run(tmp_path / "parts", steps=2)
    torch.testing.assert_close(
        trained_weights(tmp_path / "parts"), trained_weights(tmp_path / "whole"), rtol=0, atol=0
    )


def test_full_weights_load_in_diffusers_as_a_single_file_and_for_sampling(tmp_path):
    first = run(tmp_path / "a", method="full", steps=2, learning_rate=1e-2, eval_samples=2, **SAMPLE)
    loaded = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "a", subfolder="transformer")
    trained = load_file(tmp_path / "a/checkpoints/step-000000002/tensors/transformer/rank-00000.safetensors")
    for name, weight in loaded.state_dict().items():
        assert torch.equal(weight, trained[name])

    single_file = tmp_path / "a/transformer/diffusion_pytorch_model.safetensors"
    second = run(tmp_path / "b", denoiser_file=single_file, steps=1, eval_samples=2, save=False)
    assert second.loss_before == first.loss_after != first.loss_before
    assert sorted(path.name for path in (tmp_path / "b").glob("[!.]*")) == ["metrics.jsonl"]

    video = tmp_path / "video.mp4"
    assert (
        main(["sample", "--model", MODEL, f"--weights={tmp_path / 'a'}", f"--output={video}", *SAMPLE_FLAGS])
        == 0
    )
    assert difference(video, tmp_path / "a/samples/step-000000002-0.mp4") < 0.5


def test_samples_during_training_equal_those_of_the_sample_command(lora_run, tmp_path, capsys):
    output, _ = lora_run
    _, early, last = sorted((output / "samples").iterdir())
    assert (early.name, last.name) == ("step-000000006-0.mp4", "step-000000010-0.mp4")
    info = rf.probe(last)
    assert (info.fps, info.num_frames, info.height, info.width) == (16, 5, 32, 48)

    (tmp_path / "prompts.txt").write_text("\ufeffun cercle bleu, très grand\r\n\r\n", "utf-8")
    command = ["sample", "--model", MODEL, f"--output={tmp_path}", *SAMPLE_FLAGS]
    assert main([*command, f"--weights={output}", f"--prompt-file={tmp_path / 'prompts.txt'}"]) == 0
    assert main(command) == 0
    paths = [tmp_path / f"sample-00{number}.mp4" for number in range(3)]
    assert capsys.readouterr().out.split() == list(map(str, paths))
    assert (
        difference(paths[0], last) < 0.5 < min(difference(paths[0], other) for other in (*paths[1:], early))
    )


def test_sampled_videos_keep_their_colours(tmp_path):
    colours = np.uint8([[200, 60, 40], [20, 220, 90], [30, 40, 240]])
    file = io.BytesIO()
    write_video(file, np.ascontiguousarray(np.broadcast_to(colours[:, None, None], (3, 32, 32, 3))), 24)
    (tmp_path / "a.mp4").write_bytes(file.getvalue())
    np.testing.assert_allclose(rf.read_frames(tmp_path / "a.mp4", [0, 1, 2]).mean((2, 3)), colours, atol=3)


def test_held_out_samples_are_measured_and_never_trained_on(tmp_path):
    def enlarge_the_last(samples):
        samples[-1]["latents"][0]["latents"] *= 100

    held_out = np.array([False, False, False, True])
    cache = write_model_cache(tmp_path / "cache", [(1, 32, 32)] * 4, enlarge_the_last, held_out=held_out)
    run(tmp_path / "run", cache.location, epochs=2, eval_every=1, eval_samples=16, learning_rate=0)
    assert len(losses(tmp_path / "run")) == 6 and max(losses(tmp_path / "run")) < 10
    (held_out_loss,) = set(losses(tmp_path / "run", "holdout_loss"))
    assert held_out_loss > 1000


def test_metrics_add_up(tmp_path, capsys):
    rf.synthetic.save_tiny_model("wan2.1-t2v", tmp_path / "model")  # A folder has its own, true cost.
    options = {
        "synthetic_samples": 8,
        "batch_size": 2,
        "batches_per_step": 3,
        "peak_tflops": 0.5,
        "method": "full",
    }
    run(tmp_path / "run", "synthetic:5x32x48", tmp_path / "model", steps=2, **options)
    assert losses(tmp_path / "run", "samples") == [6, 2] and losses(tmp_path / "run", "tokens") == [72, 24]
    row, spec = metrics(tmp_path / "run")[0], rf.families.load(tmp_path / "model").spec
    assert len(row["batch_seconds"]) == 3 and sum(row["batch_seconds"]) < row["device_seconds"]
    assert 0 < row["data_wait_seconds"] <= row["wall_seconds"] - row["device_seconds"]
    assert row["samples_per_second"] == pytest.approx(6 / row["wall_seconds"])
    assert row["tflops_per_second"] * 1e12 * row["wall_seconds"] == pytest.approx(3 * 6 * spec.flops(12))
    assert row["mfu"] == pytest.approx(row["tflops_per_second"] / 0.5)
    assert row["peak_memory_bytes"] > 1e8
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step ")]
    assert len(lines) == 2 and lines[0].startswith(f"step 1/2  loss {row['loss']:.4f}") and "MFU" in lines[0]


@pytest.mark.parametrize("is_lora", [False, True])
def test_training_flops_match_torchs_count_at_real_size(is_lora):
    from torch.utils.flop_counter import FlopCounterMode

    model = rf.families.load("random:wan2.1-t2v")
    denoiser = model.load_denoiser(device="meta")
    del denoiser.blocks[3:]  # A tenth of them.
    denoiser.blocks.requires_grad_(not is_lora)
    noisy, text = torch.empty(1, 16, 9, 60, 104, device="meta"), torch.empty(1, 512, 4096, device="meta")
    with FlopCounterMode(display=False) as counter:
        model.predict(denoiser, noisy, torch.empty(1, device="meta"), {"text_embeds": text}).sum().backward()
    assert training_flops(model, np.array([14040]), is_lora) == pytest.approx(
        10 * counter.get_total_flops(), rel=0.02
    )


def test_the_amd_line_parses_as_that_benchmarks_does(tmp_path, capsys):
    run(tmp_path, steps=2, log_format="amd", batch_size=2)
    found = re.findall(r"^INFO - Step (\d+) - (\{.*\})$", capsys.readouterr().err, re.MULTILINE)
    assert [step for step, _ in found] == ["1", "2"] and "'lr': 0.0001000000," in found[0][1]
    line, row = ast.literal_eval(found[0][1]), metrics(tmp_path)[0]
    assert list(line) == [
        "step_time_total",
        "step_loss",
        "lr",
        "step_time_gpu",
        "fps_gpu",
        "tflops/s",
        "train_loss",
    ]
    assert line["step_loss"] == round(row["loss"], 6)
    assert line["fps_gpu"] == pytest.approx(row["samples"] / row["device_seconds"])


def test_a_terminal_gets_a_bar_instead_of_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "120")
    run(tmp_path, steps=2)
    shown = capsys.readouterr().err
    assert "Training" in shown and "2/2" in shown and "step 1/2" not in shown


def test_tensorboard_and_the_profiler(lora_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    output, _ = lora_run
    events = EventAccumulator(str(output / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(output))
    (trace,) = (output / "profiles").iterdir()
    assert trace.name == "step-000000002-rank-0.json"
    assert "aten::linear" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}


def test_wandb_resumes_one_run_and_is_asked_for_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(rf.ReelfeedError, match="pip install wandb"):
        run(tmp_path, steps=1, trackers=["wandb"])

    logged = []

    def init(id, **_):
        return contextlib.nullcontext(
            types.SimpleNamespace(log=lambda row, step: logged.append((id, step, row["loss"])))
        )

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init))
    run(tmp_path, steps=1, trackers=["wandb"])
    run(tmp_path, steps=2, trackers=["wandb"])
    assert logged == [(logged[0][0], step, loss) for step, loss in enumerate(losses(tmp_path), 1)]

    shutil.rmtree(tmp_path)
    run(tmp_path, steps=1, trackers=["wandb"])
    assert logged[2][0] != logged[0][0], "W&B would drop the steps of a fresh run at the same path."
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    run(tmp_path, steps=2, trackers=["wandb"])
    assert logged[3][:2] == ("mine", 2)


def test_two_experts_train_together_as_each_does_alone(tmp_path):
    model, options = "tiny:wan2.2-t2v", {"steps": 2, "learning_rate": 1e-2}
    for experts in ("both", "high", "low"):
        run(tmp_path / experts, model=model, experts=experts, **options, **SAMPLE if experts == "low" else {})
    second = f"transformer_2/{LORA_FILE}"
    for alone, file in (("high", LORA_FILE), ("low", second)):
        torch.testing.assert_close(
            *(load_file(tmp_path / name / file) for name in ("both", alone)), rtol=0, atol=0
        )
    assert not (tmp_path / "low" / LORA_FILE).exists() and not (tmp_path / "high" / second).exists()
    assert losses(tmp_path / "both") == pytest.approx(
        np.mean([losses(tmp_path / e) for e in ("high", "low")], 0)
    )
    assert rf.probe(tmp_path / "low/samples/step-000000002-0.mp4").num_frames == 5

    loaded = pipeline(model)
    loaded.load_lora_weights(tmp_path / "both")
    loaded.load_lora_weights(
        tmp_path / "both/transformer_2", adapter_name="low", load_into_transformer_2=True
    )
    up = load_file(tmp_path / "both" / second)["transformer.blocks.0.attn1.to_q.lora_B.weight"]
    assert torch.equal(loaded.transformer_2.blocks[0].attn1.to_q.lora_B["low"].weight, up)


def test_each_expert_sees_only_its_side_of_the_boundary(tmp_path, monkeypatch):
    cls, seen = type(rf.families.load("tiny:wan2.2-t2v")), {}
    predict = cls.predict

    def spy(model, denoiser, noisy, sigma, batch):
        seen.setdefault(denoiser, []).extend(sigma.tolist())
        return predict(model, denoiser, noisy, sigma, batch)

    monkeypatch.setattr(cls, "predict", spy)
    run(
        tmp_path,
        "synthetic:1x32x32",
        "tiny:wan2.2-t2v",
        synthetic_samples=32,
        batch_size=32,
        steps=1,
        save=False,
    )
    high, low = seen.values()
    assert min(low) < 0.5 and max(low) < 0.875 <= min(high) and len(high) == len(low) == 32
