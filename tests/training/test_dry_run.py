"""`train --dry-run` and `--fit`, on a machine with no GPU."""

import collections
import json
import os
import shutil

import pytest
import torch

import reelfeed as rf
from reelfeed import devices
from reelfeed.cli import main
from reelfeed.training.cards import find_card, parse_card
from reelfeed.training.launching import dry_run, train
from support.edits import PLAN as EDIT_PLAN
from support.real_widths import shallow
from support.training import LORA_FILE, MODEL, SYNTHETIC, losses, run, write_footage

PLAN = {"resolution": 48, "frames": (1, 5)}
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    return write_footage(tmp_path_factory.mktemp("footage"))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


def test_it_writes_nothing_and_foretells_the_steps_and_the_disk(footage, tmp_path):
    options = PLAN | {"epochs": 3, "batch_size": 3, "checkpoint_every": 0, "lora_rank": 64}
    options["save_dtype"] = "bfloat16"
    found = dry_run(str(footage), MODEL, str(tmp_path / "run"), **options)
    assert not list(tmp_path.iterdir())

    assert run(tmp_path / "run", footage, **options).step == found.steps == 3 * found.steps_per_epoch
    cache_bytes = size_of(tmp_path / "run" / "cache" / "shards")
    assert found.cache_bytes == pytest.approx(cache_bytes, rel=0.5)
    assert found.output_bytes == pytest.approx(size_of(tmp_path / "run") - cache_bytes, rel=0.02)
    resumed = dry_run(str(footage), MODEL, str(tmp_path / "run"), steps=20)
    assert (resumed.steps_done, resumed.steps, resumed.cache_bytes) == (found.steps, 20, None)
    once, often = (
        dry_run(str(footage), MODEL, str(tmp_path / "run"), steps=found.steps + 1, **given).output_bytes
        for given in ({"checkpoint_every": found.steps}, {"checkpoint_every": 1})
    )
    assert often < 1.5 * once  # One step is left, so one LoRA is.


