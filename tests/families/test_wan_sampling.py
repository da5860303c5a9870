"""Wan's samples against diffusers' pipeline, given the settings of Wan's own configs."""

import diffusers
import numpy as np
import pytest
import torch

import reelfeed as rf

STEPS = 6


def wans_levels(shift):
    levels = np.linspace(0.999, 0, STEPS + 1)[:-1]
    return shift * levels / (1 + (shift - 1) * levels)


@pytest.mark.parametrize(("family", "shift"), [("wan2.2-t2v", 12), ("wan2.2-i2v", 5), ("wan2.2-ti2v", 5)])
def test_the_shift_is_wans_own(family, shift):
    assert rf.families.load(f"tiny:{family}").sampling_sigmas(STEPS, 1) == pytest.approx(wans_levels(shift))


@pytest.mark.parametrize(("guidance", "high", "low"), [(None, 4.0, 3.0), (2.0, 2.0, 2.0)])
def test_two_experts_sample_as_the_pipeline_does(guidance, high, low):
    model = rf.families.load("tiny:wan2.2-t2v")
    denoisers = {name: model.load_denoiser(name) for name in model.experts}
    texts = [{"text_embeds": torch.randn(4, 32, generator=torch.Generator().manual_seed(n))} for n in (1, 2)]
    size = {"frames": 1, "height": 32, "width": 32}

    def whole_timesteps(denoiser, noisy, sigma, batch):  # as the pipeline passes them
        return model.predict(denoiser, noisy, (1000 * sigma).floor() / 1000, batch)

    ours = model.sample(
        denoisers, *texts, **size, device="cpu", steps=STEPS, guidance=guidance, predict=whole_timesteps
    )

    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    set_timesteps = scheduler.set_timesteps
    scheduler.set_timesteps = lambda *_, **__: set_timesteps(sigmas=wans_levels(12))
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, **denoisers, boundary_ratio=0.875)
    pipeline.set_progress_bar_config(disable=True)
    positive, negative = (model.spec.pad_texts([text])["text_embeds"] for text in texts)
    theirs = pipeline(
        prompt_embeds=positive,
        negative_prompt_embeds=negative,
        num_frames=1,
        height=32,
        width=32,
        num_inference_steps=STEPS,
        guidance_scale=high,
        guidance_scale_2=low,
        generator=torch.Generator().manual_seed(0),
        output_type="latent",
    ).frames
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
