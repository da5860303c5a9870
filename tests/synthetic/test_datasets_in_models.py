import diffusers
import pytest
import torch
import transformers as hf

import reelfeed as rf

IMAGE, VIDEO, AUDIO = 1020, 1021, 1022
VISION_START, AUDIO_START, END = 1024, 1025, 1026
TEXT = {
    "vocab_size": 1024,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": None,
    "eos_token_id": None,
}
MROPE = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
QWEN3_VISION = VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
SOUND = {
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "d_model": 16,
    "output_dim": 32,
}
IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": VISION_START}
OMNI_IDS = IDS | {"audio_token_id": AUDIO, "audio_start_token_id": AUDIO_START}

LANGUAGE_MODELS = {
    "text": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**TEXT)),
    "qwen2vl": lambda: hf.Qwen2VLForConditionalGeneration(
        hf.Qwen2VLConfig(
            text_config=MROPE,
            vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
            **IDS,
        )
    ),
    "qwen3vl": lambda: hf.Qwen3VLForConditionalGeneration(
        hf.Qwen3VLConfig(text_config=MROPE | {"head_dim": 16}, vision_config=QWEN3_VISION, **IDS)
    ),
    "qwen2omni": lambda: hf.Qwen2_5OmniThinkerForConditionalGeneration(
        hf.Qwen2_5OmniThinkerConfig(text_config=MROPE, vision_config=VISION, audio_config=SOUND, **OMNI_IDS)
    ),
    "qwen3omni": lambda: hf.Qwen3OmniMoeThinkerForConditionalGeneration(
        hf.Qwen3OmniMoeThinkerConfig(
            text_config=MROPE | {"moe_intermediate_size": 8, "num_experts": 2, "num_experts_per_tok": 2},
            vision_config=QWEN3_VISION,
            audio_config=SOUND | {"downsample_hidden_size": 4},
            position_id_per_seconds=13,
            **OMNI_IDS,
        )
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def language_loss(model, batch):
    keys = ("input_ids", "attention_mask", "position_ids", "labels", "feature_attention_mask")
    inputs = {key: value for key, value in batch.items() if key in keys or "pixel" in key or "grid" in key}
    if "input_features" in batch:
        inputs["input_features"] = batch["input_features"].view(-1, 400, 128).mT
    return model(**inputs, use_cache=False).loss


def wan():
    return diffusers.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=64, text_dim=512, freq_dim=16, ffn_dim=32, num_layers=1
    )


def qwen_image():
    return diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        axes_dims_rope=(8, 4, 4),
    )


def diffusion_loss(model, batch):
    inputs = {key: value for key, value in batch.items() if "hidden_states" in key or key == "timestep"}
    if "img_shapes" in batch:
        inputs["img_shapes"] = [[tuple(shape)] for shape in batch["img_shapes"].tolist()]
    return torch.nn.functional.mse_loss(model(**inputs).sample, batch["training_target"])


def first_batch(kind, **options):
    return next(iter(rf.Loader(rf.synthetic.dataset(kind, size=2, seq_length=270, **options), batch_size=2)))


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
@pytest.mark.parametrize("media_first", [False, True])
def test_a_language_model_trains_on_a_batch(kind, media_first):
    model, batch = LANGUAGE_MODELS[kind](), first_batch(kind, media_first=media_first)
    media = [
        batch[key].requires_grad_() for key in batch if key.startswith(("pixel_values", "input_features"))
    ]
    loss = language_loss(model, batch)
    loss.backward()
    assert loss.item() == pytest.approx(torch.tensor(1024).log().item(), rel=0.05)
    assert all(tensor.grad.isfinite().all() for tensor in media)
    assert model.get_input_embeddings().weight.grad.norm() > 0
    if media_first:
        assert all(tensor.grad.count_nonzero() > tensor.numel() / 2 for tensor in media)


@pytest.mark.parametrize(
    ("kind", "build"), [("wan_t2v", wan), ("qwen_image", qwen_image), ("qwen_image_padding", qwen_image)]
)
def test_a_denoiser_trains_on_a_batch(kind, build):
    model, batch = build(), first_batch(kind)
    inputs = [batch[key].requires_grad_() for key in ("hidden_states", "encoder_hidden_states")]
    diffusion_loss(model, batch).backward()
    assert all(0 < tensor.grad.norm() < torch.inf for tensor in inputs)


@pytest.mark.parametrize(
    ("kind", "build", "loss_of", "unlearnable_loss"),
    [("text", LANGUAGE_MODELS["text"], language_loss, 6.9), ("qwen_image", qwen_image, diffusion_loss, 2.0)],
)
def test_loss_falls_on_items_never_seen(kind, build, loss_of, unlearnable_loss):
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    for batch in rf.Loader(rf.synthetic.dataset(kind, size=60 * 8, seq_length=64), batch_size=8):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert sum(losses[-5:]) / 5 < 0.7 * unlearnable_loss


@pytest.mark.parametrize(
    ("kind", "media_lengths"),
    [
        ("qwen2vl", [4, 4, 40]),
        ("qwen3vl", [4, 4] + [4] * 10),
        ("qwen2omni", [4, 4, 100, 100, 40]),
        ("qwen3omni", [4, 4, 52, 52, 40]),
    ],
)
@pytest.mark.parametrize("media_first", [False, True])
def test_positions_are_the_models_own(kind, media_lengths, media_first):
    item = rf.synthetic.dataset(kind, seq_length=270, media_first=media_first)[0]
    # transformers finds each medium by markers around it. Each marker moves later positions up by one.
    ids, rest, lengths = [], item["input_ids"].tolist(), iter(media_lengths)
    while rest:
        if rest[0] < IMAGE:
            ids.append(rest.pop(0))
        else:
            length = next(lengths)
            ids += [AUDIO_START if rest[0] == AUDIO else VISION_START, *rest[:length], END]
            del rest[:length]
    ids = torch.tensor([ids])
    options = {key: item[key] for key in ("image_grid_thw", "video_grid_thw")}
    if "omni" in kind:
        options |= {"audio_seqlens": item["audio_feature_lengths"], "second_per_grids": torch.ones(1)}
    else:
        options |= {"mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO)}
    model = LANGUAGE_MODELS[kind]().model
    positions, _ = model.get_rope_index(ids, attention_mask=torch.ones_like(ids), **options)

    is_marker = ids[0] >= VISION_START
    assert torch.equal(item["position_ids"], (positions[:, 0].long() - is_marker.cumsum(0))[:, ~is_marker])