def test_a_released_model_needs_no_download(footage, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("It downloads."))
    command = ["train", str(footage), "--model=Wan-AI/Wan2.1-T2V-14B-Diffusers", f"--output={tmp_path}/run"]
    assert main([*command, "--dry-run", "--gpu-gb=24", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert 28.6e9 < found["gpu_bytes"] < 32e9 and found["fits"] is False  # Its weights take 28.6 GB.
    assert found["host_bytes"] > 0 and found["calculated_seconds"] is None


def test_a_named_card_gives_a_time_that_is_called_calculated(tmp_path, capsys):
    command = ["train", "synthetic:81x480x832", "--model=wan2.1-t2v", f"--output={tmp_path}", "--dry-run"]
    assert main([*command, "--gpu=rtx4090"]) == 0
    printed = capsys.readouterr().out
    # Three passes of 283 TFLOP, and attention's 198 once more, at 60% to 25% of 165 TFLOP/s, 1,000 times.
    assert "on RTX 4090: 2.9 to 7 hours. This is calculated, not measured." in printed
    assert "That fits a GPU of 24 GB" in printed


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA L40S", "L40S"),
        ("AMD Instinct MI300X", "MI300X"),
        ("4060ti", "RTX 4060 Ti"),
        ("NVIDIA RTX A4000", "RTX A4000"),
        ("NVIDIA RTX A400", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_cards_are_known_by_whole_words(name, known):
    assert getattr(find_card(name), "name", None) == known


def fitted(tmp_path, card_gb, host_gb=64, **options):
    with shallow("wan2.2-t2v", 10):
        arguments = ("synthetic:17x480x832", "random:wan2.2-t2v", str(tmp_path))
        found = dry_run(*arguments, experts="low", save=False, fit=card_gb, host_gb=host_gb, **options)
    assert found.fits
    return " ".join(found.flags), found.notes


def test_fit_recomputes_then_offloads_and_takes_fp8_last(tmp_path):
    assert fitted(tmp_path, 80) == ("--recompute 0", [])
    assert fitted(tmp_path, 24)[0] == "--recompute 0.4 --keep-attention"
    assert fitted(tmp_path, 10) == ("--recompute 1 --offload-blocks 0.6", [])
    flags, [note] = fitted(tmp_path, 10, host_gb=6)
    assert flags.endswith("--fp8-base") and "chose fp8" in note


def test_fit_leaves_what_was_given_and_says_when_nothing_fits(tmp_path):
    assert fitted(tmp_path, 10, offload_blocks=0)[0].endswith("--fp8-base")
    with pytest.raises(
        rf.ReelfeedError, match=r"still needs \d+\.\d GB.*left `offload_blocks` and `fp8_base`"
    ):
        fitted(tmp_path, 10, offload_blocks=0, fp8_base=False)


def test_a_run_applies_what_fit_chose_and_keeps_fp8_on_resuming(tmp_path):
    options = {"data": "synthetic:1x32x32", "offload_blocks": 0, "precision": "bf16"}
    lean = dry_run(options["data"], MODEL, str(tmp_path), fp8_base=True, precision="bf16")
    run(tmp_path / "fit", steps=1, fit=lean.gpu_bytes / 0.89e9, **options)
    run(tmp_path / "fit", options["data"], steps=2, fit=80)
    run(tmp_path / "given", steps=2, fp8_base=True, **options)
    assert losses(tmp_path / "fit") == losses(tmp_path / "given")


def test_sources_count_towards_the_largest_batch(footage, tmp_path):
    control = shutil.copytree(footage, tmp_path / "control")
    alone, paired = (
        dry_run(str(footage), MODEL, str(tmp_path / "run"), **EDIT_PLAN, **options).largest_batch
        for options in ({"pack": True}, {"control": control})
    )
    assert int(paired.split()[3]) == 2 * int(alone.split()[3])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpu=RTX 9999", "--dry-run"], "is not known"),
        (["--gpu=H100"], "is for --dry-run"),
        (["--json"], "is for --dry-run"),
        (["--fit=24000"], "size in GB"),
        (["--fit=nan"], "size in GB"),
        (["--fit=auto"], "no CUDA device"),
        (["--fit=24", "--compile", "--activation-budget=0.5"], "do not go together"),
        (["--dry-run", "--world-size=3", "--sequence-ranks=2"], "must divide"),
        (["--dry-run", "--world-size=8", "--sequence-ranks=8"], "4 attention heads"),
        (["--dry-run", "--lora-targets=nothing"], "match no layer"),
        (["--dry-run", "--init-lora=absent.safetensors"], "not a file"),
        (["--dry-run", "--prompt-file=absent.txt"], "cannot be read"),
        (["--dry-run", "--batch-tokens=2"], "--batch-tokens 2 is too small"),
    ],
)
def test_mistakes_are_named(flags, words, tmp_path, capsys):
    assert main(["train", SYNTHETIC, f"--model={MODEL}", f"--output={tmp_path}", *flags]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("start", [dry_run, train])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda model: os.truncate(model / "transformer" / WEIGHTS, 50_000), "not a whole safetensors"),
        (
            lambda model: shutil.copy(model / "vae" / WEIGHTS, model / "transformer"),
            "do not match the config",
        ),
        (lambda model: (model / "vae" / WEIGHTS).unlink(), "vae holds no weights"),
        (
            lambda model: os.truncate(model / "text_encoder" / "model.safetensors", 9),
            "not a whole safetensors",
        ),
    ],
)
def test_a_bad_model_file_is_found_before_encoding(start, damage, words, footage, tmp_path):
    damage(model := rf.synthetic.save_tiny_model(MODEL, tmp_path / "model"))
    with pytest.raises(rf.ReelfeedError, match=words):
        start(str(footage), str(model), str(tmp_path / "run"), **PLAN)
    assert not (tmp_path / "run" / "cache").exists()


@pytest.mark.parametrize("start", [dry_run, train])
@pytest.mark.parametrize("options", [{"compile": True}, {"optimizer": "adamw-8bit"}])
def test_a_missing_compiler_is_found_before_encoding(start, options, footage, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(rf.ReelfeedError, match="needs a compiler"):
        start(str(footage), MODEL, str(tmp_path / "run"), **PLAN, **options)
    assert not (tmp_path / "run" / "cache").exists()


@pytest.mark.parametrize("start", [dry_run, train])
def test_a_full_disk_is_found_before_encoding(start, footage, tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "total free")(10**9, 100_000)
    )
    with pytest.raises(rf.ReelfeedError, match=r"more in .*run and .*more in .*cache"):
        start(str(footage), MODEL, str(tmp_path / "run"), **PLAN)
    assert not (tmp_path / "run" / "cache").exists()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("command", [["train", SYNTHETIC, "--steps=1"], ["sample", "--prompt=a kite"]])
def test_a_full_size_model_takes_the_cpu_only_by_name(command, tmp_path, capsys):
    with shallow("wan2.1-t2v", 1):
        command = [*command, "--model=random:wan2.1-t2v", f"--output={tmp_path}"]
        assert main(command) == 1
        assert "add --device cpu" in capsys.readouterr().err
        if command[0] == "train":
            assert main([*command, "--device=cpu", "--eval-samples=0", "--synthetic-samples=1"]) == 0
            assert (tmp_path / LORA_FILE).exists()


