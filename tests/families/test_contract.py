"""What every family must do, checked on its tiny model against the stock diffusers pipeline."""

import copy
import functools
import inspect
import json
import types

import diffusers
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

import reelfeed as rf
from reelfeed.families import ModelSpec
from support.editing_cases import CASES as EDITING_CASES
from support.families import PROMPTS, Case, randomise_lora, smooth_pixels
from support.ltx2_cases import CASES as LTX2_CASES
from support.other_families import CASES as OTHER_CASES

HEIGHT, WIDTH = 32, 64
GIVEN = {"first_frame_given": torch.tensor([True])}

# Wan's scheduler rounds timesteps to integers, so the exact denoiser is told a slightly wrong sigma.
WAN = functools.partial(Case, tolerance=2e-2)
CASES = {
    "wan2.1-t2v": WAN(),
    "wan2.1-i2v": WAN(image=True),
    "wan2.2-t2v": WAN(),
    "wan2.2-i2v": WAN(image=True),
    "wan2.2-ti2v": WAN(),
    "wan2.2-ti2v from an image": WAN(image=True, pipeline_class="WanImageToVideoPipeline", batch=GIVEN),
    **EDITING_CASES,
    **OTHER_CASES,
    **LTX2_CASES,
}


class TinyModel:
    """A tiny model, one clip encoded by reelfeed, and the stock pipeline."""

    def __init__(self, name):
        self.case = CASES[name]
        self.model = rf.families.load(f"tiny:{name.split()[0]}")
        self.spec = self.model.spec
        self.frames = 1 if self.spec.fps is None else self.spec.time_ratio + 1
        self.pixels = smooth_pixels(1, self.frames, HEIGHT, WIDTH)
        self.fields = self.model.latent_encoder("cpu")(self.pixels, torch.tensor([[HEIGHT, WIDTH]]))
        self.clean = self.fields["latents"]
        self.text_encoder = self.model.text_encoder("cpu")
        self.texts = self.text_encoder(PROMPTS)
        self.batch = self.fields | self.spec.pad_texts(self.texts[:1]) | self.case.batch
        self.noise = torch.randn(self.clean.shape, generator=torch.Generator().manual_seed(1))

        pipeline_class = getattr(diffusers, self.case.pipeline_class or self.model.pipeline_class)
        self.pipeline = pipeline_class.from_pretrained(self.model.checkpoint.folder())
        self.pipeline.set_progress_bar_config(disable=True)
        self.case.prepare(self.pipeline)

    def exact_prediction(self, noisy, sigma):
        """What a perfect denoiser of this one clip returns, by reelfeed's conventions."""
        zeros, ones = torch.zeros_like(noisy), torch.ones_like(noisy)
        signal = self.model.add_noise(self.clean, zeros, sigma)
        noise = (noisy - signal) / self.model.add_noise(zeros, ones, sigma)
        return self.model.target(self.clean, noise, sigma)

    @functools.cached_property
    def run(self):
        """Runs the stock pipeline with the exact denoiser, noting each call and what reaches the decoder."""
        run = types.SimpleNamespace(calls=[])
        pipeline, case = self.pipeline, self.case

        def exact(expert, signature, *args, **kwargs):
            arguments = signature.bind(*args, **kwargs).arguments
            noisy = case.latents(next(iter(arguments.values())), self.clean.shape)
            sigma = case.sigma(arguments[case.time_argument].float().max().view(1))
            run.calls.append(
                types.SimpleNamespace(expert=expert, arguments=arguments, noisy=noisy, sigma=sigma)
            )
            return (case.output(self.exact_prediction(noisy, sigma)), *case.further_outputs(arguments))

        def decode(latents, *args, **kwargs):
            run.decoded = latents
            return type(pipeline.vae).decode(pipeline.vae, latents, *args, **kwargs)

        options = {"num_frames": self.frames} if self.spec.fps else {}
        if case.image:
            options["image"] = Image.fromarray(self.pixels[0, 0].permute(1, 2, 0).numpy())
        with pytest.MonkeyPatch.context() as patch:
            for expert in self.model.experts:
                denoiser = getattr(pipeline, expert)
                patch.setattr(
                    denoiser, "forward", functools.partial(exact, expert, inspect.signature(denoiser.forward))
                )
            patch.setattr(pipeline.vae, "decode", decode)
            run.output = pipeline(
                prompt=PROMPTS[0],
                height=HEIGHT,
                width=WIDTH,
                num_inference_steps=4,
                generator=torch.Generator().manual_seed(0),
                output_type="pt",
                **options,
                **case.call,
            )[0]
        return run

    def predict(self, denoiser):
        sigma = torch.tensor([0.6])
        return self.model.predict(
            denoiser, self.model.add_noise(self.clean, self.noise, sigma), sigma, self.batch
        )


