"""Names, folders, identities, tiny models and single files."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

import reelfeed as rf
from reelfeed.families import Wan21TextToVideo, registry
from reelfeed.families.runtime.streaming import DenoiserStream, empty_denoiser
from support.families import smooth_pixels

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def folder(tmp_path):
    rf.synthetic.save_tiny_model("wan2.1-t2v", tmp_path / "wan")
    return tmp_path / "wan"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def identities(model):
    model = rf.families.load(model)
    return model.latent_identity(), model.text_identity()


def test_specs_and_identities_import_neither_torch_nor_diffusers(folder):
    script = f"""
import sys
from reelfeed import families
for name in families.names():
    assert all(families.load(prefix + name).spec.family == name for prefix in ("", "tiny:", "random:"))
model = families.load({str(folder)!r})
model.spec, model.latent_identity(), model.text_identity()
assert not {{"torch", "diffusers", "transformers", "huggingface_hub"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_wan_geometry_is_vectorised():
    spec = rf.families.load("wan2.1-t2v").spec
    tokens = spec.num_tokens(np.array([1, 81]), np.array([480, 480]), np.array([832, 832]))

    assert tokens.tolist() == [1560, 32760]
    assert spec.flops(tokens).tolist() == [spec.flops(1560), spec.flops(32760)]
    assert rf.families.load("wan2.2-ti2v").spec.latent_shape(121, 704, 1280) == (48, 31, 44, 80)


@pytest.mark.parametrize(
    ("family", "billions"), [("wan2.1-t2v", 1.42), ("wan2.1-i2v", 16.39), ("wan2.2-ti2v", 5.0)]
)
def test_real_sizes_and_costs_match_the_denoiser(family, billions):
    model = rf.families.load(f"random:{family}")
    denoiser, size = model.load_denoiser(device="meta"), (17, 480, 832)
    shapes = model.spec.latent_fields(*size) | {"text_embeds": (512, 4096)}
    batch = {name: torch.empty(1, *shape, device="meta") for name, shape in shapes.items()}
    assert sum(weight.numel() for weight in denoiser.parameters()) == pytest.approx(billions * 1e9, rel=0.005)

    num_blocks, counts = len(denoiser.blocks), []
    for kept in (2, 1):  # blocks cost the same, and tracing all of them is slow
        del denoiser.blocks[kept:]
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model.predict(denoiser, batch["latents"], torch.empty(1, device="meta"), batch)
        counts.append(counter.get_total_flops())
    counted = counts[1] + (num_blocks - 1) * (counts[0] - counts[1])
    assert model.spec.flops(model.spec.num_tokens(*size)) == pytest.approx(counted, rel=0.02)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wan21-t2v", "Did you mean 'wan2.1-t2v'"),
        ("tiny:flux", "no model family 'flux'"),
        ("./no/such/folder", "not a family, a folder or a hub id"),
        (__file__, "is a file"),
    ],
)
def test_unknown_models_are_refused(name, words):
    with pytest.raises(rf.ReelfeedError, match=words):
        rf.families.load(name)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "model_index.json").unlink(), "has no model_index.json"),
        (lambda folder: (folder / "vae" / "config.json").write_text("{"), "config.json cannot be read"),
        (lambda folder: shutil.rmtree(folder / "vae"), "lack 'vae'"),
        (lambda folder: edit_json(folder / "model_index.json", _class_name="Other"), "no known family"),
        (lambda folder: edit_json(folder / "model_index.json", vae=["os", "system"]), "names no diffusers"),
        (lambda folder: (folder / "vae" / WEIGHTS).unlink(), "Cannot load .*vae"),
        (lambda folder: (folder / "vae" / WEIGHTS).write_bytes(b"cut"), "Cannot load .*vae"),
        (lambda folder: edit_json(folder / "vae" / "config.json", num_res_blocks=2), "vae"),
    ],
)
def test_damaged_folders_are_explained(folder, damage, words):
    damage(folder)
    with pytest.raises(rf.ReelfeedError, match=words):
        rf.families.load(folder).latent_encoder("cpu")


def test_pickled_weights_are_never_read(folder):
    torch.save(load_file(folder / "vae" / WEIGHTS), folder / "vae" / "diffusion_pytorch_model.bin")
    (folder / "vae" / WEIGHTS).unlink()
    with pytest.raises(rf.ReelfeedError, match="safetensors"):
        rf.families.load(folder).latent_encoder("cpu")