@pytest.mark.parametrize(
    ("name", "size_gb"),
    [
        ("A100 40GB", 40),
        ("NVIDIA A100-SXM4-40GB", 40),
        ("NVIDIA H100 80GB HBM3", 80),
        ("4060 ti 8 GB", 8),
        ("T4 16GB", 15),
        ("RTX 3060 Ti", 8),
    ],
)
def test_a_size_in_a_cards_name_counts(name, size_gb):
    assert parse_card(name).memory_gb == size_gb


@pytest.mark.parametrize("name", ["8x H100", "2x4090", "RTX 3090 Ti", "4080 Super", "RTX 4090 Laptop"])
def test_a_name_that_may_mean_another_card_is_refused(name):
    with pytest.raises(rf.SettingsError, match="is not known"):
        parse_card(name)


def test_fit_keeps_to_the_smaller_of_its_size_and_the_cards(tmp_path):
    assert fitted(tmp_path, 80, gpu_gb=10) == fitted(tmp_path, 10) == fitted(tmp_path, 10, memory_cap_gb=10)


def test_it_refuses_what_the_real_run_would(tmp_path):
    run(tmp_path / "run", steps=2)
    (tmp_path / "file").touch()
    for output, options, words in [
        ("run", {"steps": 1}, "past the 1 asked for"),
        ("file/run", {}, "is a file"),
        ("new", {"device": "gpu"}, "no device 'gpu'"),
    ]:
        with pytest.raises(rf.ReelfeedError, match=words):
            dry_run(SYNTHETIC, MODEL, tmp_path / output, **options)
    (tensors,) = tmp_path.glob("run/checkpoints/*/tensors/*/*")
    tensors.write_bytes(tensors.read_bytes()[:-100])
    with pytest.raises(rf.ReelfeedError, match="is damaged"):
        dry_run(SYNTHETIC, MODEL, tmp_path / "run")


def test_a_shard_that_a_text_encoders_index_lists_must_be_there(footage, tmp_path):
    model = rf.synthetic.save_tiny_model("wan2.1-t2v", tmp_path / "model")
    index = {"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}
    (model / "text_encoder/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(rf.ReelfeedError, match=r"model-2\.safetensors is not a file"):
        dry_run(footage, model, tmp_path / "run", **PLAN)


def test_a_disk_that_reports_no_size_or_is_not_to_be_checked_passes(tmp_path, monkeypatch):
    usage = collections.namedtuple("usage", "total used free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(0, 0, 0))
    assert dry_run(SYNTHETIC, MODEL, tmp_path).output_bytes > 0
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(9, 9, 0))
    with pytest.raises(rf.ReelfeedError, match=r"(?s)REELFEED_CHECK_DISK=0.*GPU memory"):
        dry_run(SYNTHETIC, MODEL, tmp_path)
    monkeypatch.setenv("REELFEED_CHECK_DISK", "0")
    assert dry_run(SYNTHETIC, MODEL, tmp_path).output_bytes > 0


def test_a_kernel_of_diffusers_that_the_cpu_lacks_is_forecast(tmp_path):
    plain, cudnn = (
        dry_run(SYNTHETIC, MODEL, tmp_path, attention=each) for each in ("auto", "diffusers:_native_cudnn")
    )
    assert cudnn.gpu_bytes == plain.gpu_bytes


def test_a_family_that_loads_in_its_own_way_trains(tmp_path, monkeypatch):
    family = type(rf.families.load(MODEL))

    def load_denoiser(self, *args, **kwargs):
        assert self.checkpoint.folder(["transformer"]).is_dir()
        return rf.families.Model.load_denoiser(self, *args, **kwargs)

    monkeypatch.setattr(family, "load_denoiser", load_denoiser)
    assert run(tmp_path, steps=1, gpu_gb=24).step == 1


@pytest.mark.parametrize(
    ("own", "job", "limit_file", "stats"),
    [
        ("0::/job/step", "job", "memory.max", "anon 100\nfile 900\nshmem 300"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 100\ntotal_shmem 300"),
    ],
)
def test_host_memory_follows_a_limit_above_this_process(own, job, limit_file, stats, tmp_path, monkeypatch):
    for folder, limit in ((tmp_path / job, "1000"), (tmp_path / job / "step", "max")):
        folder.mkdir(parents=True)
        (folder / limit_file).write_text(limit + "\n")
        (folder / "memory.stat").write_text(stats)
    (tmp_path / "own").write_text(f"7:cpu:/other\n{own}\n")
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUP_ROOT", tmp_path)
    assert devices.host_memory() == (1000, 600)
