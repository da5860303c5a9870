"""LTX-2 has six components, and its releases spread them over files in several ways."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
import transformers

import reelfeed as rf
from reelfeed.denoisers.files import model_of_run
from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.runtime.tiny_parts import language_model_config
from reelfeed.families.sharing import audio_identity, find_aliases, origin_of
from support import comfyui
from support.comfyui import save
from support.model_files import (
    PROMPTS,
    as_released,
    assert_equal,
    assert_same_weights,
    stored_weights,
    weights_of,
)

COMPONENTS = ("transformer", "connectors", "vae", "audio_vae", "vocoder")
PROJECTION = "text_embedding_projection."


@pytest.fixture(scope="module")
def source():
    return rf.families.load("tiny:ltx-2")


@pytest.fixture(scope="module")
def whole(source):
    """Other values than the tiny model's, from which anything that is overlooked would come."""
    return {name: each + 1 for name, each in comfyui.all_in_one(source).items()}


def only(weights, *prefixes):
    return {name: each for name, each in weights.items() if name.startswith(prefixes)}


def split(whole, folder):
    video = {name.removeprefix("vae."): each for name, each in only(whole, "vae.").items()}
    save(only(whole, "audio_vae.", "vocoder."), folder / "ltx-2.5-audio-vae-bf16.safetensors")
    return {
        "model": save(only(whole, "model."), folder / "transformer.safetensors"),
        "vae_file": save(video, folder / "ltx-2.5-video-vae-conv-bf16.safetensors"),
        "text_encoder_file": save(only(whole, PROJECTION), folder / "projection.safetensors"),
    }


def test_one_file_and_several_give_the_same_components_and_share_a_cache(source, whole, tmp_path):
    one = rf.families.load(save(whole, tmp_path / "all.safetensors"))
    several = rf.families.load(**split(whole, tmp_path))
    for name in COMPONENTS:
        expected = {key: each + 1 for key, each in stored_weights(source, name).items()}
        assert_equal(weights_of(one, name), expected)
        assert_equal(weights_of(several, name), expected)
    assert (one.text_identity(), one.latent_identity()) == (
        several.text_identity(),
        several.latent_identity(),
    )
    assert one.text_identity() != source.text_identity()


def test_what_no_file_gives_of_the_connectors_comes_from_the_model(source, whole, tmp_path):
    files, stored = split(whole, tmp_path), stored_weights(source, "connectors")
    blocks = rf.families.load(files["model"])
    projection = rf.families.load("tiny:ltx-2", text_encoder_file=files["text_encoder_file"])
    for model, given in ((blocks, "_connector."), (projection, "_proj_in.")):
        assert_equal(
            weights_of(model, "connectors"), {key: each + (given in key) for key, each in stored.items()}
        )
    assert len({each.text_identity() for each in (blocks, projection, source)}) == 3
    assert_same_weights(blocks, source, ["audio_vae"])


def test_the_config_in_the_header_is_followed(whole, tmp_path):
    stated = {"rope_type": "interleaved", "positional_embedding_max_pos": [30, 1024, 512]}
    stated |= {"av_ca_timestep_scale_multiplier": 1.0, "frequencies_precision": "float32"}
    path = save(whole, tmp_path / "all.safetensors", {"config": json.dumps({"transformer": stated})})
    config = rf.families.load(path).load_denoiser(device="meta").config
    assert (config.rope_type, config.pos_embed_max_pos, config.base_width) == ("interleaved", 30, 512)
    assert (config.cross_attn_timestep_scale_multiplier, config.rope_double_precision) == (1, False)
    with pytest.raises(rf.ReelfeedError, match=r"config in the header.*cannot be read"):
        rf.families.load(save(whole, Path(path), {"config": "[1"}))


