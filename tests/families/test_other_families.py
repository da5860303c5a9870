"""What the contract test cannot see: released sizes, each family's traps, and ComfyUI's layouts."""

import functools
import json
import re
import shutil
import types

import diffusers
import pytest
import torch
from diffusers.loaders.lora_conversion_utils import _convert_hunyuan_video_lora_to_diffusers
from diffusers.loaders.single_file_utils import convert_mochi_transformer_checkpoint_to_diffusers
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import reelfeed as rf
from reelfeed.families.joint_attention import TYPICAL_TEXT_TOKENS
from reelfeed.families.runtime import encoders
from reelfeed.families.runtime.encoders import VaeEncoder
from support.families import smooth_pixels
from support.other_families import packed

BILLIONS_OF_PARAMETERS = {
    "flux-dev": 11.90,
    "sdxl": 2.57,
    "qwen-image": 20.43,
    "z-image": 6.15,
    "krea-2": 12.82,
    "hunyuan-video": 12.82,
    "hunyuan-video-1.5": 8.33,
    "mochi-1": 10.03,
}
VIDEO_FAMILIES = ["hunyuan-video", "hunyuan-video-1.5", "mochi-1"]
TURBO_MARKS = {
    "z-image": ("scheduler/scheduler_config.json", {"shift": 3.0}),
    "krea-2": ("model_index.json", {"is_distilled": True}),
}


def tiny(family):
    return rf.families.load(f"tiny:{family}")


@functools.cache
def real_size(family):
    model = rf.families.load(f"random:{family}")
    return model, model.load_denoiser(device="meta")


def edited(family, folder, file, **changes):
    shutil.copytree(tiny(family).checkpoint.folder(), folder / "model")
    path = folder / "model" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return rf.families.load(folder / "model")


def random_batch(spec, text_lengths, frames=1, height=32, width=32):
    generator = torch.Generator().manual_seed(0)
    texts = [
        {
            name: torch.randn([length if size == -1 else size for size in shape], generator=generator)
            for name, shape in spec.text_shapes.items()
        }
        for length in text_lengths
    ]
    fields = spec.latent_fields(frames, height, width)
    latents = {name: torch.randn(len(texts), *shape, generator=generator) for name, shape in fields.items()}
    return latents | spec.pad_texts(texts)


@pytest.mark.parametrize("family", BILLIONS_OF_PARAMETERS)
def test_real_size_has_the_released_number_of_parameters(family):
    count = sum(weight.numel() for weight in real_size(family)[1].parameters())
    assert round(count / 1e9, 2) == BILLIONS_OF_PARAMETERS[family]


def count_flops(model, denoiser, size, device="cpu"):
    """By module. Only the plain attention kernel is counted on a CPU."""
    batch = random_batch(model.spec, [TYPICAL_TEXT_TOKENS], *size)
    if "glyph_mask" in batch:
        batch["glyph_mask"][:] = False
    batch = {name: value.to(device) for name, value in batch.items()}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.predict(denoiser.requires_grad_(False), batch["latents"], torch.ones(1, device=device), batch)
    return {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}


@pytest.mark.parametrize("family", ["flux-dev", "qwen-image", "z-image", "krea-2", *VIDEO_FAMILIES])
@pytest.mark.parametrize("side", [128, 384])
def test_the_cost_is_what_torch_counts_in_the_blocks(family, side):
    model, size = tiny(family), (1, side, side)
    spec = model.describe(model.tiny_configs)
    counts = count_flops(model, model.load_denoiser(), size)
    block = re.compile(r"(transformer_blocks|Model\.(layers|\w+_refiner))\.\d+$")
    in_blocks = sum(count for name, count in counts.items() if block.search(name))

    # Mochi's last block has no feed-forward layer for text, which shows in a model of two blocks.
    tolerance = 0.04 if family == "mochi-1" else 0.01
    assert spec.flops(spec.num_tokens(*size)) == pytest.approx(in_blocks, rel=tolerance)


def test_the_cost_of_sdxl_is_what_torch_counts_at_real_size():
    (model, denoiser), size = real_size("sdxl"), (1, 1024, 1024)
    counted = count_flops(model, denoiser, size, "meta")["Global"]

    assert model.spec.flops(model.spec.num_tokens(*size)) == pytest.approx(counted, rel=0.002)


