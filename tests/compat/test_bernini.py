"""`bernini_process_sample`, with stand-ins for the template and the functions that Bernini's callers pass."""

import inspect
import io
import json
import math
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed.compat.bernini import bernini_process_sample

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/bernini_pack.json").read_text())["cases"]
CASES = {case["name"]: case for case in GOLDEN}
OWN_KEYS = {"input_ids", "attention_mask", "text_content", "tgt_vit_mask", "vision_start_indices"}
OWN_KEYS |= {"position_ids", "mllm_seqlen", "timesteps", "num_tokens", "task_name"}


class Template:
    """Gives one token for the text, and then those of the media that it keeps."""

    def encode_messages(self, conversations, num_tokens, task_name, *, drop_img, drop_video, **others):
        self.asked = {"task_name": task_name, **others}
        names = "image_target_mask video_target_mask vit_type_list vit_img_and_vid_id_list vae_type_list"
        lists, length = {name: [] for name in names.split()}, 1
        for message in conversations[1:]:
            kind, is_target = message["type"].removesuffix("_gen"), message.get("has_loss", 0)
            number = len(lists[f"{kind}_target_mask"])
            lists[f"{kind}_target_mask"].append(is_target)
            if is_target or not {"image": drop_img, "video": drop_video}[kind]:
                lists["vit_img_and_vid_id_list"].append(number)
                lists["vit_type_list"].append(int(kind == "video"))
                lists["vae_type_list"].append(int(kind == "video"))
                length += int(num_tokens[kind][number])
        return {name: torch.tensor(values) for name, values in lists.items()} | {
            "input_ids": torch.arange(length),
            "attention_mask": torch.ones(length, dtype=torch.int64),
            "text_content": "words",
            "vision_start_indices": [1],
            "tgt_vit_mask": torch.tensor(np.random.permutation(40) < 10).float(),
        }


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def row_of(case):
    """Segment i has the golden latents once they are normalised, and i + 1 features of the value i."""
    row, messages = {}, [{"type": "text", "text": "words"}]
    for place, segment in enumerate(case["segments"]):
        kind, size = segment["kind"], segment["thw"]
        latents = 3 + 2 * (1000.0 * place + torch.arange(2 * math.prod(size)).view(1, 2, *size))
        row.setdefault(f"{kind}_vae_latents", []).append(saved(torch.cat([latents, 0 * latents], 1)))
        row.setdefault(f"{kind}_embeds", []).append(saved(torch.full((place + 1, 3), place)))
        row.setdefault(f"{kind}_grid_thw", []).append([1, 2, 2 * (place + 1)])
        messages.append({"type": kind + "_gen" * segment["target"]})
    return row | {"inputs": json.dumps(messages)}