def test_version_25_takes_its_gemma_4_with_the_config_tokenizer_and_projection_in_it(source, whole, tmp_path):
    files = split({name: each for name, each in whole.items() if not is_video_bias(name)}, tmp_path)
    sizes = language_model_config(16) | {"num_hidden_layers": 2, "head_dim": 8, "global_head_dim": 16}
    sizes |= {"attention_k_eq_v": True, "layer_types": ["sliding_attention", "full_attention"]}
    gemma = transformers.Gemma4UnifiedTextModel(transformers.Gemma4UnifiedTextConfig(**sizes)).eval()
    tokenizer = tiny_tokenizer(bos_token="<bos>")
    stored = {f"model.{name}": each for name, each in gemma.state_dict().items()} | only(whole, PROJECTION)
    stored["tokenizer_json"] = torch.tensor(list(tokenizer.backend_tokenizer.to_str().encode())).byte()
    path = save(stored, tmp_path / "gemma4.safetensors", {"gemma_config": json.dumps({"text_config": sizes})})

    model = rf.families.load(**files | {"text_encoder_file": path})
    connectors = source.checkpoint.folder() / "connectors"
    connectors = diffusers.LTX2TextConnectors.from_pretrained(connectors)
    connectors.load_state_dict({name: each + 1 for name, each in connectors.state_dict().items()})
    pipeline = source.text_pipeline({"tokenizer": tokenizer, "connectors": connectors, "text_encoder": gemma})
    torch.testing.assert_close(
        model.text_encoder("cpu")(PROMPTS), source.encode_texts(pipeline, PROMPTS, "cpu")
    )
    assert model.load_denoiser().transformer_blocks[0].ff.net[2].bias is None

    gemma3 = save(comfyui.comfyui_weights(source, "text_encoder"), tmp_path / "gemma3.safetensors")
    for words, encoder in [
        ("holds the Gemma 3 text encoder.*takes the Gemma 4", gemma3),
        ("without Lightricks' config", save(stored, tmp_path / "googles.safetensors")),
    ]:
        with pytest.raises(rf.ReelfeedError, match=words):
            rf.families.load(files["model"], text_encoder_file=encoder)


def is_video_bias(name):
    return "connector" not in name and ".ff." in name and name.endswith("bias")


def test_the_parts_of_another_version_are_refused(whole, tmp_path):
    first = {name: each for name, each in only(whole, "vae.").items() if "up_blocks.7" not in name}
    diffusing = {"decoder.conv_in_x_t.weight": torch.ones(2, 2), "decoder.conv_in.weight": torch.ones(2, 16)}
    for words, option, weights in [
        ("holds the LTX-2.0 VAE.*takes the LTX-2.3 VAE", "vae_file", first),
        ("diffusion-decoder VAE.*with conv in its name", "vae_file", diffusing),
        (
            "LTX-2.0 projection.*takes the LTX-2.3",
            "text_encoder_file",
            {f"{PROJECTION}aggregate_embed.weight": torch.ones(2, 2)},
        ),
    ]:
        with pytest.raises(rf.SettingsError, match=words):
            rf.families.load("tiny:ltx-2", **{option: save(weights, tmp_path / "part.safetensors")})


def test_the_file_and_its_folder_share_the_keys_of_text_picture_and_sound(tmp_path):
    folder = as_released(tmp_path / "source", "ltx-2")
    model = rf.families.load(
        **comfyui.write_comfyui_files(tmp_path, "ltx-2", tmp_path / "source", exact=True)
    )
    identities = (type(model).text_identity, type(model).latent_identity, audio_identity)
    assert all(identity(model) != identity(folder) for identity in identities)
    model.checkpoint.aliases = find_aliases(model, [origin_of(folder)])
    assert all(identity(model) == identity(folder) for identity in identities)


def test_a_runs_gemma_serves_another_file_that_has_all_but_that(whole, tmp_path):
    files = comfyui.write_comfyui_files(tmp_path, "ltx-2")
    state = {"model": files["model"], "family": "ltx-2", "options": files | {"vae_file": "gone"}}
    (tmp_path / "state.json").write_text(json.dumps(state))
    model, _ = model_of_run(save(whole, tmp_path / "distilled.safetensors"), [tmp_path], {})
    assert [str(model.checkpoint.encoders["text_encoder"].part.path)] == files["text_encoder_file"]
