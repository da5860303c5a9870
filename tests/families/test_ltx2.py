"""What the contract leaves out of LTX-2: its mel, its sound in the sampler, and its other releases."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2VocoderWithBWE
from safetensors.torch import load_file

import reelfeed as rf
from reelfeed.families.ltx2 import configs, tiny
from reelfeed.families.ltx2.audio import log_mel
from reelfeed.families.runtime.components import building_modules
from reelfeed.families.runtime.tiny_parts import language_model_config
from support.families import PROMPTS, randomise_lora
from support.ltx2_cases import UNGUIDED

MODEL = "tiny:ltx-2"


def plain_log_mel(waveform):
    """From the definitions, in float64, with neither torch nor transformers."""
    padded = np.pad(waveform, 512, mode="reflect")
    windows = np.stack([padded[start : start + 1024] for start in range(0, len(waveform) + 1, 160)])
    magnitudes = np.abs(np.fft.rfft(windows * np.sin(np.pi * np.arange(1024) / 1024) ** 2))
    # Slaney's scale has 15 steps up to 1 kHz, and then 27 for each factor of 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 66)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(1024, 1 / 16000)
    triangles = [np.interp(hertz, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0]) for n in range(64)]
    return np.log(np.maximum(magnitudes @ np.transpose(triangles), 1e-5))


def test_the_mel_matches_an_independent_one():
    times = np.arange(16333) / 16000
    noise = np.random.default_rng(0).standard_normal((2, len(times)))
    waveform = np.stack([0.5 * np.sin(2 * np.pi * (200 + 3000 * times) * times), 0 * times]) + 0.02 * noise
    waveform[1, 4000:9000] = 0  # The floor is reached here.
    waveform = waveform.astype(np.float32)

    ours = log_mel(torch.from_numpy(waveform)[None], 16000, 160, 64)[0]

    expected = np.stack([plain_log_mel(channel.astype(np.float64)) for channel in waveform])
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
    assert expected.min() == np.log(1e-5)


@torch.no_grad()
def test_audio_latents_are_what_the_pipeline_makes_of_the_vaes_output():
    model, pipeline = rf.families.load(MODEL), diffusers.LTX2Pipeline
    vae = diffusers.AutoencoderKLLTX2Audio.from_pretrained(model.checkpoint.folder() / "audio_vae")
    waveform = 0.1 * torch.randn(1, 2, round(121 / 24 * 16000), generator=torch.Generator().manual_seed(0))
    raw = vae.encode(log_mel(waveform, 16000, 160, 64)).latent_dist.mode()
    expected = pipeline._normalize_audio_latents(
        pipeline._pack_audio_latents(raw), vae.latents_mean, vae.latents_std
    )

    length, encode = model.spec.audio.count_latents(121, 24), model.audio_encoder("cpu")

    assert (length, expected.shape[1]) == (126, 127)
    torch.testing.assert_close(encode(waveform, length), expected[:, :126])
    assert encode(waveform[..., :100], 1).shape == (1, 1, 16)


def save_release(release, folder):
    """A miniature with what sets that release apart, and with the index that the hub has."""
    own = {name: dict(config) for name, config in configs.TINY_CONFIGS.items()}
    if release == "2.0":
        switches = {
            name: on for name, on in configs.CONFIGS_2_0["transformer"].items() if isinstance(on, bool)
        }
        own["transformer"] |= switches
        own["connectors"] |= {"per_modality_projections": False, "proj_bias": False}
        own["connectors"] |= {f"{stream}_connector_attention_head_dim": 16 for stream in ("video", "audio")}
    else:
        own["transformer"] |= {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
    with building_modules(), torch.no_grad():
        pipeline = tiny.build_pipeline(own)
        sizes = language_model_config(16) | {"num_hidden_layers": 2, "head_dim": 8}
        if release == "2.0":  # The released Gemma 3 has a vision tower too.
            vision = {
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
            }
            gemma = transformers.Gemma3Config(text_config=sizes, vision_config=vision, mm_tokens_per_image=4)
            pipeline.register_modules(text_encoder=transformers.Gemma3ForConditionalGeneration(gemma).eval())
        else:
            sizes |= {"global_head_dim": 8}
            gemma = transformers.Gemma4UnifiedConfig(text_config=sizes, vision_config=None, audio_config=None)
            small = {"hidden_channels": 64, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
            vocoder = LTX2VocoderWithBWE(**small, **{f"bwe_{name}": size for name, size in small.items()})
            for basis in (vocoder.mel_stft.mel_basis, vocoder.mel_stft.stft_fn.forward_basis):
                basis.uniform_()
            pipeline.register_modules(
                text_encoder=transformers.Gemma4UnifiedForConditionalGeneration(gemma).eval(), vocoder=vocoder
            )
        pipeline.save_pretrained(folder)
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(
        json.dumps(index | {"connectors": ["ltx2", "LTX2TextConnectors"]})
    )
    if release == "2.5":  # What lies under the usual names is distilled.
        (folder / "transformer").rename(folder / "transformer_full")
        (folder / "transformer").mkdir()
        shutil.copy(folder / "transformer_full/config.json", folder / "transformer")
        diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained(folder / "scheduler")
    return pipeline


@pytest.mark.parametrize("release", ["2.0", "2.3", "2.5"])
def test_guided_sampling_gives_the_pipelines_picture_and_sound(release, tmp_path):
    if release == "2.3":
        model = rf.families.load(MODEL)
        pipeline = diffusers.LTX2Pipeline.from_pretrained(model.checkpoint.folder())
    else:
        pipeline, model = save_release(release, tmp_path), rf.families.load(tmp_path)
    size, sounds = {"height": 32, "width": 64}, []
    texts = model.text_encoder("cpu")(PROMPTS)
    latents = model.sample({}, *texts, frames=9, **size, device="cpu", steps=3, on_audio=sounds.append)
    waveform, sample_rate = model.decode_audio(*sounds)

    pipeline.set_progress_bar_config(disable=True)
    video, audio = pipeline(
        *PROMPTS,
        num_frames=9,
        num_inference_steps=3,
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
        return_dict=False,
        **size | UNGUIDED | {"guidance_scale": 3, "audio_guidance_scale": 3},
    )

    assert not model.is_distilled and sample_rate == (48000 if release == "2.5" else 24000)
    assert (model.decode(latents) - 255 * video).abs().max() < 0.6
    torch.testing.assert_close(waveform, audio, atol=1e-4, rtol=1e-3)


def test_a_token_of_text_takes_kilobytes():
    widths = {name: rf.families.load(name).spec.text_shapes for name in ("ltx-2.0", "ltx-2", "ltx-2.5")}
    assert [shapes["text_embeds"] for shapes in widths.values()] == [(-1, 3840), (-1, 6144), (-1, 6144)]
    (text,) = rf.families.load(MODEL).text_encoder("cpu")([" snow "])
    assert len(text["text_embeds"]) == len("snow") + 1


def test_a_distilled_checkpoint_samples_in_its_own_few_steps(tmp_path):
    folder = shutil.copytree(rf.families.load(MODEL).checkpoint.folder(), tmp_path / "distilled")
    diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained(folder / "scheduler")
    model = rf.families.load(folder)
    assert (model.is_distilled, model.sampling_steps, model.sampling_guidance) == (True, 8, 1)
    assert model.sampling_sigmas(8, 100) == diffusers.pipelines.ltx2.utils.DISTILLED_SIGMA_VALUES


def test_comfyui_gets_lightricks_names_outside_the_blocks(tmp_path):
    model = rf.families.load(MODEL)
    denoiser = model.load_denoiser()
    model.add_lora(denoiser, 2, targets=["proj_in", "audio_time_embed.linear", "audio_ff.net.2"])
    randomise_lora(denoiser)
    model.save_lora(denoiser, tmp_path / "lora.safetensors", names="comfyui")

    names = {
        name.removesuffix(".alpha") for name in load_file(tmp_path / "lora.safetensors") if "alpha" in name
    }
    in_blocks = [f"transformer_blocks.{number}.audio_ff.net.2" for number in (0, 1)]
    assert names == {
        f"diffusion_model.{n}" for n in ("patchify_proj", "audio_adaln_single.linear", *in_blocks)
    }
    model.load_lora(loaded := model.load_denoiser(), tmp_path / "lora.safetensors")
    torch.testing.assert_close(loaded.state_dict(), denoiser.state_dict())
