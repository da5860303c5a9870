"""Which attention kernel the trainer reaches, and with which lengths."""

import pytest
import torch

import reelfeed as rf
from support import gpu
from support.latents import random_samples, write_cache
from support.training import losses, run

MASKED_FAMILIES = ["qwen-image", "krea-2", "hunyuan-video", "hunyuan-video-1.5", "mochi-1"]
PICTURE_TOKENS = 4


def write_captioned_images(folder, family, text_lengths):
    """Where the family has glyphs, every second caption quotes some."""
    spec = rf.families.load(f"tiny:{family}").spec
    shapes, generator = [(1, 32, 32)] * len(text_lengths), torch.Generator().manual_seed(0)
    samples = random_samples(shapes, spec)
    for index, (sample, length) in enumerate(zip(samples, text_lengths, strict=True)):
        (text,) = sample["texts"]
        for name, count in {"text_embeds": length, "glyph_embeds": index % 2 * length // 2}.items():
            if name in text:
                text[name] = torch.randn(count, *text[name].shape[1:], generator=generator)
    return write_cache(folder, shapes, samples, spec).location


def train_on_captions(folder, family, text_lengths, **options):
    """The attention calls of one epoch, which is one step, and its loss."""
    data = write_captioned_images(folder / "cache", family, text_lengths)
    num_batches = len(text_lengths) // options.get("batch_size", 1)
    with gpu.counting() as counts:
        run(
            folder / "run",
            data,
            f"tiny:{family}",
            steps=1,
            batches_per_step=num_batches,
            save=False,
            lora_targets="to_q",
            **options,
        )
    return counts.attention_calls, losses(folder / "run")


def key_lengths(calls, kernel):
    return {call.shapes[1][2] for call in calls if call.kernel == kernel}


@gpu.simulated_only
@pytest.mark.parametrize("family", MASKED_FAMILIES)
def test_cudnn_gets_few_text_lengths_and_flash_gets_each_as_it_is(family, tmp_path):
    text_lengths = [30, 47, 64, 81, 129, 200]
    calls, loss = train_on_captions(tmp_path / "h100", family, text_lengths)
    with gpu.card("4090"):
        unpadded_calls, unpadded_loss = train_on_captions(tmp_path / "4090", family, text_lengths)

    # A text refiner attends to the text alone.
    rounded = {length - PICTURE_TOKENS * (length % 8 > 0) for length in key_lengths(calls, "cudnn")}
    assert 0 < len(rounded) <= 4
    assert not key_lengths(calls, "flash")
    assert {PICTURE_TOKENS + 30, PICTURE_TOKENS + 129} <= key_lengths(unpadded_calls, "flash")
    assert not key_lengths(unpadded_calls, "efficient")
    assert loss == pytest.approx(unpadded_loss, rel=2e-3)


@gpu.simulated_only
def test_z_image_rounds_its_text_itself_and_ignores_our_padding(tmp_path):
    calls, loss = train_on_captions(tmp_path / "h100", "z-image", [30, 47, 64])
    with gpu.card("4090"):
        unpadded_calls, unpadded_loss = train_on_captions(tmp_path / "4090", "z-image", [30, 47, 64])

    assert key_lengths(calls, "cudnn") == key_lengths(unpadded_calls, "flash") == {32, 64, 96}
    assert loss == pytest.approx(unpadded_loss, rel=2e-3)


@gpu.simulated_only
@pytest.mark.parametrize(
    ("family", "batch_size", "kernel"),
    [("hunyuan-video", 1, "flash"), ("hunyuan-video", 2, "efficient"), ("mochi-1", 2, "flash")],
)
def test_flash_gives_way_only_where_a_mask_is_needed(family, batch_size, kernel, tmp_path):
    calls, _ = train_on_captions(tmp_path, family, [30, 47], attention="flash", batch_size=batch_size)
    # Mochi's pooler has one query, and a mask.
    assert {call.kernel for call in calls if call.shapes[0][2] > 1} == {kernel}


@pytest.mark.parametrize("family", ["hunyuan-video", "mochi-1"])
def test_flash_trains_as_the_math_kernel_does(family, tmp_path):
    if not gpu.is_simulated and not torch.backends.cuda.is_flash_attention_available():
        pytest.skip("This build of torch has no flash kernel.")
    for kernel in ("flash", "math"):
        run(tmp_path / kernel, "synthetic:1x32x32", f"tiny:{family}", steps=2, batch_size=2, attention=kernel)
    assert losses(tmp_path / "flash") == pytest.approx(losses(tmp_path / "math"), rel=1e-2)


@gpu.simulated_only
@pytest.mark.parametrize(
    ("attention", "kernels"),
    [
        ("cudnn", {"cudnn", "flash"}),
        ("flash", {"varlen"}),
        ("efficient", {"efficient"}),
        ("math", {"math"}),
    ],
)
def test_a_pack_with_a_filler_of_one_token_runs_on_the_chosen_kernel(attention, kernels, tmp_path):
    options = {"pack": True, "batch_size": 2, "pad_multiple": 13, "steps": 1, "save": False}
    with gpu.card("4090"), gpu.counting() as counts:
        run(tmp_path, "synthetic:1x32x48", attention=attention, **options)
    assert {call.kernel for call in counts.attention_calls} == kernels


@gpu.simulated_only
def test_no_filler_reaches_cudnn(tmp_path):
    with gpu.counting() as counts:
        run(tmp_path, "synthetic:1x32x48", pack=True, batch_size=2, pad_multiple=17, steps=1, save=False)
    assert {call.shapes[0][2] for call in counts.attention_calls if call.kernel == "cudnn"} == {6}


@gpu.simulated_only
@pytest.mark.parametrize(
    ("card", "precision", "attention"), [("t4", "fp16", "flash"), ("h100", "fp32", "cudnn")]
)
def test_a_kernel_that_can_never_run_is_refused(card, precision, attention, tmp_path):
    with gpu.card(card), pytest.raises(rf.ReelfeedError, match=f"cannot be '{attention}'.*on cuda.*auto"):
        run(tmp_path, steps=1, precision=precision, attention=attention)
