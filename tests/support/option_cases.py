"""For every option of every command: where it changes the result, and where it cannot.

A row has the commands, what is looked at, the options that both runs share, and options that are tried one
at a time. `test_every_option.py` says what each way of looking sees, and writes the files that are named.
"""

from typing import NamedTuple


class Row(NamedTuple):
    commands: list[str]
    expected: str
    shared: dict
    tried: dict


def row(commands, expected, shared, /, **tried):
    return Row(commands.split(), expected, shared, tried)


WAN, EXPERTS, I2V = "tiny:wan2.1-t2v", "tiny:wan2.2-t2v", "tiny:wan2.1-i2v"
SMALL = {"sample_frames": 1, "sample_height": 32, "sample_width": 32, "sample_steps": 1}
# What a command is given unless a row says otherwise. None takes an option away.
USUAL = {
    "scan": {"data": "../footage"},
    "plan": {"data": "../footage", "model": WAN},
    "encode": {"data": "../footage", "model": WAN, "cache": "../common-cache"},
    "train": {"data": "synthetic:1x32x32,1x32x48", "model": WAN, "output": "run", "steps": 1}
    | {"eval_samples": 0},
    "sample": {"model": WAN, "prompt": "a kite", **SMALL},
    "sweep": {"file": "../sweep.yaml"},
    "cache": {"folder": "../cache"},
    "proxy": {"data": "../videos", "output": "proxies"},
    "download": {"model": WAN},
    "check": {},
    "demo": {},
}
SCANNING, PLANNING, ENCODING = "scan plan encode train", "plan encode train", "encode train"
FOOTAGE = {"data": "../footage", "resolution": 32, "frames": "1,5"}
VIDEO = {"data": "../videos", "resolution": 32, "frames": 5}
STILL = {"data": "../still", "resolution": 32}
EDITS = {"data": "../edits/edits.jsonl", "resolution": 32, "frames": "1,9"}
PLANNER = EDITS | {"planner": "../planner", "vit_resolution": 56, "cache": "../common-cache"}
PIXELS = STILL | {"from_pixels": True}
PROMPTED = {"prompt": "a kite", **SMALL}
FEW = {"synthetic_samples": 5, "batch_size": 2, "steps": 4}
DRY = {"dry_run": True}