@pytest.mark.parametrize("kept", ["vae", "text_encoder", "transformer"])
def test_each_stage_reads_only_its_own_weights(folder, kept):
    for weights in folder.glob("*/*.safetensors"):
        if weights.parent.name != kept:
            weights.unlink()
    model = rf.families.load(folder)
    stages = {
        "vae": lambda: model.latent_encoder("cpu")(smooth_pixels(1, 1, 16, 16))["latents"],
        "text_encoder": lambda: model.text_encoder("cpu")(["a fox"])[0]["text_embeds"],
        "transformer": lambda: model.load_denoiser().proj_out.weight,
    }
    assert stages[kept]().isfinite().all()


def test_a_text_encoder_that_stores_its_embedding_once_loads_whole(folder):
    expected = rf.families.load(folder).text_encoder("cpu")(["a fox"])[0]["text_embeds"]
    path = folder / "text_encoder" / "model.safetensors"
    weights = load_file(path)
    embedding = weights.pop("encoder.embed_tokens.weight", weights["shared.weight"])
    save_file(
        {name: weight.clone() for name, weight in (weights | {"shared.weight": embedding}).items()}, path
    )
    edit_json(path.with_name("config.json"), tie_word_embeddings=False)

    assert torch.equal(rf.families.load(folder).text_encoder("cpu")(["a fox"])[0]["text_embeds"], expected)


def test_constants_come_from_the_checkpoint(tmp_path):
    folder = rf.synthetic.save_tiny_model("wan2.2-t2v", tmp_path)
    pixels = smooth_pixels(1, 1, 16, 16)
    before = rf.families.load(folder).latent_encoder("cpu")(pixels)["latents"]
    std = json.loads((folder / "vae" / "config.json").read_text())["latents_std"]
    edit_json(folder / "vae" / "config.json", latents_std=[2 * value for value in std])
    edit_json(folder / "model_index.json", boundary_ratio=0.6)
    edit_json(folder / "scheduler" / "scheduler_config.json", flow_shift=12.0)
    model = rf.families.load(folder)

    torch.testing.assert_close(model.latent_encoder("cpu")(pixels)["latents"], before / 2)
    assert model.experts == {"transformer": (0.6, 1.0), "transformer_2": (0.0, 0.6)}
    assert model.default_shift(1000) == 12


def test_identities_follow_content_and_nothing_else(folder):
    latent, text = identities(folder)
    assert (latent, text) == identities("tiny:wan2.1-t2v")

    edit_json(folder / "vae" / "config.json", _diffusers_version="9.9")
    (folder / "vae" / "diffusion_pytorch_model.fp16.safetensors").write_bytes(b"a variant")
    (folder / "transformer" / WEIGHTS).write_bytes(b"fine-tuned")
    assert identities(folder) == (latent, text)

    weights = bytearray((folder / "vae" / WEIGHTS).read_bytes())
    weights[-1] ^= 1
    (folder / "vae" / WEIGHTS).write_bytes(weights)
    new_latent, same_text = identities(folder)
    assert (new_latent != latent, same_text) == (True, text)

    edit_json(folder / "text_encoder" / "config.json", layer_norm_epsilon=1e-3)
    assert identities(folder)[1] != text


def test_families_share_an_identity_only_if_they_store_the_same():
    t2v, experts, i2v = (identities(f"tiny:{name}") for name in ("wan2.1-t2v", "wan2.2-t2v", "wan2.2-i2v"))
    assert t2v == experts
    assert (i2v[0] != t2v[0], i2v[1]) == (True, t2v[1])


def test_tiny_models_built_at_once_are_equal_and_leave_the_global_generator_alone(tmp_path, monkeypatch):
    expected = identities("tiny:wan2.1-t2v")
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path))
    with torch.random.fork_rng():
        state = torch.manual_seed(123).get_state()
        with ThreadPoolExecutor(3) as pool:
            built = list(pool.map(identities, ["tiny:wan2.1-t2v"] * 3))
        model = rf.families.load("tiny:wan2.1-t2v")
        model.add_lora(model.load_denoiser(), rank=2)
        assert torch.equal(torch.get_rng_state(), state)
    assert built == [expected] * 3


def test_any_rank_builds_the_whole_tiny_model(tmp_path, monkeypatch):
    expected = identities("tiny:wan2.1-i2v")
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path))
    monkeypatch.setenv("RANK", "1")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        assert identities("tiny:wan2.1-i2v") == expected
        assert rf.families.load("tiny:wan2.1-i2v").load_denoiser().proj_out.weight.any()
    finally:
        torch.distributed.destroy_process_group()


