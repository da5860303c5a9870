"""The families that mask their text, against the stock denoisers."""

import diffusers
import pytest
import torch

import reelfeed as rf
from reelfeed.training.texts import with_host_masks, with_round_lengths

FAMILIES = ["qwen-image", "z-image", "krea-2", "hunyuan-video", "hunyuan-video-1.5", "mochi-1"]


def ours_and_stock(family):
    model = rf.families.load(f"tiny:{family}")
    stock = getattr(diffusers, model.denoiser_class).from_pretrained(
        model.checkpoint.folder() / "transformer"
    )
    return model, model.load_denoiser(), stock


def random_batch(spec, text_lengths, glyph_lengths):
    generator, texts = torch.Generator().manual_seed(0), []
    for counts in zip(text_lengths, glyph_lengths, strict=True):
        lengths = dict(zip(("text_embeds", "glyph_embeds"), counts, strict=True))
        shapes = {
            name: [lengths[name] if n == -1 else n for n in shape] for name, shape in spec.text_shapes.items()
        }
        texts.append({name: torch.randn(shape, generator=generator) for name, shape in shapes.items()})
    latents = torch.randn(len(texts), *spec.latent_shape(1, 32, 64), generator=generator)
    return {"latents": latents} | spec.pad_texts(texts)


def output_and_gradients(model, denoiser, batch):
    output = model.predict(denoiser, batch["latents"], torch.full([len(batch["latents"])], 0.5), batch)
    output.square().mean().backward()
    return output, {name: weight.grad for name, weight in denoiser.named_parameters()}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("text_lengths", "glyph_lengths"), [([4], [0]), ([2, 70, 5], [3, 0, 1])])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_the_trainers_batches_give_the_stock_output_and_gradients(
    family, text_lengths, glyph_lengths, is_rounded
):
    model, ours, stock = ours_and_stock(family)
    batch = random_batch(model.spec, text_lengths, glyph_lengths)
    trainers = with_round_lengths(batch, model.spec) if is_rounded else with_host_masks(batch)
    ours.enable_gradient_checkpointing()

    torch.testing.assert_close(
        output_and_gradients(model, ours, trainers), output_and_gradients(model, stock, batch)
    )


@pytest.mark.parametrize("family", ["qwen-image", "hunyuan-video-1.5"])
def test_a_mask_may_have_holes(family):
    model, ours, stock = ours_and_stock(family)
    batch = random_batch(model.spec, [6, 4], [2, 2])
    batch["text_mask"][0, [0, 3]] = False

    torch.testing.assert_close(*(output_and_gradients(model, each, batch) for each in (ours, stock)))


def test_mochis_masked_call_equals_dropping_the_padding():
    """The call that cuDNN gets. On a CPU only padding at the start leads to it."""
    model, ours, stock = ours_and_stock("mochi-1")
    batch = random_batch(model.spec, [6, 4], [0, 0])
    reversed_text = batch | {name: batch[name].flip(1) for name in ("text_embeds", "text_mask")}

    torch.testing.assert_close(
        output_and_gradients(model, ours, reversed_text), output_and_gradients(model, stock, batch)
    )


def test_mochi_takes_a_text_without_tokens():
    model, ours, stock = ours_and_stock("mochi-1")
    batch = random_batch(model.spec, [0, 3], [0, 0])

    torch.testing.assert_close(*(output_and_gradients(model, each, batch) for each in (ours, stock)))


@pytest.mark.parametrize("image_scale", [0, 1])
def test_hunyuan_15_still_takes_a_pipelines_image_tokens(image_scale):
    model, ours, stock = ours_and_stock("hunyuan-video-1.5")
    batch, generator = random_batch(model.spec, [3, 5], [2, 0]), torch.Generator().manual_seed(1)
    arguments = {
        "hidden_states": torch.randn(2, 65, 2, 2, 3, generator=generator),
        "timestep": torch.tensor([200.0, 700.0]),
        "encoder_hidden_states": batch["text_embeds"],
        "encoder_attention_mask": batch["text_mask"].float(),
        "encoder_hidden_states_2": batch["glyph_embeds"],
        "encoder_attention_mask_2": batch["glyph_mask"].float(),
        "image_embeds": image_scale * torch.randn(2, 4, 8, generator=generator),
    }
    torch.testing.assert_close(ours(**arguments).sample, stock(**arguments).sample)