# ruff: noqa: E501
# fmt: off
EFFECTS = [
    row(SCANNING, "catalog", {"data": "../footage"}, data="../still", encoding="windows-1251",
        caption_prefix="ohwx", trigger="ohwx", caption_extension=".tags", caption_lines="first", subset_file="../subset.txt",
        masks="../masks", control="../masks", edits="../captions.csv"),
    row(SCANNING, "catalog", {"data": "../table.csv"}, caption_column="notes", path_column="twin",
        where="score > 1", media_root="../mirror", columns="score", exclude="still"),
    row(SCANNING, "catalog", {"data": "../sizes.csv"}, trust_table=True),
    row(SCANNING, "catalog", {"data": "../splits"}, split="test", layout="folder"),
    row(SCANNING, "catalog", {"data": "../frames"}, frame_folders=True),
    row(SCANNING, "catalog", {"data": "copy-of-damaged"}, verify=True),
    row(SCANNING, "scan's workers", {"data": "../footage", "scan_workers": 1}, scan_workers=2,
        time_limit_seconds=500),
    row("scan", "printed", {}, json=True),

    row(PLANNING, "plan", FOOTAGE, model="tiny:hunyuan-video", resolution=48,
        background="0,0,0", frames="1,9", clips="middle",
        num_clips=2, repeats=2, holdout=0.9, max_file_bytes=1500),
    row(PLANNING, "plan", VIDEO | {"data": "../raw"}, clean=True, split_shots=True, crop_borders=True, drop_duplicates=True),
    row(PLANNING, "pixels", VIDEO, fps=8, frame_step=2, duration_seconds=0.5),
    row(PLANNING, "pixels", VIDEO | {"frame_step": 2}, spacing="vjepa2"),
    row(PLANNING, "plan", {"data": "../footage", "frames": "1,5"}, max_pixels=1024, upscale=True),
    row(PLANNING, "plan", {"data": "../wide", "resolution": 640, "upscale": True}, buckets="nemo",
        pixel_multiple=128),
    row(PLANNING, "plan", FOOTAGE | {"resolution": None, "height": 32, "width": 32}, height=16, width=16),
    row(PLANNING, "plan", FOOTAGE | {"frames": "5,9"}, every_length=True),
    row(PLANNING, "plan", FOOTAGE | {"frames": "1,33"}, short="pad"),
    row(PLANNING, "plan", FOOTAGE | {"clips": "even"}, clips_per_video=2),
    row(PLANNING, "plan", FOOTAGE | {"clips": "sliding"}, clip_stride=1),
    row(PLANNING, "plan", FOOTAGE | {"clips": "random"}, keyframe_starts=True),
    row(PLANNING, "pixels", VIDEO | {"num_clips": 4, "short": "pad"}, clip_overlap=True),
    row(PLANNING, "plan", EDITS, reference_resolution=16),
    row("plan", "plan", FOOTAGE | {"model": None}, stills_as_clips=True, audio_rate=16000),
    row(ENCODING, "ending", FOOTAGE, audio_rate=16000),
    row("plan", "plan", {"data": "../footage", "model": None, "frames": "1,5"}, short_side=20),
    row("plan", "printed", FOOTAGE | {"repeats": 3}, json=True, world_size=2, batch_size=2, batch_tokens=16,
        batches_per_step=2),
    row("plan", "printed", FOOTAGE | {"repeats": 3, "batch_size": 4}, base_resolution=16,
        drop_last=True, loss_mean="token"),
    row("plan", "printed", FOOTAGE | {"batch_size": 3}, pack=True),
    row("plan", "printed", FOOTAGE | {"repeats": 9, "world_size": 2, "balance_ranks": 1}, balance_ranks=2),
    row("plan", "printed", FOOTAGE | {"repeats": 7, "batch_tokens": 13, "pack": True, "world_size": 2, "json": True}, seed=1,
        shuffle=False),
    row("plan", "files", STILL, report="report.html"),

    row(ENCODING, "cache", STILL | {"cache": "../common-cache"}, posterior="sample", cache_dtype="float32"),
    row(ENCODING, "latents", STILL | {"cache": "cache"}, vae_dtype="bfloat16"),
    row(ENCODING, "cache", PLANNER | {"planner": None, "vit_resolution": None}, planner="../planner"),
    row(ENCODING, "cache", PLANNER | {"vit_fps": 16}, system_prompts="../system.json", vit_resolution=84,
        vit_fps=2, vit_frames=2),
    row(ENCODING, "workers", STILL | {"cache": "cache", "decode_workers": 1}, decode_workers=2),
    row(ENCODING, "files", STILL | {"cache": "../common-cache"}, cache="elsewhere"),
    row("encode", "printed", STILL, json=True),
    row("encode", "printed", STILL | {"cache": "cache"}, part="0/2"),
    row("train", "ending", {"data": "../parts"}, partial=True),

    row("train", "files", {}, output="elsewhere", model="tiny:hunyuan-video", method="full", lora_rank=2,
        lora_alpha=1, lora_targets="to_q", init_lora="../lora", denoiser_file="../denoiser.safetensors",
        precision="bf16", fp8_base=True, learning_rate=0.1, lr_warmup_steps=5, adam_epsilon=1,
        weight_decay=0.5, max_grad_norm=1e-9, timesteps="mode", shift=9, min_sigma=0.5, max_sigma=0.5,
        loss_weighting="bell", batch_size=2, batch_tokens=64, batches_per_step=2, seed=1, shuffle=False,
        save=False, eval_samples=1, profile_step=1, caption_dropout=1, stats_dir="stats", trackers="tensorboard"),
    row("train", "files", FEW, steps=2, synthetic_samples=4, adam_beta1=0.1, adam_beta2=0.1, lr_schedule="linear",
        lr_scaling="linear", base_resolution=16, pack=True, loss_mean="token", drop_last=True, checkpoint_every=2),
    row("train", "files", FEW | {"shuffle": "shards"}, shuffle=True, shuffle_buffer_bytes=2**20),
    row("train", "files", {"synthetic_samples": 1, "steps": None, "epochs": 1}, epochs=2),
    row("train", "files", {"steps": 2, "lr_schedule": "linear", "checkpoint_every": 1, "eval_samples": 1},
        lr_final_share=0.5, keep_checkpoints=1, eval_every=1),
    row("train", "files", {"steps": 3, "batches_per_step": 2}, balance_ranks=2),
    row("train", "files", {"timesteps": "logit-normal", "shift": 2}, logit_mean=1, logit_std=2, shift_tokens=1),
    row("train", "files", {"timesteps": "mode"}, mode_scale=0.5),
    row("train", "files", {"method": "full", "precision": "bf16"}, master_weights=False),
    row("train", "files", {"model": EXPERTS}, experts="low"),
    row("train", "files", {"model": EXPERTS, "experts": "low"}, denoiser_file="../denoiser.safetensors",
        second_denoiser_file="../denoiser.safetensors"),
    row("train", "files", STILL | {"cache": None}, from_pixels=True),
    row("train", "files", PIXELS, flip=1, crop_scale="0.3,0.3"),
    row("train", "files", PIXELS | {"crop_scale": "0.3,0.3"}, crop_ratio="2,2"),
    row("train", "files", {"data": "../edit-cache", "batch_size": 4, "max_source_id": 1}, image_dropout=1,
        video_dropout=1, max_latent_frames=1, max_source_id=5, interpolate_source_ids=False),
    row("train", "files", {"steps": 2, **PROMPTED}, sample_every=1),
    row("train", "workers", PIXELS | {"num_threads": 1}, num_threads=2, prefetch=7, decode_processes=1),
    row("train", "operators", {}, recompute=1, attention="math"),
    row("train", "operators", {"recompute": 1}, keep_attention=True),
    row("train", "operators", {"pack": True}, pad_multiple=64),
    row("train", "printed", {}, dry_run=True, log_format="none", gpu_gb=24, fit=24),
    row("train", "printed", DRY, json=True, gpu="RTX 4090", world_size=2, host_gb=1, memory_cap_gb=1),
    row("train", "printed", DRY | {"model": "wan2.1-t2v"}, peak_tflops=100, offload_blocks=0.5),
    row("train", "ending", {"data": "synthetic:1x48x48", "output": "copy-of-lora", "steps": 2}, new_data=True),
    row("train", "ending", {"data": "../edit-cache"}, device="nowhere"),

    row("sample train", "pictures", PROMPTED, prompt="a gull", prompt_file="../prompts.txt", negative_prompt="dark",
        sample_source="../still/a.png", sample_frames=5, sample_height=48, sample_width=48, sample_steps=2,
        sample_guidance=20, sample_seed=1),
    row("sample train", "pictures", PROMPTED | {"model": I2V, "sample_image": "../still/a.png"},
        sample_image="../masks/a.png"),
    row("sample", "pictures", {}, model="tiny:sdxl", weights="../lora", output="kite.png", precision="bf16",
        denoiser_file="../denoiser.safetensors", fp8_base=True),
    row("sample", "pictures", {"model": EXPERTS, "sample_steps": 4}, second_denoiser_file="../denoiser.safetensors"),
    row("sample", "printed", {}, fit=24),
    row("sample encode", "ending", {"data": "../still", "cache": "cache"}, device="nowhere"),

    row("sweep", "printed", {}, file="../other-sweep.yaml", output="elsewhere", dry_run=True, warmup_steps=1),
    row("sweep", "commands", {}, processes=2),
    row("cache", "printed", {"action": "info"}, action="verify", folder="../edit-cache", json=True),
    row("cache", "printed", {"action": "gc", "folder": "copy-of-cache"}, keep=1, drop="{oldest}", dry_run=True),
    row("cache", "files", {"action": "import", "folder": "../nemo", "cache": "new"}, cache="elsewhere"),
    row("cache", "ending", {"action": "import", "folder": "../nemo", "cache": "new"}, model="tiny:sdxl"),
    row("cache", "pictures", {"action": "preview", "output": "seen"}, output="elsewhere", samples=1,
        manifest="{oldest}"),
    row("cache", "ending", {"action": "preview", "output": "seen"}, device="nowhere"),
    row("proxy", "videos", {}, data="../footage", output="elsewhere", short_side=16, gop=2, crf=40),
    row("proxy", "printed", {}, json=True),
    row("proxy", "files", {}, keep_audio=True),
    row("download", "printed", {}, model="tiny:sdxl", only="latent"),
    row("check", "first line", {"processes": 2}, model="sdxl", processes=3),
    row("check", "ending", {"processes": 2}, device="nowhere"),
    row("demo", "catalog", {"data": "../footage"}, data="../still"),
    row("demo", "first files", {"data": "../still"}, output="elsewhere"),
]