def test_identities_need_no_writable_home(folder, monkeypatch):
    expected = identities(folder)
    monkeypatch.setenv("REELFEED_HOME", str(folder / "model_index.json"))
    assert identities(folder) == expected


def test_a_tiny_model_is_not_saved_over_other_files(folder):
    with pytest.raises(rf.ReelfeedError, match="not an empty folder"):
        rf.synthetic.save_tiny_model("wan2.2-t2v", folder)


def test_the_tiny_models_latents_have_unit_variance_and_a_posterior():
    encoder = rf.families.load("tiny:wan2.1-t2v").latent_encoder("cpu", posterior="sample")
    pixels = smooth_pixels(8, 5, 32, 32)
    fields, vae = encoder(pixels), encoder.components["vae"]
    with torch.no_grad():
        posterior = vae.encode((pixels / 127.5 - 1).transpose(1, 2)).latent_dist

    assert abs(fields["latents"].mean()) < 0.3
    assert 0.7 < fields["latents"].std() < 1.4 < posterior.mean.std()
    std = torch.tensor(vae.config.latents_std).view(-1, 1, 1, 1)
    torch.testing.assert_close(fields["latent_std"], posterior.std / std)


@pytest.mark.parametrize(
    ("size", "words"), [((6, 32, 32), "not 6. Use 5 or 9"), ((5, 24, 32), "multiple of 16")]
)
def test_sizes_that_the_vae_would_cut_are_refused(size, words):
    with pytest.raises(rf.ReelfeedError, match=words):
        rf.families.load("tiny:wan2.1-t2v").latent_encoder("cpu")(smooth_pixels(1, *size))


def test_sampling_is_seeded_guided_and_loads_a_missing_expert():
    model = rf.families.load("tiny:wan2.2-t2v")
    texts = model.text_encoder("cpu")(["a fox", ""])
    both = {name: model.load_denoiser(name) for name in model.experts}

    def sample(denoisers=both, texts=texts, **options):
        return model.sample(
            denoisers, *texts, frames=1, height=32, width=32, device="cpu", steps=3, **options
        )

    assert torch.equal(sample({"transformer": both["transformer"]}), sample())
    assert not torch.equal(sample(seed=1), sample())
    assert not torch.equal(sample(guidance=1), sample())
    torch.testing.assert_close(sample(guidance=0), sample(texts=texts[::-1], guidance=1))
    with pytest.raises(rf.ReelfeedError, match="cannot start from an image"):
        sample(image=torch.zeros(3, 32, 32, dtype=torch.uint8))


def test_a_random_model_has_seeded_weights_and_no_encoders(monkeypatch):
    monkeypatch.setattr(Wan21TextToVideo, "real_configs", Wan21TextToVideo.tiny_configs)
    model = rf.families.load("random:wan2.1-t2v")
    first, second = (model.load_denoiser(dtype=torch.bfloat16) for _ in range(2))
    batch = {"text_embeds": torch.ones(1, 512, 32)}
    noisy = torch.ones(1, 16, 1, 4, 4, dtype=torch.bfloat16)
    outputs = [model.predict(denoiser, noisy, torch.tensor([0.5]), batch) for denoiser in (first, second)]

    assert torch.equal(*outputs)
    assert 0.1 < outputs[0].std() < 10
    with pytest.raises(rf.ReelfeedError, match="only a denoiser"):
        model.latent_encoder("cpu")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_every_parameter_takes_the_dtype_and_rotary_tables_do_not(device):
    denoiser = rf.families.load("tiny:wan2.1-t2v").load_denoiser(device=device, dtype=torch.bfloat16)
    assert {weight.dtype for weight in denoiser.parameters()} == {torch.bfloat16}
    assert denoiser.rope.freqs_cos.itemsize >= 4


@pytest.mark.parametrize("family", rf.families.names())
def test_a_narrow_streamed_denoiser_is_what_diffusers_loads(family):
    model = rf.families.load(f"tiny:{family}")
    expert = model.denoiser_components[0]
    stream = DenoiserStream.open(model, expert, torch.bfloat16, None)
    list(stream.load(torch.device("cpu")))
    ours, empty = stream.denoiser, empty_denoiser(model, expert, torch.bfloat16)
    assert [each.dtype for each in empty.parameters()] == [each.dtype for each in ours.parameters()]
    stock_class = getattr(diffusers, model.denoiser_class)
    stock = stock_class.from_pretrained(model.checkpoint.folder() / expert, dtype=torch.bfloat16)
    torch.testing.assert_close(dict(ours.named_parameters()), dict(stock.named_parameters()), rtol=0, atol=0)
    assert all(buffer.itemsize >= 4 for buffer in ours.buffers())