@pytest.mark.parametrize("family", ["flux-dev", "qwen-image", "hunyuan-video", "hunyuan-video-1.5"])
@pytest.mark.parametrize("num_tokens", [256, 6889])
def test_sampling_follows_the_checkpoints_scheduler(family, num_tokens):
    model, steps = tiny(family), 7
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(model.checkpoint.configs["scheduler"])
    names = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
    mu = calculate_shift(num_tokens, *(scheduler.config[name] for name in names))
    scheduler.set_timesteps(sigmas=torch.linspace(1, 1 / steps, steps).tolist(), mu=mu)

    assert model.sampling_sigmas(steps, num_tokens) == pytest.approx(scheduler.sigmas[:-1].tolist(), abs=1e-5)


@pytest.mark.parametrize("family", TURBO_MARKS)
@pytest.mark.parametrize("is_turbo", [False, True])
def test_a_sample_is_the_pipelines_whose_guidance_counts_from_zero(family, is_turbo, tmp_path):
    file, changes = TURBO_MARKS[family]
    model = edited(family, tmp_path, file, **changes) if is_turbo else tiny(family)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model.checkpoint.folder())
    size, steps = {"height": 32, "width": 48}, None if is_turbo else 3
    texts = model.text_encoder("cpu")(["a kite", "blurred"])
    ours = model.sample({}, *texts, frames=1, **size, device="cpu", steps=steps)

    noise = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    layout = packed if family == "krea-2" else lambda latents: latents[:, :, 0]
    call = {"num_inference_steps": 8, "guidance_scale": 0} if is_turbo else {"num_inference_steps": steps}
    theirs = pipeline(
        "a kite", negative_prompt="blurred", latents=layout(noise), output_type="latent", **size, **call
    )
    torch.testing.assert_close(layout(ours), theirs.images, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", TURBO_MARKS)
def test_training_a_turbo_model_warns(family, tmp_path, caplog):
    file, changes = TURBO_MARKS[family]
    turbo = edited(family, tmp_path, file, **changes)
    for model in (tiny(family), turbo):
        rf.train("synthetic:1x32x32", model.name, tmp_path / "run", steps=1, save=False, eval_samples=0)
        assert ("training undoes that" in caplog.text) == (model is turbo)
    assert [rf.families.load(name).is_distilled for name in (family, f"{family}-turbo")] == [False, True]


def test_kreas_checkpoint_chooses_the_layers_of_its_text(tmp_path):
    usual = tiny("krea-2")
    swapped = edited("krea-2", tmp_path, "model_index.json", text_encoder_select_layers=[2, 1])
    first, second = (model.text_encoder("cpu")(["kite"])[0]["text_embeds"] for model in (usual, swapped))

    assert len(first) == len("kite") + 5
    assert torch.equal(first, second.flip(1))
    assert usual.text_identity() != swapped.text_identity()
    assert usual.latent_identity() == swapped.latent_identity()


@pytest.mark.parametrize("family", BILLIONS_OF_PARAMETERS)
def test_one_sampling_step_starts_from_pure_noise(family):
    assert tiny(family).sampling_sigmas(1, 1024) == [1.0]


@pytest.mark.parametrize("family", BILLIONS_OF_PARAMETERS)
def test_narrow_weights_take_float32_times(family):
    model = tiny(family)
    batch, sigma = random_batch(model.spec, [3, 5]), torch.tensor([0.25, 0.75])
    with torch.no_grad():
        wide, narrow = (
            model.predict(model.load_denoiser(dtype=dtype), batch["latents"].to(dtype), sigma, batch)
            for dtype in (torch.float32, torch.bfloat16)
        )
    assert (narrow - wide).norm() < 0.05 * wide.norm()


@pytest.mark.parametrize(
    ("family", "length"),
    [
        *((family, 512) for family in ("qwen-image", "z-image", "krea-2")),
        *(("hunyuan-video", 256), ("hunyuan-video-1.5", 1000), ("mochi-1", 256)),
    ],
)
def test_a_long_prompt_is_cut_where_the_pipeline_cuts_it(family, length):
    long, short = tiny(family).text_encoder("cpu")(["word " * 300, "word"])
    assert len(short["text_embeds"]) < len(long["text_embeds"]) == length


@pytest.mark.parametrize("family", ["flux-dev", "hunyuan-video"])
def test_training_embeds_a_guidance_of_one(family):
    model = tiny(family)
    batch, sigma, denoiser = random_batch(model.spec, [3]), torch.tensor([0.5]), model.load_denoiser()
    unset, one, six = (
        model.predict(denoiser, batch["latents"], sigma, batch | extra)
        for extra in ({}, {"guidance": torch.tensor([1.0])}, {"guidance": torch.tensor([6.0])})
    )
    assert torch.equal(unset, one)
    assert not torch.allclose(unset, six, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "file", "changes"),
    [
        ("flux-dev", "transformer/config.json", {"guidance_embeds": False}),
        ("sdxl", "unet/config.json", {"time_cond_proj_dim": 256}),
        ("sdxl", "scheduler/scheduler_config.json", {"prediction_type": "sample"}),
    ],
)
def test_a_relative_with_another_objective_is_refused(family, file, changes, tmp_path):
    with pytest.raises(rf.ReelfeedError, match="no known family"):
        edited(family, tmp_path, file, **changes)