# Only a GPU, several ranks, a compiler, a remote store or lost shards show these, as the named tests do.
ELSEWHERE = {
    "train": {
        "save_dtype": "training/test_runs.py::test_files_say_what_they_are",
        "resume_from": "training/test_runs.py::test_a_branch_deletes_nothing_and_goes_on_after_a_stop",
        "sharding": "gpu/test_layouts.py::test_two_ranks_train_and_resume_as_one_does",
        "shard_ranks": "gpu/test_layouts.py::test_two_ranks_train_and_resume_as_one_does",
        "sequence_ranks": "gpu/test_layouts.py::test_two_ranks_train_and_resume_as_one_does",
        "compile": "gpu/test_speed_options.py::test_compiled",
        "activation_budget": "options/test_every_option.py::test_the_compiler_gets_the_budget",
        "optimizer": "training/test_memory.py::test_the_8_bit_optimizer_is_small_close_and_resumes_exactly",
        "optimizer_args": "training/test_optimizers.py::test_stopped_after_every_step_it_is_the_librarys_own_bit_for_bit",
        "ema_decay": "training/test_optimizers.py::test_a_run_resumes_exactly_and_evaluates_what_it_exports",
        "lokr_factor": "families/test_variants.py::test_both_files_hold_the_change_that_was_trained",
        "local_copy": "options/test_every_option.py::test_a_run_keeps_a_local_copy_within_its_limit",
        "local_copy_bytes": "options/test_every_option.py::test_a_run_keeps_a_local_copy_within_its_limit",
        "checksums": "cache/test_damage.py::test_checking_can_be_turned_off",
        "max_failures": "options/test_every_option.py::test_a_run_stops_at_its_budget_of_failures",
    },
    "caption": dict.fromkeys(
        ("output", "server", "captioner", "prompt"), "captioning/test_caption_command.py::test_each_clip_is_described_from_its_own_frames_once"
    ) | {
        "caption_frames": "captioning/test_caption_command.py::test_other_ways_to_cut_are_followed",
        "requests": "captioning/test_caption_command.py::test_a_slow_answer_holds_up_no_other",
        "device": "captioning/test_local_captioner.py::test_a_real_model_names_what_it_sees",
    },
    "plan": {"save": "planning/test_saved.py::test_the_commands_take_a_saved_plan"},
    "sample": {
        "offload_blocks": "options/test_every_option.py::test_sampling_offloads_where_it_can",
        "second_weights": "training/test_runs.py::test_sampling_takes_a_pair_of_files_and_a_strength",
        "lora_strength": "training/test_runs.py::test_sampling_takes_a_pair_of_files_and_a_strength",
    },
    "sweep": {"skip_larger": "sweep/test_sweep.py::test_out_of_memory_skips_only_larger_runs_that_are_otherwise_equal"},
}
for _command in ("encode", "train", "sample"):
    ELSEWHERE[_command] = ELSEWHERE.get(_command, {}) | dict.fromkeys(
        ("vae_file", "text_encoder_file", "image_encoder_file"),
        "training/test_own_files.py::test_each_command_reads_each_encoder_from_its_file")