def test_weights_in_several_files_load_and_a_missing_one_is_named(folder):
    expected = rf.families.load(folder).load_denoiser()
    shutil.rmtree(folder / "transformer")
    expected.save_pretrained(folder / "transformer", max_shard_size="300KB")
    torch.testing.assert_close(rf.families.load(folder).load_denoiser().state_dict(), expected.state_dict())

    second = sorted(folder.glob("transformer/*.safetensors"))[1]
    second.unlink()
    with pytest.raises(rf.ReelfeedError, match=f"lacks {second.name}"):
        rf.families.load(folder).load_denoiser()


def original_name(name):
    """The key that Wan's own release gives a tensor."""
    renames = {
        "attn1": "self_attn",
        "attn2": "cross_attn",
        "to_out.0": "o",
        ".to_": ".",
        "ffn.net.0.proj": "ffn.0",
        "ffn.net.2": "ffn.2",
        "norm2": "norm3",
        "condition_embedder.": "",
        "embedder.linear_1": "embedding.0",
        "embedder.linear_2": "embedding.2",
        "time_proj": "time_projection.1",
        "proj_out": "head.head",
        ".scale_shift_table": ".modulation",
        "scale_shift_table": "head.modulation",
    }
    for ours, theirs in renames.items():
        name = name.replace(ours, theirs)
    return f"model.diffusion_model.{name}"


@pytest.mark.parametrize("rename", [str, original_name])
def test_a_single_file_replaces_the_denoisers_weights(folder, rename):
    weights = {name: weight + 1 for name, weight in load_file(folder / "transformer" / WEIGHTS).items()}
    save_file({rename(name): weight for name, weight in weights.items()}, folder / "single.safetensors")
    (folder / "transformer" / WEIGHTS).unlink()
    denoiser = rf.families.load(folder).load_denoiser(weights_file=str(folder / "single.safetensors"))

    torch.testing.assert_close(dict(denoiser.state_dict()), weights)


def test_single_files_that_do_not_fit_are_explained(folder):
    weights = load_file(folder / "transformer" / WEIGHTS)
    torch.save(weights, folder / "pickled.ckpt")
    model = rf.families.load("tiny:wan2.2-i2v")
    for path, words in [
        (f"transformer/{WEIGHTS}", "patch_embedding.weight is"),
        (f"vae/{WEIGHTS}", "holds the Wan VAE"),
        ("pickled.ckpt", "never read"),
        ("absent.safetensors", "not a file"),
    ]:
        with pytest.raises(rf.ReelfeedError, match=words):
            model.load_denoiser(weights_file=str(folder / path))


USER_FAMILY = """
from reelfeed.families import Wan21TextToVideo

class SteepWan(Wan21TextToVideo):
    family = "steep-wan"

    def default_shift(self, num_tokens):
        return 9.0
"""


def test_every_built_in_family_is_exported_with_a_docstring():
    exported = [getattr(rf.families, name) for name in rf.families.__all__]
    classes = [each for each in exported if rf.families.Model in getattr(each, "__mro__", ())[1:]]
    assert len(classes) == 17 and rf.families.names()[0] == "wan2.1-t2v"
    for each in classes:
        assert type(rf.families.load(f"tiny:{each.family}")) is each
        assert f"`{each.family}`" in each.__doc__


def test_a_registered_family_is_asked_before_the_built_in_ones(folder, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    @rf.families.register
    class MyWan(Wan21TextToVideo):
        family = "my-wan"

    assert rf.families.names()[-1] == "my-wan"
    assert rf.families.load("tiny:my-wan").spec.family == rf.families.load(folder).family == "my-wan"
    with pytest.raises(rf.ReelfeedError, match="built-in"):
        rf.families.register(Wan21TextToVideo)


def test_an_installed_package_adds_a_family_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "steep_wan.py").write_text(USER_FAMILY)
    info = tmp_path / "steep_wan-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: steep-wan\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[reelfeed.families]\nsteep-wan = steep_wan:SteepWan\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert rf.families.load("steep-wan").default_shift(1) == 9
