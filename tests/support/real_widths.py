"""Runs at a family's real width, to compare the memory that is forecast with what is counted."""

import contextlib
import copy
from unittest import mock

from reelfeed.families.registry import find_family

SHAPES = {
    "wan2.1-t2v": "81x480x832",
    "wan2.1-i2v": "33x480x832",
    "wan2.2-t2v": "33x480x832",
    "wan2.2-i2v": "17x480x832",
    "wan2.2-ti2v": "49x704x1280",
    "hunyuan-video": "33x480x832",
    "hunyuan-video-1.5": "33x480x832",
    "mochi-1": "37x480x832",
    "flux-dev": "1x1024x1024",
    "qwen-image": "1x1024x1024",
    "z-image": "1x1024x1024",
    "krea-2": "1x1024x1024",
    "sdxl": "1x1024x1024",
    "flux2-klein": "1x1024x1024",
    "flux2-dev": "1x1024x1024",
    "qwen-image-edit": "1x1024x1024",
    "ltx-2": "49x512x768",
}
MEMORY_FLAGS = {
    "default": {},
    "no recomputation": {"recompute": 0},
    "half recomputed, attention kept": {"recompute": 0.5, "keep_attention": True},
    "fp8, half offloaded": {"fp8_base": True, "offload_blocks": 0.5},
    "all offloaded": {"offload_blocks": 1},
    "fp16, batch of two": {"precision": "fp16", "batch_size": 2},
    "full": {"method": "full"},
    "full in bf16, accumulating": {"method": "full", "master_weights": False, "batches_per_step": 2},
    "packed": {"pack": True, "batch_size": 2},
}
LEAN = {"save": False, "eval_samples": 0, "synthetic_samples": 4}


@contextlib.contextmanager
def shallow(family, num_blocks):
    """`random:<family>` gets this many blocks of each kind."""
    cls = find_family(family)
    configs = copy.deepcopy(cls.real_configs)
    denoiser = configs[cls.denoiser_components[0]]
    depths = ("num_layers", "num_single_layers", "n_layers")
    denoiser.update({key: num_blocks for key in depths if key in denoiser})
    if family == "sdxl":
        denoiser.update(transformer_layers_per_block=(1, 1, num_blocks), layers_per_block=1)
    with mock.patch.object(cls, "real_configs", configs):
        yield