@pytest.mark.parametrize(
    "changes",
    [{}, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}],
    ids=["noise", "velocity"],
)
def test_sdxl_follows_the_checkpoints_noise_schedule(changes, tmp_path):
    model = edited("sdxl", tmp_path, "scheduler/scheduler_config.json", **changes)
    scheduler = diffusers.DDPMScheduler.from_pretrained(tmp_path / "model" / "scheduler")
    clean, noise = torch.randn(2, 4, 4, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    sigma, timesteps = torch.tensor([0, 0.25, 0.981, 1]), torch.tensor([0, 250, 981, 999])

    torch.testing.assert_close(
        model.add_noise(clean, noise, sigma), scheduler.add_noise(clean, noise, timesteps)
    )
    expected = scheduler.get_velocity(clean, noise, timesteps) if changes else noise
    torch.testing.assert_close(model.target(clean, noise, sigma), expected)


def test_sdxl_is_told_each_files_size_and_crop():
    sources = torch.tensor([[3000, 4000], [1000, 8000], [16, 32]])
    fields = tiny("sdxl").latent_encoder("cpu")(smooth_pixels(3, 1, 32, 64), sources)

    assert fields["time_ids"].dtype == torch.int64  # the cache would round floats to bfloat16
    assert fields["time_ids"].tolist() == [
        [3000, 4000, 8, 0, 32, 64],
        [1000, 8000, 0, 96, 32, 64],
        [16, 32, 0, 0, 32, 64],
    ]


@pytest.mark.parametrize(("family", "by_default"), [("sdxl", True), ("mochi-1", False)])
def test_the_checkpoint_decides_if_an_empty_prompt_is_blank(family, by_default, tmp_path):
    other = edited(family, tmp_path, "model_index.json", force_zeros_for_empty_prompt=not by_default)

    for model, is_blank in ((tiny(family), by_default), (other, not by_default)):
        word, empty = model.text_encoder("cpu")(["word", ""])
        assert all(field.any() for field in word.values())
        assert all(bool(field.any()) != is_blank for field in empty.values())
    assert other.text_identity() != tiny(family).text_identity()


@pytest.mark.parametrize("family", ["hunyuan-video", "hunyuan-video-1.5"])
@pytest.mark.parametrize("text_lengths", [[4], [2, 5]])
def test_hunyuan_attends_as_the_stock_model_with_a_small_mask_or_none(family, text_lengths):
    model = tiny(family)
    ours = model.load_denoiser()
    stock = type(ours).from_pretrained(model.checkpoint.folder() / "transformer")
    batch, masks = random_batch(model.spec, text_lengths, frames=5), []
    for block in model.blocks(ours):
        block.attn.register_forward_pre_hook(
            lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True
        )

    results = []
    for denoiser in (ours, stock):
        output = model.predict(denoiser, batch["latents"], torch.full([len(text_lengths)], 0.5), batch)
        output.square().mean().backward()
        results.append((output, {name: weight.grad for name, weight in denoiser.named_parameters()}))

    torch.testing.assert_close(*results)
    assert len(masks) == 2
    assert all(mask is None if len(text_lengths) == 1 else mask.shape[:3] == (2, 1, 1) for mask in masks)


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_only_clips_past_the_limit_are_encoded_in_tiles(family, monkeypatch):
    model = tiny(family)
    encoder, pixels = model.latent_encoder("cpu"), smooth_pixels(2, 1, 16, 304)
    whole = encoder(pixels)["latents"]
    monkeypatch.setattr(encoders, "MAX_UNTILED_PIXELS", 16 * 304 - 1)
    tiled = encoder(pixels)["latents"]
    monkeypatch.undo()

    assert tiled.shape == whole.shape == (2, *model.spec.latent_shape(1, 16, 304))
    assert not torch.equal(tiled, whole)
    assert torch.equal(encoder(pixels)["latents"], whole)


@pytest.mark.parametrize("frames", [17, 21, 25])
def test_hunyuan_keeps_the_length_of_clips_that_span_several_windows(frames):
    model, pixels = tiny("hunyuan-video"), smooth_pixels(1, frames, 16, 16)
    latents = model.latent_encoder("cpu")(pixels)["latents"]

    assert latents.shape[1:] == model.spec.latent_shape(frames, 16, 16)
    assert model.decode(latents).shape == pixels.shape


@torch.no_grad()
def test_mochi_in_bfloat16_is_closer_to_float32_than_the_stock_encoder():
    model, pixels = tiny("mochi-1"), smooth_pixels(1, 1, 32, 32)

    def vae(dtype):
        return diffusers.AutoencoderKLMochi.from_pretrained(model.checkpoint.folder() / "vae").to(dtype)

    exact, stock = (VaeEncoder(vae(dtype))(pixels) for dtype in (torch.float32, torch.bfloat16))
    ours = model.vae_encoder(vae(torch.bfloat16), total_pixels=0)(pixels)

    assert (ours - exact).norm() < 0.2 * (stock - exact).norm()


def random_layers(denoiser, names):
    generator, layers = torch.Generator().manual_seed(0), {}
    for name in names:
        outputs, inputs = denoiser.get_submodule(name).weight.shape
        layers[name] = (
            torch.randn(2, inputs, generator=generator),
            torch.randn(outputs, 2, generator=generator),
        )
    return layers


def first_block_layers(model, denoiser, left_out):
    names = [name for name, _ in denoiser.named_modules() if name.split(".")[1:2] == ["0"]]
    return random_layers(denoiser, [n for n in names if n.endswith(model.lora_targets) and left_out not in n])


def change(down, up):
    """A few columns of the change to a weight."""
    return up @ down[:, :3]


@pytest.mark.parametrize("family", ["hunyuan-video", "hunyuan-video-1.5"])
def test_diffusers_reads_hunyuans_fused_layers_as_the_original_ones(family):
    model, denoiser = real_size(family)
    layers = first_block_layers(model, denoiser, left_out="to_k")
    stored = {
        f"{name}.lora_{which}.weight": matrix
        for name, layer in model.comfyui_layers(layers).items()
        for which, matrix in zip("AB", layer, strict=True)
    }
    converted = _convert_hunyuan_video_lora_to_diffusers(stored)

    def converted_change(name):
        return change(*(converted[f"transformer.{name}.lora_{which}.weight"] for which in "AB"))

    assert len(layers) >= 11
    for name, layer in layers.items():
        torch.testing.assert_close(converted_change(name), change(*layer))
    assert not converted_change("transformer_blocks.0.attn.to_k").any()


def test_diffusers_reads_mochis_fused_layers_as_the_original_ones():
    model, denoiser = real_size("mochi-1")
    layers = first_block_layers(model, denoiser, left_out="to_k")
    changes = {
        f"{name.removeprefix('diffusion_model.')}.weight": change(*layer)
        for name, layer in model.comfyui_layers(layers).items()
    }
    # The converter wants every weight of a whole model.
    checkpoint = types.SimpleNamespace(keys=changes.keys, pop=lambda name: changes.pop(name, torch.zeros(6)))
    converted = convert_mochi_transformer_checkpoint_to_diffusers(checkpoint)

    assert len(layers) == 11
    assert not changes
    for name, layer in layers.items():
        torch.testing.assert_close(converted[f"{name}.weight"], change(*layer))


@pytest.mark.parametrize(
    ("family", "name", "key"),
    [
        (
            "flux-dev",
            "single_transformer_blocks.3.attn.to_q",
            "transformer.single_transformer_blocks.3.attn.to_q",
        ),
        ("qwen-image", "transformer_blocks.3.attn.to_q", "diffusion_model.transformer_blocks.3.attn.to_q"),
        ("z-image", "layers.3.attention.to_q", "diffusion_model.layers.3.attention.to_q"),
        ("krea-2", "transformer_blocks.3.attn.to_gate", "diffusion_model.transformer_blocks.3.attn.to_gate"),
        ("sdxl", "up_blocks.0.attentions.1.proj_in", "lora_unet_up_blocks_0_attentions_1_proj_in"),
    ],
)
def test_image_families_use_the_keys_of_comfyuis_own_table(family, name, key):
    assert list(tiny(family).comfyui_layers({name: None})) == [key]


def test_a_layer_that_comfyui_has_no_name_for_is_refused(tmp_path):
    model = tiny("hunyuan-video")
    denoiser = model.load_denoiser()
    model.add_lora(denoiser, rank=2, targets=["proj_in"])

    with pytest.raises(rf.ReelfeedError, match=r"context_embedder.proj_in.*diffusers' names"):
        model.save_lora(denoiser, tmp_path / "lora.safetensors", names="comfyui")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("key", "suffixes"),
    [
        ("lora_unet_single_blocks_0_linear1", ("lora_down", "lora_up")),
        ("transformer.single_blocks.0.linear1", ("lora_A", "lora_B")),
    ],
    ids=["kohya", "diffusion-pipe"],
)
def test_training_continues_from_another_tools_hunyuan_lora(key, suffixes, tmp_path):
    model, generator = tiny("hunyuan-video"), torch.Generator().manual_seed(0)
    down, up = torch.randn(2, 32, generator=generator), torch.randn(7 * 32, 2, generator=generator)
    stored = {f"{key}.{suffix}.weight": matrix for suffix, matrix in zip(suffixes, (down, up), strict=True)}
    save_file(stored | {f"{key}.alpha": torch.tensor(1.0)}, tmp_path / "lora.safetensors")
    denoiser = model.load_denoiser()
    model.load_lora(denoiser, tmp_path / "lora.safetensors")

    block = denoiser.single_transformer_blocks[0]
    parts = (block.attn.to_q, block.attn.to_k, block.attn.to_v, block.proj_mlp)
    torch.testing.assert_close(torch.cat([part.get_delta_weight("default") for part in parts]), up @ down / 2)


