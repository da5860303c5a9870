"""Models from single files, against the diffusers folders that the files were written from."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import sentencepiece
import torch
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

import reelfeed as rf
from reelfeed.denoisers.files import check_denoisers
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.families.runtime.components import load_components
from reelfeed.families.runtime.encoder_files import find_encoder_weights
from reelfeed.families.runtime.files import hold_the_same
from reelfeed.families.runtime.tokenizer_files import tokenizer_digest
from reelfeed.families.runtime.weights import find_weights
from support import comfyui
from support.comfyui import save, scaled_fp8, write_comfyui_files
from support.families import smooth_pixels
from support.model_files import (
    PROMPTS,
    as_released,
    assert_equal,
    assert_same_texts,
    assert_same_weights,
    header_only,
    released_shapes,
    stored_weights,
    weights_of,
)

WITH_LANGUAGE_MODELS = ("flux2-klein", "flux2-dev", "z-image", "krea-2", "qwen-image-edit", "ltx-2")


def tokenizer_of(model):
    return load_components(model.checkpoint, ["tokenizer"], "cpu", torch.float32)["tokenizer"]


@pytest.fixture(scope="module")
def wan22(tmp_path_factory):
    return write_comfyui_files(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def sdxl():
    return comfyui.all_in_one(rf.families.load("tiny:sdxl"))


@pytest.mark.parametrize(
    "family", [name for name in comfyui.FILES if name not in ("wan2.1-t2v", "wan2.2-t2v", "wan2.2-i2v")]
)
def test_comfyuis_files_give_the_model_that_they_were_written_from(family, tmp_path):
    source = as_released(tmp_path / "source", family)
    model = rf.families.load(**write_comfyui_files(tmp_path, family, tmp_path / "source", exact=True))
    assert model.spec == source.spec
    (expert,), denoiser, encoder = model.experts, model.load_denoiser(), model.latent_encoder("cpu")
    assert_equal(denoiser.state_dict(), stored_weights(source, expert))
    assert_equal(encoder.components["vae"].state_dict(), stored_weights(source, "vae"))
    ours, theirs = denoiser.config, source.checkpoint.configs[expert]
    assert json.dumps([ours[name] for name in theirs if name[0] != "_"]) == json.dumps(
        [theirs[name] for name in theirs if name[0] != "_"]
    )
    if family.startswith("wan"):
        assert_same_weights(model, source, ["text_encoder"])  # Its tokenizer is the file's own.
    else:
        if family == "flux2-dev":  # So is this one's, which the folder now gets.
            shutil.rmtree(tmp_path / "source/tokenizer")
            tokenizer_of(model).save_pretrained(tmp_path / "source/tokenizer")
        assert_same_texts(model, source)
    if family == "qwen-image-edit":
        assert_same_texts(model, source, list(smooth_pixels(1, 1, 32, 64)[0]))
    if family in WITH_LANGUAGE_MODELS:
        components = {*model.text_components, "vae"}
        assert all(hold_the_same(model.checkpoint, source.checkpoint, name) for name in components)
        (text,), size = source.text_encoder("cpu")(["a"]), {"frames": 1, "height": 32, "width": 32}
        ours, theirs = (
            each.sample({}, text, text, **size, device="cpu", steps=1, guidance=1) for each in (model, source)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    if family != "wan2.2-ti2v":  # Only the released VAE has means for 48 channels.
        pixels = torch.randint(256, (1, 1, 3, 32, 32), dtype=torch.uint8)
        torch.testing.assert_close(encoder(pixels), source.latent_encoder("cpu")(pixels))


def test_an_all_in_one_file_brings_its_own_encoders(sdxl, tmp_path):
    source = rf.families.load("tiny:sdxl")
    model = rf.families.load(save(sdxl, tmp_path / "all.safetensors"))
    weights = {name: each + 0.01 for name, each in sdxl.items()}
    shifted = rf.families.load(save(weights, tmp_path / "shifted.safetensors"))
    assert_same_weights(model, source, [*model.experts, "vae", "text_encoder", "text_encoder_2"])
    assert shifted.latent_identity() != model.latent_identity()
    assert shifted.text_identity() != model.text_identity()

    separate = rf.families.load(**write_comfyui_files(tmp_path, "sdxl", exact=True))
    assert (separate.latent_identity(), separate.text_identity()) == (
        model.latent_identity(),
        model.text_identity(),
    )


def test_sdxls_marks_set_its_target_and_its_schedule(sdxl, tmp_path):
    clean, noise, last = torch.full((1, 1), 2.0), torch.full((1, 1), 3.0), torch.ones(1)
    targets = []
    for marks in ([], ["v_pred"], ["v_pred", "ztsnr"]):
        path = save(sdxl | dict.fromkeys(marks, torch.zeros(0)), tmp_path / f"{len(marks)}.safetensors")
        targets.append(rf.families.load(path).target(clean, noise, last).item())
    signal = 0.00466  # The last of SDXL's cumulative alphas
    assert targets == pytest.approx([3, 3 * signal**0.5 - 2 * (1 - signal) ** 0.5, -2], abs=1e-3)
    with pytest.raises(rf.SettingsError, match=r"marked for v-prediction.*as `model`"):
        rf.dry_run("synthetic:1x32x32", "tiny:sdxl", tmp_path / "run", denoiser_file=path)


@pytest.mark.parametrize("family", ["flux-dev", "flux2-dev"])
@pytest.mark.parametrize("form", ["scale_weight", "weight_scale"])
def test_scaled_fp8_is_each_weight_times_its_scale(family, form, tmp_path):
    source = rf.families.load(f"tiny:{family}")  # Its layers are fused, so scales must follow their parts.
    stored = scaled_fp8(comfyui.comfyui_weights(source, "transformer"), form)
    reordered = "final_layer.adaLN_modulation.1.weight"  # In some files this too is fp8, with no scale.
    stored[reordered] = stored[reordered].to(torch.float8_e5m2)
    plain = {
        name: each.float() * stored.get(name.removesuffix("weight") + form, 1)
        if name.endswith("weight")
        else each
        for name, each in stored.items()
        if not re.search("scale_|_scale|quant|scaled", name)
    }
    loaded = weights_of(rf.families.load(save(stored, tmp_path / "fp8.safetensors")), "transformer")
    assert_equal(loaded, weights_of(rf.families.load(save(plain, tmp_path / "plain")), "transformer"))
    expected = stored_weights(source, "transformer")
    expected["norm_out.linear.weight"] = expected["norm_out.linear.weight"].to(torch.float8_e5m2).float()
    torch.testing.assert_close(loaded, expected, rtol=0.07, atol=1e-5)


def test_a_folder_of_scaled_fp8_is_not_read_without_its_scales(tmp_path):
    folder = rf.synthetic.save_tiny_model("wan2.1-i2v", tmp_path / "model")
    (path,) = folder.glob("transformer/*.safetensors")
    save(scaled_fp8({name: each.clone() for name, each in load_file(path).items()}), path)
    with pytest.raises(rf.ReelfeedError, match="holds scaled fp8"):
        rf.dry_run("synthetic:1x32x32", folder, tmp_path / "run")


@pytest.mark.skipif(sys.platform == "win32", reason="Its files have no holes.")
def test_a_scale_for_each_row_does_not_make_a_model_look_tiny(tmp_path):
    shapes = {"head.modulation": (1, 2, 1536), "head.head.weight": (64, 1536)}
    shapes |= {"patch_embedding.weight": (1536, 16, 1, 2, 2), "blocks.0.ffn.0.weight": (8960, 1536)}
    shapes |= {"text_embedding.0.weight": (1536, 4096), "time_embedding.0.weight": (1536, 256)}
    shapes |= {f"{name}_scale": (shape[0], 1) for name, shape in shapes.items() if len(shape) == 2}
    model = rf.families.load(header_only(tmp_path / "wan.safetensors", shapes))
    assert model.checkpoint.known_configs["vae"] == rf.families.load("wan2.1-t2v").real_configs["vae"]


def test_tokenizers_with_one_vocabulary_and_other_merges_are_told_apart():
    vocabulary = {piece: index for index, piece in enumerate(["?", "x", "y", "z", "xy", "yz"])}
    digests = set()
    for merges in ([("x", "y"), ("y", "z")], [("y", "z"), ("x", "y")]):
        tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token="?"))
        digests.add(tokenizer_digest(PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="?")))
    assert len(digests) == 2


def test_flux2s_vae_may_have_a_narrower_decoder_and_diffusers_names(tmp_path):
    config = rf.families.load("tiny:flux2-klein").tiny_configs["vae"]
    vae = diffusers.AutoencoderKLFlux2(**config, decoder_block_out_channels=(2, 2, 4, 4), norm_num_groups=2)
    vae.bn.running_var.uniform_()
    model = rf.families.load("tiny:flux2-klein", vae_file=save(vae.state_dict(), tmp_path / "small"))
    assert_equal(weights_of(model, "vae"), vae.state_dict())


def test_the_stand_in_of_wans_vae_has_the_names_that_diffusers_expects():
    vae = diffusers.AutoencoderKLWan(base_dim=2)
    converted = convert_wan_vae_to_diffusers(comfyui._wan_vae(vae.state_dict(), vae.config))
    torch.testing.assert_close(converted, dict(vae.state_dict()))


def test_the_tokenizer_in_umt5s_file_gives_sentencepieces_ids(wan22):
    tokenizer = tokenizer_of(rf.families.load(**wan22))
    original = sentencepiece.SentencePieceProcessor(model_proto=comfyui.sentencepiece_model(), add_eos=True)
    texts = [*PROMPTS, " a  café ", ""]
    assert tokenizer(texts).input_ids == original.encode(texts)


def test_the_tokenizer_in_mistrals_file_gives_the_chat_that_flux2_reads(tmp_path):
    tokenizer = tokenizer_of(rf.families.load(**write_comfyui_files(tmp_path, "flux2-dev")))
    chat = format_input(["a red"], system_message="Hi")
    ids = tokenizer.apply_chat_template(chat, padding="max_length", max_length=12, return_dict=True).input_ids
    h, i, a, space = (20 + byte for byte in b"Hia ")
    assert ids == [[11, 11, 1, 17, h, i, 18, 3, a, space, 277, 4]]


def test_either_of_wan22s_files_finds_the_other(wan22, tmp_path):
    high, source = wan22["model"], rf.families.load("tiny:wan2.2-t2v")
    for path in (high, high.replace("high_noise", "low_noise")):
        for expert in source.experts:
            loaded = weights_of(rf.families.load(path), expert)
            torch.testing.assert_close(loaded, stored_weights(source, expert), rtol=0.07, atol=1e-5)

    unnamed = shutil.copy(high, tmp_path / "flow_highres.safetensors")
    with pytest.raises(rf.SettingsError, match=f"tensors are alike.* wan2.1-t2v:{unnamed}"):
        rf.families.load(unnamed)
    assert rf.families.load(f"wan2.1-t2v:{unnamed}").family == "wan2.1-t2v"
    with pytest.raises(rf.SettingsError, match=r"for low noise.*`second_denoiser_file`"):
        rf.dry_run("synthetic:1x32x32", f"wan2.2-t2v:{unnamed}", tmp_path / "run")
    with pytest.raises(rf.SettingsError, match=r"wan2.1-t2v or wan2.2-t2v, and not of wan2.2-i2v"):
        rf.families.load(f"wan2.2-i2v:{unnamed}")


def test_a_flux_file_is_refused_as_sdxls_denoiser(tmp_path):
    """FLUX.1's converter asks for sizes that a UNet's config has as None."""
    weights = comfyui.comfyui_weights(rf.families.load("tiny:flux-dev"), "transformer")
    with pytest.raises(rf.ReelfeedError, match=r"does not fit.* holds the FLUX.1 denoiser"):
        rf.families.load("tiny:sdxl").load_denoiser(weights_file=save(weights, tmp_path / "a.safetensors"))


def test_wrong_files_are_named_for_what_they_are(wan22, tmp_path):
    weights, whole = load_file(wan22["model"]), Path(wan22["model"]).read_bytes()
    layer, zeros = "blocks.0.ffn.0", torch.zeros(2, 2)
    torch.save(zeros, tmp_path / "pickle")
    cases = {
        "is a LoRA": {"diffusion_model.blocks.0.ffn.0.lora_down.weight": zeros},
        "holds the Wan VAE, and no denoiser. Give it as `vae_file`": load_file(wan22["vae_file"]),
        "holds no denoiser of a known family": {"classifier.weight": zeros},
        "holds Lumina 2, which no family": {"cap_embedder.1.weight": zeros},
        "holds Z-Image Omni": dict.fromkeys(
            ["cap_embedder.1.weight", "cap_pad_token", "siglip_embedder.0.weight"], zeros
        ),
        "holds LTX-Video": dict.fromkeys(["patchify_proj.weight", "adaln_single.linear.weight"], zeros),
        "holds Wan VACE": weights | {"vace_patch_embedding.weight": zeros},
        "quantised to integers": weights | {f"{layer}.weight": zeros.to(torch.int8)},
        "NVFP4": weights | {f"{layer}.weight_scale_2": zeros},
        "a scale for each block": weights | {f"{layer}.scale_weight": zeros},
        "a scale that cannot be applied": weights | {f"{layer}.weight_scale_inv": zeros},
        "lacks patch_embedding": {name: each for name, each in weights.items() if "patch" not in name},
        "is a pickled checkpoint": (tmp_path / "pickle").read_bytes(),
        "is a GGUF file": b"GGUF\3\0\0\0" + bytes(99),
        "cut short": whole[:-1],
        "0.0 MB": b"",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
        "a web page": b"<!DOCTYPE html><title>Sign in</title>",
    }
    for words, content in cases.items():
        path = tmp_path / "wan2.1.safetensors"
        path.write_bytes(content) if isinstance(content, bytes) else save(content, path)
        with pytest.raises(rf.ReelfeedError, match=words):
            rf.families.load(path)

    (umt5,) = wan22["text_encoder_file"]
    for words, model, files in [
        ("holds the UMT5 text encoder, and no VAE", wan22["model"], {"vae_file": umt5}),
        ("16 latent channels.*takes the Wan VAE with 48", "wan2.2-ti2v", {"vae_file": wan22["vae_file"]}),
        ("It takes the CLIP text encoder of width 768 and the T5", "flux-dev", {"text_encoder_file": umt5}),
        ("both hold", wan22["model"], {"text_encoder_file": [umt5, shutil.copy(umt5, tmp_path)]}),
        ("is not a file", "sdxl", {"vae_file": tmp_path / "absent.safetensors"}),
    ]:
        with pytest.raises(rf.ReelfeedError, match=words):
            rf.families.load(model, **files)


@pytest.mark.skipif(sys.platform == "win32", reason="Its files have no holes.")
@pytest.mark.parametrize(
    ("size", "name"),
    [
        ("wan2.1-t2v-1.3b", "any"),
        ("wan2.1-i2v-720p", "wan2.1_i2v_720p_14B_fp16"),
        ("flux2-klein-9b", "any"),
        ("z-image-turbo", "z_image_turbo_bf16"),
    ],
)
def test_a_released_size_is_told_from_its_header(size, name, tmp_path):
    named = rf.families.load(size)
    shapes = released_shapes(named, "transformer")
    model = rf.families.load(header_only(tmp_path / f"{name}.safetensors", shapes))
    assert model.spec == named.spec
    assert model.checkpoint.known_configs["scheduler"] == named.checkpoint.known_configs["scheduler"]


@pytest.mark.skipif(sys.platform == "win32", reason="Its files have no holes.")
def test_a_model_on_the_hub_takes_a_file_for_its_second_expert(tmp_path, caplog):
    """Its family states only the first expert's config."""
    model = rf.families.load("wan2.2-t2v")
    path = header_only(tmp_path / "high_noise.safetensors", released_shapes(model, "transformer"))
    check_denoisers(model, DenoiserSettings(second_denoiser_file=str(path)), ["transformer_2"])
    assert "taken as the low-noise expert" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="Its files have no holes.")
