"""Models from single files, against the diffusers folders that the files were written from."""

import json
import math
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
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

import reelfeed as rf
from reelfeed.families.runtime.components import load_components
from reelfeed.families.runtime.encoder_files import tokenizer_digest
from support import comfyui
from support.comfyui import save, scaled_fp8, write_comfyui_files

PROMPTS = ['a red "kite"', "the cat moves left, 12 times"]


def weights_of(model, component):
    if component in model.experts:
        return dict(model.load_denoiser(component).state_dict())
    return dict(load_components(model.checkpoint, [component], "cpu", torch.float32)[component].state_dict())


def stored_weights(source, component):
    (path,) = (source.checkpoint.folder() / component).glob("*.safetensors")
    return load_file(path)


def assert_equal(weights, expected):
    weights.pop("encoder.embed_tokens.weight", None)  # T5's second name for `shared`, which is not saved
    assert weights.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(weights[name], expected[name])]


def assert_same_weights(model, source, components):
    for name in components:
        assert_equal(weights_of(model, name), stored_weights(source, name))


def assert_same_texts(model, source, tolerance=1e-6):
    texts, expected = (each.text_encoder("cpu")(PROMPTS) for each in (model, source))
    torch.testing.assert_close(texts, expected, rtol=0, atol=tolerance)


def as_released(folder, family):
    """A tiny model's folder, with what only its configs say set to the values of the released models."""
    rf.synthetic.save_tiny_model(family, folder)
    for name, changes in {"vae": ("latents_mean", "latents_std"), "text_encoder": ()}.items():
        config = json.loads((path := folder / name / "config.json").read_text())
        config = {key: value for key, value in config.items() if key not in changes}
        if config.get("model_type") == "llama":
            config |= {"rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
        elif "qwen" in config.get("model_type", ""):
            config.get("text_config", config)["rms_norm_eps"] = 1e-6
        path.write_text(json.dumps(config))
    if family == "mochi-1":  # diffusers' converter counts on the released depth.
        (path,) = folder.glob("transformer/*.safetensors")
        weights = {re.sub(r"blocks\.1\.", "blocks.47.", name): each for name, each in load_file(path).items()}
        first = [name for name in weights if "blocks.0." in name]
        weights |= {name.replace("0", str(n), 1): weights[name] for name in first for n in range(1, 47)}
        save({name: torch.randn_like(each) for name, each in weights.items()}, path)
        config = json.loads((path := folder / "transformer/config.json").read_text())
        path.write_text(json.dumps(config | {"num_layers": 48}))
    return rf.families.load(folder)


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
        assert_same_texts(model, source)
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


@pytest.mark.parametrize("form", ["scale_weight", "weight_scale"])
def test_scaled_fp8_is_each_weight_times_its_scale(form, tmp_path):
    source = rf.families.load("tiny:flux-dev")  # Its layers are fused, so scales must follow their parts.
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


def test_the_stand_in_of_wans_vae_has_the_names_that_diffusers_expects():
    vae = diffusers.AutoencoderKLWan(base_dim=2)
    converted = convert_wan_vae_to_diffusers(comfyui._wan_vae(vae.state_dict(), vae.config))
    torch.testing.assert_close(converted, dict(vae.state_dict()))


def test_the_tokenizer_in_umt5s_file_gives_sentencepieces_ids(wan22):
    model = rf.families.load(**wan22)
    tokenizer = load_components(model.checkpoint, ["tokenizer"], "cpu", torch.float32)["tokenizer"]
    original = sentencepiece.SentencePieceProcessor(model_proto=comfyui.sentencepiece_model(), add_eos=True)
    texts = [*PROMPTS, " a  café ", ""]
    assert tokenizer(texts).input_ids == original.encode(texts)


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


def test_wrong_files_are_named_for_what_they_are(wan22, tmp_path):
    weights, whole = load_file(wan22["model"]), Path(wan22["model"]).read_bytes()
    layer, zeros = "blocks.0.ffn.0", torch.zeros(2, 2)
    torch.save(zeros, tmp_path / "pickle")
    cases = {
        "is a LoRA": {"diffusion_model.blocks.0.ffn.0.lora_down.weight": zeros},
        "holds the Wan VAE, and no denoiser. Give it as `vae_file`": load_file(wan22["vae_file"]),
        "holds no denoiser of a known family": {"classifier.weight": zeros},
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


def header_only(path, shapes):
    """A file of the released size that takes no room, since its tensors are a hole."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    with path.open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return path


@pytest.mark.skipif(sys.platform == "win32", reason="Its files have no holes.")
@pytest.mark.parametrize(
    ("size", "name"),
    [
        ("wan2.1-t2v-1.3b", "any"),
        ("wan2.1-i2v-720p", "wan2.1_i2v_720p_14B_fp16"),
    ],
)
def test_a_released_size_is_told_from_its_header(size, name, tmp_path):
    named = rf.families.load(size)
    denoiser = named.load_denoiser(device="meta")
    theirs = comfyui._WRITERS[named.denoiser_class](denoiser.state_dict(), denoiser.config)
    model = rf.families.load(
        header_only(tmp_path / f"{name}.safetensors", {k: v.shape for k, v in theirs.items()})
    )
    assert model.spec == named.spec
    assert model.checkpoint.known_configs["scheduler"] == named.checkpoint.known_configs["scheduler"]


def test_sizes_and_files_plan_offline_and_without_torch(wan22):
    script = (
        "import sys; from reelfeed.families import load; "
        "large = load('Wan-AI/Wan2.1-T2V-14B-Diffusers').spec; "
        "assert load('wan2.1-t2v-14b').spec == large != load('wan2.1-t2v').spec; "
        f"assert load(**{wan22!r}).spec.family == 'wan2.2-t2v'; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