def test_hunyuans_text_refiner_takes_its_original_names():
    model = tiny("hunyuan-video")
    refiner = "context_embedder.token_refiner.refiner_blocks.0"
    names = [
        f"{refiner}.{layer}" for layer in ("attn.to_out.0", "ff.net.0.proj", "ff.net.2", "norm_out.linear")
    ]
    layers = random_layers(model.load_denoiser(), names)
    stored = {f"{name}.lora_B.weight": up for name, (_, up) in model.comfyui_layers(layers).items()}

    expected = {f"transformer.{name}.lora_B.weight": up for name, (_, up) in layers.items()}
    torch.testing.assert_close(_convert_hunyuan_video_lora_to_diffusers(stored), expected)


def test_a_llama_3_tokenizer_is_read_as_it_was_saved(tmp_path):
    folder = rf.synthetic.save_tiny_model("hunyuan-video", tmp_path)
    [expected] = rf.families.load(folder).text_encoder("cpu")(["a red fox runs"])
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(
        json.dumps(index | {"tokenizer": ["transformers", "LlamaTokenizerFast"]})
    )
    [found] = rf.families.load(folder).text_encoder("cpu")(["a red fox runs"])
    assert torch.equal(found["text_embeds"], expected["text_embeds"])


def test_z_image_trains_at_the_shift_of_turbo_and_samples_at_its_own():
    model = tiny("z-image")
    assert (model.default_shift(4096), model.sampling_sigmas(2, 4096)) == (3, [1, 6 / 7])