@pytest.mark.parametrize(
    ("size", "name", "digest"),
    [
        ("krea-2", "raw", "2a05e69084a6d608516ee47c8ad03334"),
        ("ltx-2.0", "ltx-2-19b-dev", "aca7b0bbf8415e9c98360750268915fc"),
        ("ltx-2.3", "ltx-2.3-22b-dev", "f3a83ecf3995dcc4fae2d27e08ad5767"),
    ],
)
def test_a_header_that_is_the_released_files_own_fits_every_module(size, name, digest, tmp_path):
    """DiffSynth-Studio knows each released file by such a digest of its names and shapes."""
    named = rf.families.load(size)
    if size == "krea-2":
        shapes = released_shapes(named, "transformer")
    else:
        shapes = comfyui.ltx_checkpoint(lambda component: released_shapes(named, component))
    if size == "ltx-2.0":
        unused = ("channel", "mean-of-stds", "mean-of-stds_over_std-of-means")
        shapes |= {f"vae.per_channel_statistics.{each}": (128,) for each in unused}
    listed = sorted([*shapes, *(f"{key}:{'_'.join(map(str, shape))}" for key, shape in shapes.items())])
    assert hashlib.md5(",".join(listed).encode()).hexdigest() == digest

    model = rf.families.load(path := header_only(tmp_path / f"{name}.safetensors", shapes))
    assert model.spec == named.spec
    assert find_weights(model.load_denoiser(device="meta"), path, name)
    assert len(model.checkpoint.encoders) == (0 if size == "krea-2" else 4)
    assert all(find_encoder_weights(each)[1] for each in model.checkpoint.encoders.values())


