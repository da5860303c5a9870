"""Answers to unknown flags: ours in place of another trainer's, or the one that was misspelt."""

import difflib
from collections.abc import Collection

# Our option, what to know about it, and its names in kohya's scripts, musubi-tuner and diffusers' examples.
TRANSLATIONS = (
    ("model", "", "pretrained_model_name_or_path dit"),
    ("model", "The low-noise file is found beside it, or given as --second-denoiser-file.", "dit_high_noise"),
    ("vae_file", "", "vae ae"),
    (
        "text_encoder_file",
        "Give it once for each.",
        "t5 t5xxl clip_l text_encoder text_encoder1 text_encoder2",
    ),
    ("image_encoder_file", "", "clip"),
    ("output", "", "output_dir"),
    ("steps", "", "max_train_steps"),
    ("epochs", "", "max_train_epochs num_train_epochs"),
    ("batch_size", "", "train_batch_size"),
    ("batches_per_step", "It counts the batches of all GPUs.", "gradient_accumulation_steps"),
    ("recompute", "It is a share of the blocks, and 1 by default on a GPU.", "gradient_checkpointing"),
    ("offload_blocks", "It is a share from 0 to 1, and --fit auto chooses it.", "blocks_to_swap"),
    ("fp8_base", "It always stores scales.", "fp8 fp8_scaled fp8_base_unet"),
    ("precision", "", "mixed_precision"),
    ("master_weights", "Set it to false.", "full_bf16 full_fp16"),
    ("lora_rank", "", "network_dim rank"),
    ("lora_alpha", "", "network_alpha"),
    ("lora_targets", "", "lora_layers"),
    ("init_lora", "", "network_weights"),
    ("optimizer", "It takes a name, such as prodigy, or an import path.", "optimizer_type use_8bit_adam"),
    ("learning_rate", "", "lr unet_lr"),
    ("lr_schedule", "", "lr_scheduler"),
    ("lr_final_share", "", "lr_scheduler_min_lr_ratio"),
    ("lr_scaling", "", "scale_lr"),
    ("weight_decay", "", "adam_weight_decay"),
    ("timesteps", "", "timestep_sampling"),
    ("loss_weighting", "--timesteps sets how noise levels are drawn.", "weighting_scheme"),
    ("shift", "", "discrete_flow_shift"),
    ("min_sigma", "It runs from 0 to 1.", "min_timestep"),
    ("max_sigma", "It runs from 0 to 1.", "max_timestep"),
    ("checkpoint_every", "It counts steps.", "save_every_n_steps save_every_n_epochs checkpointing_steps"),
    (
        "keep_checkpoints",
        "It counts checkpoints.",
        "save_last_n_steps save_last_n_epochs checkpoints_total_limit",
    ),
    ("prompt", "", "validation_prompt"),
    ("prompt_file", "", "sample_prompts"),
    (
        "sample_every",
        "It counts steps.",
        "sample_every_n_steps sample_every_n_epochs validation_epochs validation_steps",
    ),
    ("sample_steps", "", "infer_steps num_inference_steps"),
    ("sample_guidance", "It is for samples only.", "guidance_scale"),
    ("weights", "", "lora_weight"),
    ("trackers", "", "log_with report_to"),
    ("trigger", "It goes into every caption.", "instance_prompt trigger_word"),
    ("caption_dropout", "", "caption_dropout_rate"),
    ("repeats", "", "dataset_repeats num_repeats"),
    ("regularization", "", "is_reg"),
    ("shuffle_tags", "", "shuffle_caption shuffle_tokens"),
    ("tag_dropout", "", "caption_tag_dropout_rate token_dropout_rate"),
    ("keep_tags", "", "keep_tokens"),
    ("frames", "", "target_frames"),
    ("clips", "", "frame_extraction"),
    ("flip", "It is a share, and needs --from-pixels.", "flip_aug random_flip"),
    ("masks", "", "masked_loss"),
    ("attention", "", "sdpa xformers flash_attn sage_attn enable_xformers_memory_efficient_attention"),
    ("compile", "", "torch_compile"),
    ("num_threads", "", "max_data_loader_n_workers dataloader_num_workers"),
    ("config", "", "config_file"),
)
# What takes no flag here, and its names there.
WITHOUT_FLAG = (
    (
        "Give the dataset, or its TOML file, as DATA, right after the command.",
        "dataset_config train_data_dir instance_data_dir dataset_name",
    ),
    (
        "A run resumes by itself if --output holds a checkpoint, so leave it out.",
        "resume resume_from_checkpoint",
    ),
    (
        "Give the folder as DATA, or as `data` in a recipe.",
        "folder_path image_dir image_directory video_directory",
    ),
    ("List that folder under a recipe's datasets, with `regularization: true`.", "reg_data_dir"),
    ("--model says which model this is, so leave it out.", "task"),
    (
        "Latents and text are always cached, so leave it out.",
        "cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk",
    ),
    ("Samples are always sorted into buckets, so leave it out.", "enable_bucket"),
    ("Small files are enlarged only with --upscale, so leave it out.", "bucket_no_upscale"),
    ("A LoRA is trained unless --method is full, so leave it out.", "network_module"),
    (
        "Checkpoints always hold what resuming needs, as safetensors, so leave it out.",
        "save_state save_model_as",
    ),
    ("The loader's threads always stay, so leave it out.", "persistent_data_loader_workers"),
    ("The files in --output have fixed names, so leave it out.", "output_name logging_dir"),
)


def answer(word: str, known: Collection[str]) -> str:
    """The remedy for an unknown flag or recipe key, in the same spelling. It is empty if no guess is good."""
    name, is_flag = _plain(word), word.startswith("-")
    ours = {_plain(each): each for each in known if each.startswith("--") == is_flag}
    for option, remark, theirs in TRANSLATIONS:
        if name in theirs.split() and option in ours:
            return f"Use {ours[option]}. {remark}".rstrip()
    for remedy, theirs in WITHOUT_FLAG:
        if name in theirs.split():
            return remedy
    close = difflib.get_close_matches(name, ours, n=1, cutoff=0.8)
    return f"Did you mean {ours[close[0]]!r}?" if close else ""


def _plain(word: str) -> str:
    return word.partition("=")[0].lstrip("-").replace("-", "_").lower()
