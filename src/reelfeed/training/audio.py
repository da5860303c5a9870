"""A run's sound: the layers that a LoRA adapts with it or without, and its latents in a run on pixels."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import reelfeed as rf
from reelfeed.api.audio import frame_rates, trains_sound
from reelfeed.api.several import Mix
from reelfeed.families import Batch, Model, TextPadding
from reelfeed.families.runtime.host import HOST_MASKS, upload
from reelfeed.settings import warn_on_rank0
from reelfeed.training.options import Options

_log = logging.getLogger(__name__)


def with_silent_targets(options: Options, model: Model, mix: Mix) -> Options:
    """For a new run. Its checkpoints remember the targets, so it keeps them whatever its data becomes."""
    train = options.train
    is_open = train.method != "full" and not (train.lora_targets or train.init_lora)
    if not (is_open and model.silent_lora_targets) or any(map(trains_sound, mix.datasets)):
        return options
    _log.info("No clip has sound, so the LoRA leaves the audio layers alone.")
    return options.replace(lora_targets=model.silent_lora_targets)


def warn_of_audio_layers(options: Options, model: Model, mix: Mix, trained_names: Iterable[str]) -> None:
    """Where the user's targets, an earlier LoRA or new data do not go with the data's sound."""
    if not model.spec.audio or options.train.method == "full":
        return
    has_sound, is_adapted = any(map(trains_sound, mix.datasets)), any("audio" in n for n in trained_names)
    if is_adapted and not has_sound:
        warn_on_rank0(
            "The LoRA adapts audio layers, and no clip has sound, which can spoil the model's. For a new "
            "LoRA that leaves them alone, leave `lora_targets` and `init_lora` out."
        )
    elif has_sound and not is_adapted:
        warn_on_rank0(
            "The clips have sound, and the LoRA adapts no audio layer, so it will hardly learn it. For a new "
            "LoRA that does, leave `lora_targets` and `init_lora` out."
        )


class BatchAudioEncoder:
    """Gives a plan's batch the keys that a cache's has for sound."""

    def __init__(self, model: Model, mix: Mix, device: torch.device) -> None:
        self._plans = [each for each in mix.datasets if isinstance(each, rf.Plan)]
        self._spec, self._device, self._encode = model.spec, device, model.audio_encoder(device)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        audio, device, (count, frames) = self._spec.audio, self._device, batch["pixels"].shape[:2]
        assert audio is not None
        rates = [  # A filler has no id, and counts for nothing.
            float(frame_rates(self._plans[owner], [sample])[0] if sample >= 0 else self._spec.fps or 0)
            for owner, sample in zip(batch["dataset_id"].tolist(), batch["sample_id"].tolist(), strict=True)
        ]
        latents = []
        for row, fps in enumerate(rates):
            waveform = torch.zeros(1, 2, round(frames * audio.sample_rate / fps), device=device)
            if "audio" in batch:  # It is padded to the longest of the batch.
                heard = batch["audio"][row, :, : waveform.shape[2]]
                waveform[0, :, : heard.shape[1]] = heard
            latents.append(self._encode(waveform, int(audio.count_latents(frames, fps)))[0])
        mask = TextPadding(None).token_mask(list(map(len, latents)))
        return {
            "audio_latents": nn.utils.rnn.pad_sequence(latents, batch_first=True),
            "audio_mask": upload(mask, device),
            "has_audio": batch.get("has_audio", torch.zeros(count, dtype=torch.bool, device=device)),
            "fps": upload(torch.tensor(rates), device),
            HOST_MASKS: {**batch.get(HOST_MASKS, {}), "audio_mask": mask.numpy()},
        }