def test_a_files_name_settles_what_its_tensors_cannot(tmp_path, caplog):
    tensors = {
        family: comfyui.comfyui_weights(rf.families.load(f"tiny:{family}"), "transformer")
        for family in ("qwen-image", "qwen-image-edit", "flux2-klein", "z-image", "krea-2", "ltx-2")
    }

    def load(family, name, named=""):
        return rf.families.load(named + save(tensors[family], tmp_path / f"{name}.safetensors"))

    def kind(*arguments):
        model = load(*arguments)
        return model.family, bool(model.checkpoint.known_configs["transformer"].get("zero_cond_t"))

    assert kind("qwen-image", "credit_2509") == ("qwen-image", False)
    assert kind("qwen-image", "qwen_image_edit_2509_bf16") == ("qwen-image-edit", False)
    assert kind("qwen-image", "mix", "qwen-image-edit:") == ("qwen-image-edit", False)
    assert kind("qwen-image", "myQwenEdit2511") == ("qwen-image-edit", True)
    assert kind("qwen-image", "mix", "qwen-image-edit-2511:") == ("qwen-image-edit", True)
    assert kind("qwen-image-edit", "mix") == ("qwen-image-edit", True)
    for words, arguments in [
        ("neither 2509 nor 2511.*qwen-image-edit-2509:", ("qwen-image", "qwen_image_edit_bf16")),
        ("of qwen-image-edit-2511, and not of qwen-image\\.", ("qwen-image-edit", "marked", "qwen-image:")),
        ("and not of qwen-image-edit-2509", ("qwen-image-edit", "marked", "qwen-image-edit-2509:")),
        ("of flux2-klein-4b, and not of flux2-dev", ("flux2-klein", "mix", "flux2-dev:")),
    ]:
        with pytest.raises(rf.SettingsError, match=words):
            load(*arguments)
    with pytest.raises(rf.SettingsError, match="marked as Qwen-Image-Edit 2511"):
        marked = tmp_path / "marked.safetensors"
        rf.dry_run("synthetic:1x32x32", "tiny:qwen-image", tmp_path / "run", denoiser_file=marked)
    with pytest.raises(rf.SettingsError, match="named as Qwen-Image-Edit 2509"):
        older = tmp_path / "qwen_image_edit_2509_bf16.safetensors"
        rf.dry_run("synthetic:1x32x32", "tiny:qwen-image-edit", tmp_path / "run", denoiser_file=older)

    for family, base, distilled in [
        ("flux2-klein", "flux-2-klein-base-4b", "flux-2-klein-4b-fp8"),
        ("z-image", "z_image_de_turbo_v1_bf16", "z_image_turbo_bf16"),
        ("krea-2", "krea2_raw_bf16", "krea2_turbo_bf16"),
        ("ltx-2", "ltx-2.3-22b-dev", "ltx-2.3-22b-distilled-1.1"),
    ]:
        models = load(family, base), load(family, distilled), load(family, distilled, f"{family}:")
        assert [each.is_distilled for each in models] == [False, True, False]
        for model, name, warns in [(0, base, False), (1, distilled, False), (0, distilled, True)]:
            caplog.clear()
            settings = DenoiserSettings(denoiser_file=str(tmp_path / f"{name}.safetensors"))
            check_denoisers(models[model], settings, ["transformer"])
            assert ("is distilled, and" in caplog.text) == warns


