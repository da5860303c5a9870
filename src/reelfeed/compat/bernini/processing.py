"""Bernini's entry point: one stored row to one sample, through the caller's own template and functions."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from reelfeed.compat.bernini.keys import bernini_keys
from reelfeed.compat.bernini.rows import KINDS, UNLOADABLE, load_tensor
from reelfeed.editing import Dropout, Medium, build_sequence
from reelfeed.editing.sequence import assign_source_ids, seeded_generator
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.settings import Settings, setting

_GENERATED = ("image_gen", "frame_gen", "video_gen")
_ZERO = torch.tensor(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Arguments(Settings):
    """Checks the numbers under Bernini's names."""

    text_dropout_rate: float = setting(0.0, "", minimum=0, maximum=1)
    img_dropout_rate: float = setting(0.0, "", minimum=0, maximum=1)
    video_dropout_rate: float = setting(0.0, "", minimum=0, maximum=1)
    max_vae_frames: int | None = setting(None, "", minimum=1)
    noise_sigma: float = setting(0.0, "", minimum=0, maximum=1)
    noise_sigma_low: float | None = setting(None, "", minimum=0, maximum=1)
    vit_mask_ratio: float = setting(1.0, "", minimum=0, maximum=1)
    max_trained_src_id: int = setting(5, "", minimum=1)
    seed: int = setting(0, "", minimum=0)