@pytest.fixture(scope="module", params=CASES)
def tiny(request):
    return TinyModel(request.param)


def assert_same(ours, theirs, name):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), name
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{name}.{key}")
    elif isinstance(theirs, list) and theirs and isinstance(theirs[0], torch.Tensor):
        assert_same(dict(enumerate(ours)), dict(enumerate(theirs)), name)
    elif isinstance(theirs, torch.Tensor):
        ours = ours.float().expand(1) if ours.ndim == 0 else ours.float()
        theirs = theirs.float().expand(1) if theirs.ndim == 0 else theirs.float()
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-5, msg=lambda text: f"{name}: {text}")
    else:
        assert ours == theirs, name


def test_every_family_has_a_case():
    assert {name.split()[0] for name in CASES} == set(rf.families.names())


def test_the_stock_pipeline_recovers_our_latents_with_an_exact_denoiser(tiny):
    video = (tiny.pixels.float() / 127.5 - 1).transpose(1, 2)
    with torch.no_grad():
        raw = tiny.pipeline.vae.encode(video if tiny.model.vae_has_time_axis else video[:, :, 0])
    raw = raw.latent_dist.mode()
    scale = raw.std() / tiny.clean.std()

    torch.testing.assert_close(tiny.run.decoded, raw, atol=tiny.case.tolerance * scale.item(), rtol=0)


def test_the_denoiser_gets_from_us_what_it_gets_from_the_pipeline(tiny):
    assert {call.expert for call in tiny.run.calls} == set(tiny.model.experts)
    for call in (tiny.run.calls[0], tiny.run.calls[-1]):
        lowest, highest = tiny.model.experts[call.expert]
        assert lowest <= call.sigma <= highest
        denoiser, seen = tiny.model.load_denoiser(call.expert), {}

        def spy(*args, denoiser=denoiser, seen=seen, **kwargs):
            seen.update(inspect.signature(denoiser.forward).bind(*args, **kwargs).arguments)
            return denoiser(*args, **kwargs)

        with torch.no_grad():
            batch = tiny.batch | tiny.case.batch_of_call(call.arguments)
            ours = tiny.model.predict(spy, call.noisy, call.sigma, batch)
            theirs = getattr(tiny.pipeline, call.expert)(**call.arguments)[0]

        given = [
            {
                name: value
                for name, value in tiny.case.comparable(dict(arguments)).items()
                if name != "return_dict"
            }
            for arguments in (seen, call.arguments)
        ]
        given = [
            {name: value for name, value in arguments.items() if not isinstance(value, dict | None) or value}
            for arguments in given
        ]
        assert_same(*given, "arguments")
        torch.testing.assert_close(tiny.case.output(ours), theirs, atol=2e-4, rtol=1e-4)


def test_decode_gives_the_pipelines_pixels(tiny):
    pixels = tiny.model.decode(tiny.clean)

    assert (pixels.shape, pixels.dtype) == (tiny.pixels.shape, torch.uint8)
    assert (pixels - 255 * tiny.run.output.reshape(pixels.shape)).abs().mean() < 1


def test_the_spec_describes_what_the_encoders_give(tiny):
    spec = tiny.spec
    shapes = {name: tuple(field.shape[1:]) for name, field in tiny.fields.items()}
    assert shapes == spec.latent_fields(tiny.frames, HEIGHT, WIDTH)
    for text in tiny.texts:
        assert text.keys() == spec.text_shapes.keys()
        for name, shape in spec.text_shapes.items():
            assert text[name].shape == tuple(len(text[name]) if size == -1 else size for size in shape)
            assert (-1 in shape) == (name in spec.text_padding)
    assert ModelSpec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec


def test_a_saved_tiny_model_is_recognised(tiny):
    saved = rf.families.load(tiny.model.checkpoint.folder())

    assert type(saved) is type(tiny.model)
    assert saved.spec.to_dict() | {"cost": None} == tiny.spec.to_dict() | {"cost": None}
    assert saved.experts == tiny.model.experts