def test_a_text_encoder_of_another_family_is_named_with_the_one_that_is_needed(tmp_path):
    def file_of(family, keeps=""):
        weights = comfyui.comfyui_weights(rf.families.load(f"tiny:{family}"), "text_encoder")
        return save(
            {name: each for name, each in weights.items() if re.match(keeps, name)}, tmp_path / family
        )

    for words, family, path in [
        ("the Qwen3-VL text encoder of width 16.*takes the Qwen3 text", "z-image", file_of("krea-2")),
        ("the Qwen3 text encoder of width 16.*takes the Qwen3-VL text", "krea-2", file_of("z-image")),
        ("the Qwen3 text encoder of width 8.*takes the Mistral 3", "flux2-dev", file_of("flux2-klein")),
        (
            "the Gemma 3 text encoder.*takes the Qwen3 text encoder of width 8",
            "flux2-klein",
            file_of("ltx-2"),
        ),
        ("lacks the Qwen2.5-VL vision tower", "qwen-image-edit", file_of("qwen-image", "(?!.*visual)")),
    ]:
        with pytest.raises(rf.SettingsError, match=words):
            rf.families.load(f"tiny:{family}", text_encoder_file=path)


def test_sizes_and_files_plan_offline_and_without_torch(wan22, tmp_path):
    others = [write_comfyui_files(tmp_path / name, name) for name in ("ltx-2", "qwen-image-edit")]
    script = (
        "import sys; from reelfeed.families import load; "
        "large = load('Wan-AI/Wan2.1-T2V-14B-Diffusers').spec; "
        "assert load('wan2.1-t2v-14b').spec == large != load('wan2.1-t2v').spec; "
        f"assert [load(**each).spec.family for each in {others!r}] == ['ltx-2', 'qwen-image-edit']; "
        f"assert load(**{wan22!r}).spec.family == 'wan2.2-t2v'; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