def bernini_process_sample(
    sample: Mapping[str, Any],
    processor: Any,
    chat_template: Any,
    position_id_func: Callable[..., Any],
    vae_rope_func: Callable[..., Tensor] | None,
    vae_latent_mean: Tensor,
    vae_latent_std: Tensor,
    text_dropout_rate: float,
    img_dropout_rate: float,
    video_dropout_rate: float,
    max_vae_frames: int | None = None,
    noise_sigma: Tensor | float = _ZERO,
    noise_timestep: Tensor | float = _ZERO,
    noise_sigma_low: Tensor | float | None = None,
    noise_timestep_low: Tensor | float | None = None,
    vit_mask_ratio: float = 1.0,
    interpolate_src_id: bool = True,
    max_trained_src_id: int = 5,
    **kwargs: Any,
) -> list[dict[str, Any]]:
    """Takes the place of Bernini's function of this name, with the same arguments.

    All that is random follows from one seed, which is drawn from torch's global generator unless you pass
    `seed`. Other keywords, such as `source_name` and `neg_prompt`, go to `chat_template.encode_messages`.

    Returns:
        A list of one dict: what the template gives, and the planner's and the denoiser's inputs.
    """
    seed = kwargs.pop("seed", None)
    numbers = {
        "text_dropout_rate": text_dropout_rate,
        "img_dropout_rate": img_dropout_rate,
        "video_dropout_rate": video_dropout_rate,
        "max_vae_frames": max_vae_frames,
        "noise_sigma": noise_sigma,
        "noise_sigma_low": noise_sigma_low,
        "vit_mask_ratio": vit_mask_ratio,
        "max_trained_src_id": max_trained_src_id,
        "seed": torch.randint(2**62, ()) if seed is None else seed,
    }
    given = _Arguments.from_options({name: _as_number(value) for name, value in numbers.items()})
    dropout = Dropout.draw(
        given.seed, given.text_dropout_rate, given.img_dropout_rate, given.video_dropout_rate
    )
    task_name = (kwargs.get("source_name") or "").partition("$")[0].lower()

    messages = _read_messages(sample)
    grids = _check_counts(sample, messages)
    patches_per_token = dict.fromkeys(grids, processor.image_processor.merge_size**2)
    encoded = chat_template.encode_messages(
        messages,
        {kind: own.prod(1) // patches_per_token[kind] for kind, own in grids.items()},
        task_name,
        drop_text=int(dropout.text),
        drop_video=int(dropout.videos),
        drop_img=int(dropout.images),
        vit_mask_ratio=given.vit_mask_ratio,
        **kwargs,
    )
    keys: dict[str, Any] = {
        name: value if isinstance(value, str) else torch.as_tensor(value) for name, value in encoded.items()
    }
    if "tgt_vit_mask" in keys:  # The template chose these with NumPy's global generator.
        mask = keys["tgt_vit_mask"].sort().values
        order = torch.randperm(len(mask), generator=seeded_generator(given.seed, "mask", torch.device("cpu")))
        keys["tgt_vit_mask"] = mask[order]
    _add_planner_inputs(keys, sample, grids, patches_per_token, position_id_func)

    media = _take_media(keys, sample, dropout, vae_latent_mean, vae_latent_std)
    keys |= _denoiser_inputs(media, given, bool(interpolate_src_id), vae_rope_func)
    for name, timestep in (("timesteps", noise_timestep), ("timesteps_low", noise_timestep_low)):
        if timestep is not None:
            keys[name] = torch.tensor([timestep])
    return [keys | {"num_tokens": keys["vae_seqlen"] + keys["mllm_seqlen"], "task_name": task_name}]


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _read_messages(sample: Mapping[str, Any]) -> list[dict[str, Any]]:
    try:
        return [
            {"has_loss": 1} | message if message["type"] in _GENERATED else message
            for message in json.loads(sample["inputs"])
        ]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ReelfeedError(
            f"The row's `inputs` must be a JSON list of messages, each with a type ({error!r}). Mend the row."
        ) from None


def _column(sample: Mapping[str, Any], name: str) -> Sequence[Any]:
    return () if sample.get(name) is None else sample[name]


def _load(sample: Mapping[str, Any], column: str, number: int) -> Tensor:
    saved = sample[column][number]
    tensor: Tensor | None = saved if isinstance(saved, Tensor) else load_tensor(saved, device=None)
    if tensor is None:
        raise ReelfeedError(f"The row's {column}[{number}] cannot be used. {UNLOADABLE}")
    return tensor


def _check_counts(sample: Mapping[str, Any], messages: list[dict[str, Any]]) -> dict[str, Tensor]:
    """For each kind of media that the row has, the ViT's grids: (items, 3)."""
    grids, types = {}, [message["type"] for message in messages]
    for kind, own_types in zip(
        KINDS, (("image", "image_gen"), ("video", "frame_gen", "video_gen")), strict=True
    ):
        wanted = sum(map(types.count, own_types))
        for column in (f"{kind}_embeds", f"{kind}_grid_thw", f"{kind}_vae_latents"):
            if (found := len(_column(sample, column))) != wanted:
                raise ReelfeedError(
                    f"The row has {wanted} {kind} messages and {found} {column}. Encode the row again."
                )
        if wanted:
            grids[kind] = torch.tensor([list(map(int, grid)) for grid in sample[f"{kind}_grid_thw"]])
    return grids


def _add_planner_inputs(
    keys: dict[str, Any],
    sample: Mapping[str, Any],
    grids: Mapping[str, Tensor],
    patches_per_token: Mapping[str, int],
    position_id_func: Callable[..., Any],
) -> None:
    """The features of the media that the template kept, and the positions of all its tokens."""
    kinds = [KINDS[int(each)] for each in keys.pop("vit_type_list")]
    features, kept = [], {kind: list[int]() for kind in KINDS}
    for kind, number in zip(kinds, keys.pop("vit_img_and_vid_id_list").tolist(), strict=True):
        features.append(_load(sample, f"{kind}_embeds", number))
        kept[kind].append(number)
        if len(features[-1]) != grids[kind][number].prod() // patches_per_token[kind]:
            raise ReelfeedError(
                f"The row's {kind}_embeds[{number}] has the shape {tuple(features[-1].shape)} for the grid "
                f"{grids[kind][number].tolist()}. Encode the row again."
            )
    if features:
        keys["visual_embeds"] = torch.cat(features)
    positions, *_ = position_id_func(
        input_ids=keys["input_ids"][None],
        attention_mask=keys["attention_mask"][None],
        **{f"{kind}_grid_thw": grids[kind][own] if own else None for kind, own in kept.items()},
    )
    keys["position_ids"] = positions.squeeze(1).clone()  # (3, L)
    keys["mllm_seqlen"] = keys["attention_mask"].sum().reshape(1)


def _take_media(
    keys: dict[str, Any], sample: Mapping[str, Any], dropout: Dropout, mean: Tensor, std: Tensor
) -> list[Medium]:
    """Those that stay, normalised and in the order of the conversation."""
    waiting = {}
    for name in KINDS:
        roles = enumerate(map(bool, keys.pop(f"{name}_target_mask").tolist()))
        waiting[name] = [(number, role) for number, role in roles if not dropout.drops(name, role)]
    media = []
    for is_video in keys.pop("vae_type_list").tolist():
        kind: Literal["image", "video"] = "video" if is_video else "image"
        number, is_target = waiting[kind].pop(0)
        moments = _load(sample, f"{kind}_vae_latents", number)
        if moments.ndim != 5 or len(moments) != 1 or moments.shape[1] % 2:
            raise ReelfeedError(
                f"The row's {kind}_vae_latents[{number}] has the shape {tuple(moments.shape)}, and not "
                "(1, 2C, T, H, W). Encode the row again."
            )
        latents = moments[0].chunk(2)[0]
        for name, values in (("vae_latent_mean", mean), ("vae_latent_std", std)):
            # One number for each channel, in a flat tensor, would be spread along the width.
            if (shape := torch.as_tensor(values).shape).numel() > 1 and shape != (len(latents), 1, 1, 1):
                raise SettingsError(
                    f"`{name}` must have the shape ({len(latents)}, 1, 1, 1), not {tuple(shape)}."
                )
        media.append(Medium(kind, (latents - mean) / std, is_target=is_target))
    return media


def _denoiser_inputs(
    media: list[Medium], given: _Arguments, interpolate: bool, vae_rope_func: Callable[..., Tensor] | None
) -> dict[str, Tensor]:
    def rotary(positions: Tensor, source_ids: Tensor) -> Tensor:
        if vae_rope_func is None or not media:
            return torch.empty(0)
        ids = assign_source_ids([item.is_target for item in media], given.max_trained_src_id, interpolate)
        tables = [
            vae_rope_func(item.latents[None, :, : given.max_vae_frames], source_id=source_id or 0).squeeze(0)
            for item, source_id in zip(media, ids, strict=True)
            if item.latents is not None
        ]
        return torch.cat(tables, dim=1).transpose(0, 1)  # (N, 1, head_dim / 2)

    sequence = build_sequence(
        media,
        given.noise_sigma,
        seed=given.seed,
        sigma_low=given.noise_sigma_low,
        max_latent_frames=given.max_vae_frames,
        rotary=rotary,
    )
    sequence["is_target"] = sequence["is_target"].cpu()
    unwanted = ("timesteps", "num_tokens", *["input_vae_rope"] * (vae_rope_func is None))
    return {name: value for name, value in bernini_keys(sequence).items() if not name.startswith(unwanted)}