def test_prompts_encode_differently_and_whatever_their_neighbours(tiny):
    first, second = (tiny.spec.pad_texts(tiny.texts)["text_embeds"][row] for row in (0, 1))
    assert (first - second).abs().max() > 1e-2
    assert_same(tiny.text_encoder(PROMPTS[1:])[0], tiny.texts[1], "alone")


def test_a_batch_predicts_what_its_samples_do_alone(tiny):
    denoiser, sigma = tiny.model.load_denoiser(), torch.tensor([0.6, 0.3])
    pair = {name: torch.cat([value, value]) for name, value in tiny.batch.items()} | tiny.spec.pad_texts(
        tiny.texts
    )
    noisy = tiny.model.add_noise(pair["latents"], torch.cat([tiny.noise, -tiny.noise]), sigma)
    with torch.no_grad():
        together = tiny.model.predict(denoiser, noisy, sigma, pair)
        alone = tiny.model.predict(
            denoiser, noisy[1:], sigma[1:], tiny.batch | tiny.spec.pad_texts(tiny.texts[1:])
        )

    torch.testing.assert_close(together[1:], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_loss_falls_on_one_batch(tiny, method):
    denoiser = tiny.model.load_denoiser()
    if method == "lora":
        tiny.model.add_lora(denoiser, rank=8)
    trained = [weight for weight in denoiser.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=1e-2 if method == "lora" else 1e-3)
    target = tiny.model.target(tiny.clean, tiny.noise, torch.tensor([0.6]))
    losses = []
    for _ in range(6):
        loss = F.mse_loss(tiny.predict(denoiser), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert losses[-1] < 0.99 * losses[0]


@torch.no_grad()
def test_a_saved_lora_reloads_with_equal_output(tiny, tmp_path):
    model, expert = tiny.model, list(tiny.model.experts)[-1]
    denoiser = model.load_denoiser(expert)
    base = tiny.predict(denoiser)
    model.add_lora(denoiser, rank=2, alpha=5)
    randomise_lora(denoiser)
    expected = tiny.predict(denoiser)
    assert (expected - base).abs().max() > 1e-3
    model.save_lora(denoiser, tmp_path / "pytorch_lora_weights.safetensors")
    model.save_lora(denoiser, tmp_path / "comfyui" / "lora.safetensors", names="comfyui")

    pipeline = copy.copy(tiny.pipeline)
    setattr(pipeline, expert, copy.deepcopy(getattr(pipeline, expert)))
    if hasattr(pipeline, "load_lora_weights"):
        options = {"load_into_transformer_2": True} if expert == "transformer_2" else {}
        pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors", **options)
    else:
        getattr(pipeline, expert).load_lora_adapter(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    torch.testing.assert_close(tiny.predict(getattr(pipeline, expert)), expected)

    for path in (tmp_path, tmp_path / "comfyui" / "lora.safetensors"):
        continued = model.load_denoiser(expert)
        model.load_lora(continued, path)
        torch.testing.assert_close(tiny.predict(continued), expected, atol=1e-4, rtol=1e-4)
    assert any(name.endswith(".alpha") for name in load_file(tmp_path / "comfyui" / "lora.safetensors"))


def test_our_sampler_recovers_our_latents_with_an_exact_denoiser(tiny):
    model, denoisers, used = (
        tiny.model,
        {name: tiny.model.load_denoiser(name) for name in tiny.model.experts},
        [],
    )

    def exact(denoiser, noisy, sigma, batch):
        assert model.predict(denoiser, noisy, sigma, batch).shape == noisy.shape
        used.append(denoiser)
        return tiny.exact_prediction(noisy, sigma)

    size = {"frames": tiny.frames, "height": HEIGHT, "width": WIDTH}
    image = tiny.pixels[0, 0] if tiny.case.image else None
    latents = model.sample(denoisers, *tiny.texts, **size, device="cpu", image=image, steps=3, predict=exact)

    torch.testing.assert_close(latents, tiny.clean, atol=1e-3, rtol=0)
    assert list(dict.fromkeys(used)) == list(denoisers.values())


def test_the_real_size_denoiser_builds_without_weights(tiny):
    model = rf.families.load(f"random:{tiny.model.family}")
    denoiser = model.load_denoiser(device="meta")
    in_blocks = sum(weight.numel() for block in model.blocks(denoiser) for weight in block.parameters())

    assert 1e9 < in_blocks < sum(weight.numel() for weight in denoiser.parameters()) < 1.3 * in_blocks
    assert model.spec.cost == tiny.spec.cost == rf.families.load(model.family).spec.cost
    assert model.default_shift(1024) > 0
