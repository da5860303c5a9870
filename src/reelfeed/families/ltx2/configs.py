"""The configs of LTX-2's releases and of its tiny model. What they leave out has diffusers' defaults."""

from reelfeed.families.spec import Config

_DENOISER_2_0 = {
    "in_channels": 128,
    "out_channels": 128,
    "num_attention_heads": 32,
    "attention_head_dim": 128,
    "cross_attention_dim": 4096,
    "audio_in_channels": 128,
    "audio_out_channels": 128,
    "audio_num_attention_heads": 32,
    "audio_attention_head_dim": 64,
    "audio_cross_attention_dim": 2048,
    "num_layers": 48,
    "caption_channels": 3840,
    "rope_type": "split",
    "use_prompt_embeddings": True,
    "gated_attn": False,
    "audio_gated_attn": False,
    "cross_attn_mod": False,
    "audio_cross_attn_mod": False,
    "perturbed_attn": False,
}
_DENOISER_2_3 = _DENOISER_2_0 | {
    "use_prompt_embeddings": False,
    "gated_attn": True,
    "audio_gated_attn": True,
    "cross_attn_mod": True,
    "audio_cross_attn_mod": True,
    "perturbed_attn": True,
}
_DENOISER_2_5 = _DENOISER_2_3 | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}


def _connector(stream: str, heads: int, head_width: int, layers: int, is_gated: bool) -> dict[str, object]:
    return {
        f"{stream}_connector_num_attention_heads": heads,
        f"{stream}_connector_attention_head_dim": head_width,
        f"{stream}_connector_num_layers": layers,
        f"{stream}_connector_num_learnable_registers": 128,
        f"{stream}_gated_attn": is_gated,
    }


_CONNECTORS_2_0 = {
    "caption_channels": 3840,
    "text_proj_in_factor": 49,
    "rope_type": "split",
    "per_modality_projections": False,
    "proj_bias": False,
    **_connector("video", 30, 128, 2, is_gated=False),
    **_connector("audio", 30, 128, 2, is_gated=False),
}
_CONNECTORS_2_3 = _CONNECTORS_2_0 | {
    "per_modality_projections": True,
    "proj_bias": True,
    "video_hidden_dim": 4096,
    "audio_hidden_dim": 2048,
    **_connector("video", 32, 128, 8, is_gated=True),
    **_connector("audio", 32, 64, 8, is_gated=True),
}

_VAE_2_0 = {
    "latent_channels": 128,
    "block_out_channels": (256, 512, 1024, 2048),
    "layers_per_block": (4, 6, 6, 2, 2),
    "decoder_block_out_channels": (256, 512, 1024),
    "decoder_layers_per_block": (5, 5, 5, 5),
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "decoder_inject_noise": (False,) * 4,
    "upsample_type": ("spatiotemporal",) * 3,
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2, 2, 2),
    "decoder_causal": False,
    "decoder_spatial_padding_mode": "reflect",
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
_VAE_2_3 = _VAE_2_0 | {
    "block_out_channels": (256, 512, 1024, 1024),
    "layers_per_block": (4, 6, 4, 2, 2),
    "decoder_block_out_channels": (256, 512, 512, 1024),
    "decoder_layers_per_block": (4, 6, 4, 2, 2),
    "decoder_spatio_temporal_scaling": (True,) * 4,
    "decoder_inject_noise": (False,) * 5,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "upsample_residual": (False,) * 4,
    "upsample_factor": (2, 2, 1, 2),
    "decoder_spatial_padding_mode": "zeros",
}

_AUDIO_VAE = {"base_channels": 128, "ch_mult": (1, 2, 4), "num_res_blocks": 2, "latent_channels": 8}
# The defaults of either class are those of its release.
_VOCODER_2_0 = {"_class_name": "LTX2Vocoder", "hidden_channels": 1024, "output_sampling_rate": 24000}
_VOCODER_2_3 = {"_class_name": "LTX2VocoderWithBWE", "hidden_channels": 1536, "output_sampling_rate": 48000}

SCHEDULER = {
    "use_dynamic_shifting": True,
    "base_image_seq_len": 1024,
    "base_shift": 0.95,
    "max_image_seq_len": 4096,
    "max_shift": 2.05,
    "shift_terminal": 0.1,
}

CONFIGS_2_0: dict[str, Config] = {
    "model_index": {},
    "transformer": _DENOISER_2_0,
    "connectors": _CONNECTORS_2_0,
    "vae": _VAE_2_0,
    "audio_vae": _AUDIO_VAE,
    "vocoder": _VOCODER_2_0,
    "scheduler": SCHEDULER,
}
CONFIGS_2_3: dict[str, Config] = CONFIGS_2_0 | {
    "transformer": _DENOISER_2_3,
    "connectors": _CONNECTORS_2_3,
    "vae": _VAE_2_3,
    "vocoder": _VOCODER_2_3,
}
CONFIGS_2_5: dict[str, Config] = CONFIGS_2_3 | {
    "transformer": _DENOISER_2_5,
    "transformer_full": _DENOISER_2_5,
}

_TINY_RESNETS = {"resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
TINY_CONFIGS: dict[str, Config] = CONFIGS_2_3 | {
    "transformer": _DENOISER_2_3
    | dict.fromkeys(["in_channels", "out_channels", "audio_in_channels", "audio_out_channels"], 16)
    | {"num_attention_heads": 2, "attention_head_dim": 24, "cross_attention_dim": 48}
    | {"audio_num_attention_heads": 2, "audio_attention_head_dim": 16, "audio_cross_attention_dim": 32}
    | {"num_layers": 2, "caption_channels": 16},
    "connectors": _CONNECTORS_2_3
    | {"caption_channels": 16, "text_proj_in_factor": 3, "video_hidden_dim": 48, "audio_hidden_dim": 32}
    | _connector("video", 1, 48, 1, is_gated=True)
    | _connector("audio", 1, 32, 1, is_gated=True),
    "vae": _VAE_2_3
    | {"latent_channels": 16, "block_out_channels": (16, 16, 16, 16), "layers_per_block": (1,) * 5}
    | {"decoder_block_out_channels": (8, 16, 16, 32), "decoder_layers_per_block": (1,) * 5},
    # diffusers gives the latents' statistics as many entries as `base_channels`.
    "audio_vae": {"base_channels": 16, "ch_mult": (1, 1, 1), "num_res_blocks": 1, "latent_channels": 1},
    "vocoder": _VOCODER_2_0 | {"hidden_channels": 32} | _TINY_RESNETS,
}