def find_positions(input_ids, image_grid_thw, video_grid_thw, attention_mask):
    tokens = sum(grid.prod(1).sum() // 4 for grid in (image_grid_thw, video_grid_thw) if grid is not None)
    assert input_ids.shape == attention_mask.shape == (1, 1 + tokens)
    return input_ids.expand(3, 1, -1), None


def process(row, **options):
    arguments = {
        "processor": types.SimpleNamespace(image_processor=types.SimpleNamespace(merge_size=2)),
        "chat_template": Template(),
        "position_id_func": find_positions,
        "vae_rope_func": lambda x, source_id: torch.full((1, 1, x[0, 0].numel() // 4, 6), float(source_id)),
        "vae_latent_mean": torch.full((2, 1, 1, 1), 3.0),
        "vae_latent_std": torch.full((2, 1, 1, 1), 2.0),
        **dict.fromkeys(["text_dropout_rate", "img_dropout_rate", "video_dropout_rate"], 0.0),
    }
    result = bernini_process_sample(row, **arguments | options)
    assert type(result) is list
    [keys] = result
    return keys


def test_the_signature_is_berninis():
    parameters = inspect.signature(bernini_process_sample).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == (
        "sample, processor, chat_template, position_id_func, vae_rope_func, vae_latent_mean, vae_latent_std, "
        "text_dropout_rate, img_dropout_rate, video_dropout_rate, max_vae_frames=None, "
        "noise_sigma=tensor(0), noise_timestep=tensor(0), noise_sigma_low=None, noise_timestep_low=None, "
        "vit_mask_ratio=1.0, interpolate_src_id=True, max_trained_src_id=5, **kwargs"
    )


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "error" not in case])
def test_the_outputs_are_berninis(name):
    case = CASES[name]
    options = dict(case["options"])
    rates = {f"{kind}_dropout_rate": float(options.pop(f"drop_{kind}", 0)) for kind in ("img", "video")}
    keys = process(row_of(case), **options, **rates)

    assert sorted(keys.keys() - OWN_KEYS - {"visual_embeds"}) == case["keys"] and keys.keys() >= OWN_KEYS
    for key in ("input_vae_shape", "vae_latents_mask", "target_lens"):
        assert keys[key].tolist() == case[key]
    length = len(keys["input_ids"])
    assert keys["position_ids"].shape == (3, length)
    counts = [keys[key].tolist() for key in ("vae_seqlen", "mllm_seqlen", "num_tokens", "timesteps")]
    assert counts == [[case["vae_seqlen"]], [length], [case["vae_seqlen"] + length], [0]]
    if case["segments"]:
        assert keys["input_vae_latents"].shape[1:] == (2, 1, 2, 2)
        assert keys["input_vae_latents"].flatten(1).tolist() == case["tokens"]
        ids = torch.tensor([0, 1, 2, 3, 4, 5] if "upstream_bug" in case else case["source_ids"]).float()
        by_token = ids.repeat_interleave(keys["input_vae_shape"].prod(1) // 4)
        assert keys["input_vae_rope"].shape == (case["vae_seqlen"], 1, 6)
        assert torch.allclose(keys["input_vae_rope"][:, 0, 0], by_token)
        kept = sorted({token[0] // 1000 for token in case["tokens"]})
        assert keys["visual_embeds"][:, 0].tolist() == [place for place in kept for _ in range(place + 1)]


def test_two_noise_levels_and_the_templates_keywords():
    noise = {"noise_sigma": torch.tensor([0.9]), "noise_sigma_low": torch.tensor(0.25)}
    steps = {"noise_timestep": torch.tensor([900.0]), "noise_timestep_low": 250}
    asked = {"source_name": "RV2V$mine", "neg_prompt": "blurry", "vit_mask_ratio": 0.25}
    template, case = Template(), CASES["rv2v"]
    keys = process(row_of(case), chat_template=template, text_dropout_rate=1, **noise, **steps, **asked)
    assert template.asked == asked | {"task_name": "rv2v", "drop_text": 1}
    assert (keys["task_name"], keys["text_content"]) == ("rv2v", "words")
    assert {key for key in keys if key.endswith("_low")} == {
        f"{key}_low" for key in (*case["keys"], "timesteps")
    }
    assert (keys["timesteps"].tolist(), keys["timesteps_low"].tolist()) == ([900], [250])
    for suffix in ("", "_low"):
        latents = keys[f"input_vae_latents{suffix}"]
        latents[keys["vae_latents_mask"]] -= noise[f"noise_sigma{suffix}"] * keys[f"target_velocity{suffix}"]
        assert torch.allclose(latents.flatten(1), torch.tensor(case["tokens"]).float(), atol=1e-3)
    assert not torch.equal(keys["target_velocity"], keys["target_velocity_low"])
    assert "input_vae_rope" not in process(row_of(case), vae_rope_func=None)


def test_one_seed_replays_a_sample():
    def draws(**options):
        keys = process(row_of(CASES["rv2v"]), img_dropout_rate=0.5, video_dropout_rate=0.5, **options)
        assert keys["tgt_vit_mask"].sum() == 10
        return [str(keys[key].tolist()) for key in ("input_vae_shape", "tgt_vit_mask", "target_velocity")]

    by_seed = [draws(seed=seed) for seed in range(8)]
    assert by_seed == [draws(seed=seed) for seed in range(8)]
    assert all(len(set(each)) > 2 for each in zip(*by_seed, strict=True))
    with torch.random.fork_rng():
        first = draws()
    assert first == draws() != draws()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (row_of(CASES["odd_height"]), {}, "1x3x4"),
        ({"inputs": "[{"}, {}, "`inputs` must be a JSON list"),
        ({"image_vae_latents": None}, {}, "1 image messages and 0 image_vae_latents"),
        ({"video_embeds": [b""]}, {}, "0 video messages and 1 video_embeds"),
        ({"image_grid_thw": [[1, 4, 4]]}, {}, r"\(1, 3\) for the grid \[1, 4, 4\]"),
        ({"image_vae_latents": [saved(Path("code"))]}, {}, r"image_vae_latents\[0\] .* never loaded"),
        ({"image_vae_latents": [saved(torch.ones(4, 1, 2, 2))]}, {}, r"not \(1, 2C, T, H, W\)"),
        ({}, {"vae_latent_std": torch.ones(2)}, "`vae_latent_std` must have the shape"),
        ({}, {"noise_sigma": torch.tensor(700)}, "`noise_sigma` must be at most 1"),
        ({}, {"max_vae_frames": 0}, "`max_vae_frames` must be at least 1"),
    ],
)
def test_bad_rows_and_arguments_are_named(changes, options, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        process(row_of(CASES["t2i"]) | changes, **options)
