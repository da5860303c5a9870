"""How the contract test drives LTX-2's stock pipelines."""

import functools

import torch
from diffusers import LTX2Pipeline

from support.families import Case

UNGUIDED = {
    f"{stream}{name}": value
    for stream in ("", "audio_")
    for name, value in (
        ("guidance_scale", 1),
        ("stg_scale", 0),
        ("modality_scale", 1),
        ("guidance_rescale", 0),
    )
}
# The pipeline also states what follows from the others, and masks that hide nothing.
_IMPLIED = ("num_frames", "height", "width", "fps", "audio_coords", "audio_timestep")
_EMPTY_MASKS = ("encoder_attention_mask", "audio_encoder_attention_mask")

_case = functools.partial(
    Case,
    latents=lambda tokens, shape: LTX2Pipeline._unpack_latents(tokens, *shape[2:]),
    output=LTX2Pipeline._pack_latents,
    further_outputs=lambda arguments: [arguments["audio_hidden_states"]],
    batch_of_call=lambda arguments: {"noisy_audio": arguments["audio_hidden_states"]},
    comparable=lambda given: {name: given[name] for name in given.keys() - {*_IMPLIED, *_EMPTY_MASKS}},
)
_SOUND = {"noisy_audio": torch.randn(1, 9, 16, generator=torch.Generator().manual_seed(0))}

CASES = {
    "ltx-2": _case(call=UNGUIDED | {"frame_rate": 30.0}, batch=_SOUND | {"fps": torch.tensor([30.0])}),
    "ltx-2 from an image": _case(
        call=UNGUIDED | {"image_crf": 0},
        image=True,
        pipeline_class="LTX2ImageToVideoPipeline",
        batch=_SOUND | {"first_frame_given": torch.tensor([True])},
    ),
}