for _command in ("scan", "plan", "encode", "train"):
    ELSEWHERE[_command] = ELSEWHERE.get(_command, {}) | dict.fromkeys(
        ("default_caption", "regularization"), "datasets/test_captions.py::test_what_stands_in_for_a_caption"
    ) | dict.fromkeys(
        ("shuffle_tags", "keep_tags", "tag_variants"), "datasets/test_captions.py::test_shuffled_tags_keep_the_first_and_the_trigger"
    ) | {"tag_dropout": "datasets/test_captions.py::test_tags_are_dropped_at_their_rate_and_the_trigger_goes_first"}

# Each option is named, with these words, in a warning.
WARNINGS = [
    row("train", "the data is encoded already", {}, default_caption="a", regularization=True, shuffle_tags=True,
        tag_dropout=0.5, keep_tags=1, tag_variants=2),
    row("train", "on regularisation images", {"data": "../still", "regularization": True}, trigger="a"),
    row("train", "the data is encoded already", {}, layout="folder", encoding="gbk", split="test",
        caption_prefix="a", trigger="a", caption_extension=".a", caption_lines="first", caption_column="a", path_column="a",
        where="a > 1", exclude="a", columns="a", media_root="a", subset_file="a", edits="a", frame_folders=True, masks="a", control="a", verify=True,
        trust_table=True,
        scan_workers=1, time_limit_seconds=1, resolution=32, upscale=True, background="0,0,0", repeats=2,
        max_file_bytes=1, num_clips=2, posterior="sample", cache_dtype="float32", vae_dtype="float32",
        decode_workers=1, planner="a", system_prompts="a", clean=True, crop_borders=True, drop_duplicates=True),
    row("train sweep", "the data is encoded already", {"data": "../cache"}, height=32, width=32, holdout=0.5),
    row("train", "the data is encoded already", {"data": "../cache"}, short_side=32),
    row("train", "the data is encoded already", {"data": "synthetic:", "frames": 1, "resolution": 32}, fps=8),
    row("train", "the data is encoded already", {}, max_pixels=1024),
    row("train", "and no prompt is sampled", {"model": I2V}, vae_file="../i2v/vae/wan_2.1_vae.safetensors",
        text_encoder_file="../i2v/text_encoders/umt5_xxl_fp8_e4m3fn_scaled.safetensors",
        image_encoder_file="../i2v/clip_vision/clip_vision_h.safetensors"),
    row("plan", "the data has no videos", STILL, split_shots=True),
    row(PLANNING, "the data has no videos", STILL, frames=5, clips="chunks", fps=8, short="pad", every_length=True),
    row("plan", "the data has no videos", STILL | {"clips": "random"}, frame_step=2, keyframe_starts=True),
    row("plan", "the data has no videos", STILL, spacing="vjepa2"),
    row("plan", "the data has no videos", STILL | {"model": None}, audio_rate=16000),
    row("plan", "the samples have sources", EDITS | {"model": None}, audio_rate=16000),
    row("plan", "the data has no images", {"data": "../videos", "model": None, "frames": 4}, stills_as_clips=True),
    row(PLANNING, "with `clips='stills'`", FOOTAGE | {"clips": "stills"}, duration_seconds=1, frames=9),
    row(PLANNING, "with `clips='whole'`", FOOTAGE | {"clips": "whole"}, fps=8),
    row(PLANNING, "fixed `height`", FOOTAGE | {"resolution": None, "height": 32, "width": 32}, buckets="nemo",
        pixel_multiple=32),
    row(PLANNING, "have no sources", FOOTAGE, reference_resolution=32),
    row(PLANNING, "several lengths", FOOTAGE | {"frames": "1,5"}, every_length=True),
    row(PLANNING, "'even' or 'stills'", FOOTAGE, clips_per_video=2),
    row(PLANNING, "`clips='sliding'`", FOOTAGE, clip_stride=2),
    row("plan", "with `short_side`", {"data": "../footage", "model": None, "short_side": 20}, pixel_multiple=8),
    row("plan", "with `short_side=0`", {"data": "../footage", "model": None, "short_side": 0}, upscale=True),
    row(PLANNING, "`num_clips` is above 1", FOOTAGE, clip_overlap=True),
    row(PLANNING, "holds out none", FOOTAGE, holdout=0.0001),
    row("plan", "the same in any order", FOOTAGE, seed=1, shuffle=False),
    row("plan train", "a step has one batch", FOOTAGE, balance_ranks=2),
    row(ENCODING, "without `planner`", STILL, vit_resolution=84, vit_fps=1, vit_frames=2),
    row("train", "uses no cache", PIXELS, cache="a", cache_dtype="float32", decode_workers=1, checksums=False),
    row("train", "synthetic data is not stored", {}, checksums=False),
    row("train", "packs nothing", PIXELS, pad_multiple=8),
    row("train", "without `shuffle='shards'`", {}, shuffle_buffer_bytes=2**20),
    row("train", "without `crop_scale`", PIXELS, crop_ratio="1,1"),
    row("train", "without `from_pixels`", {}, decode_processes=1),
    row("train", "is not synthetic", STILL, synthetic_samples=3),
    row("train sweep", "with `method='full'`", {"method": "full"}, lora_rank=16, lora_alpha=1, lora_targets="to_q"),
    row("train", "`init_lora` brings", {"init_lora": "../lora"}, lora_rank=16, lora_alpha=1, lora_targets="to_q"),
    row("train", "with Adafactor", {"optimizer": "adafactor"}, adam_beta1=0.5, adam_beta2=0.5, adam_epsilon=1),
    row("train", "with an import path", {"optimizer": "torch.optim.SGD"}, adam_beta1=0.5, adam_beta2=0.5, adam_epsilon=1),
    row("train", "Muon trains every weight", {"optimizer": "muon"}, adam_beta1=0.5, adam_beta2=0.5, adam_epsilon=1),
    row("train", "without `method='lokr'`", {}, lokr_factor=2),
    row("train", "without `method='full'`", {}, master_weights=False),
    row("train", "computes in fp32", {"method": "full"}, master_weights=False),
    row("train", "expert is not used", {"model": EXPERTS, "experts": "high"},
        second_denoiser_file="../denoiser.safetensors"),
    row("sample", "has trained weights", {"weights": "../full"}, denoiser_file="../denoiser.safetensors"),
    row("train sample", "no memory of its own", {}, offload_blocks=0.5),
    row("train", "within `lr_warmup_steps`", {"lr_warmup_steps": 5}, lr_schedule="cosine", lr_final_share=0.5),
    row("train", "a constant `lr_schedule`", {}, lr_final_share=0.5),
    row("train", "under `batch_tokens`", {"batch_tokens": 64}, lr_scaling="sqrt"),
    row("train", "a step has one sample", {}, lr_scaling="sqrt"),
    row("train sweep", "`timesteps='logit-normal'`", {}, logit_mean=1, logit_std=2),
    row("train", "`timesteps='mode'`", {}, mode_scale=1),
    row("train sweep", "with `save=False`", {"save": False}, checkpoint_every=5, keep_checkpoints=5),
    row("train", "with `save=False`", {"save": False}, save_dtype="float16"),
    row("train", "with `method='full'`", {"method": "full"}, save_dtype="float16"),
    row("train", "with `eval_samples=0`", {}, eval_every=5),
    row("train", "without a `prompt`", {}, sample_every=5, negative_prompt="a", sample_image="a", sample_guidance=2,
        sample_seed=1, **SMALL),
    row("train", "without a `prompt`", {}, sample_source="a"),
    row("sample train", "at a guidance of 1", PROMPTED | {"sample_guidance": 1}, negative_prompt="dark"),
    row("sample", "sets its own", {"prompt": None, "prompt_file": "../prompts.txt"}, sample_seed=1),
    row("train sweep", "in a single process", {}, sharding="hybrid", shard_ranks=1),
    row("train", "no block is recomputed", {}, keep_attention=True),
    row("train", "no remote cache", {}, local_copy="a", local_copy_bytes=5),
    row("train", "DATA is no cache", {}, partial=True),
    row("train", "without `local_copy`", {}, local_copy_bytes=5),
    row("train", "of a tiny model", {}, peak_tflops=100),
    row("train", "not among those to run", {}, profile_step=2),
    row("train", "no checkpoint to resume", {}, new_data=True),
    row("train", "no step is left", {"output": "copy-of-lora"}, new_data=True),
    row("cache", "on info", {"action": "info"}, keep=1, drop="a", cache="a", model=WAN, output="a", samples=8,
        manifest="a", device="cpu"),
    row("check", "beyond its kind", {}, device="cpu:0"),
]

# Each option alone is refused, by its name.
REFUSALS = [
    row("encode train", "", STILL, stills_as_clips=True, short_side=32, keyframe_starts=True, planner="../planner",
        system_prompts="../system.json", where="a > 1"),
    row("train", "", {}, gpu="T4", world_size=2, host_gb=8, json=True, experts="low", sequence_ranks=2,
        second_denoiser_file="../denoiser.safetensors", activation_budget=0.5, memory_cap_gb=1, flip=1,
        crop_scale="1,1", image_dropout=1, video_dropout=1, max_latent_frames=1, max_source_id=1,
        interpolate_source_ids=False, shift_tokens=1, pad_multiple=8, from_pixels=True, cache="a"),
    row("sweep", "", {"file": "../still"}, processes=2, output="a", steps=9),
    row("cache", "", {"action": "verify"}, dry_run=True),
]
# fmt: on
