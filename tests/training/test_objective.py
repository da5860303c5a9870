import dataclasses

import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed.diffusion.noise import NoiseLevels
from reelfeed.diffusion.objective import Denoising
from reelfeed.diffusion.settings import NoiseSettings
from support.training import MODEL, losses, run, trained_weights, write_model_cache

COUNT = 20_000
SEEDS = np.arange(COUNT)
SHAPES = [(1, 32, 48), (9, 32, 32), (9, 32, 32), (5, 48, 32)]


def draw(sigma_range=(0.0, 1.0), tokens=100, **settings):
    levels = NoiseLevels(rf.families.load(MODEL), NoiseSettings(**settings), sigma_range)
    return levels.draw(SEEDS, np.full(COUNT, tokens))


def objective():
    model = rf.families.load(MODEL)
    return Denoising(model, NoiseLevels(model, NoiseSettings(), (0.0, 1.0)), torch.float32)


@pytest.mark.parametrize("sigma_range", [(0.0, 1.0), (0.875, 1.0), (0.2, 0.6)])
@pytest.mark.parametrize("timesteps", ["uniform", "logit-normal", "mode"])
def test_noise_levels_follow_rejection_sampling_of_diffusers_densities(timesteps, sigma_range):
    from diffusers.training_utils import compute_density_for_timestep_sampling

    plain = compute_density_for_timestep_sampling(
        timesteps.replace("-", "_"), 400_000, 0.5, 1.2, 1.29, generator=torch.Generator().manual_seed(0)
    ).numpy()
    expected = 5 * plain / (1 + 4 * plain)
    expected = expected[(expected >= sigma_range[0]) & (expected <= sigma_range[1])]

    sigma, _ = draw(sigma_range, timesteps=timesteps, logit_mean=0.5, logit_std=1.2, shift=5)

    assert sigma_range[0] <= sigma.min() and sigma.max() <= sigma_range[1]
    shares = np.linspace(0.05, 0.95, 19)
    below = (sigma[:, None] < np.quantile(expected, shares)).mean(0)
    np.testing.assert_allclose(below, shares, atol=0.015)


def test_the_shift_is_the_familys_or_grows_with_size():
    np.testing.assert_array_equal(draw()[0], draw(shift=3)[0])
    np.testing.assert_allclose(draw(shift=2, shift_tokens=100, tokens=900)[0], draw(shift=6)[0])


def test_loss_weights():
    from diffusers.training_utils import compute_loss_weighting_for_sd3

    sigma, weight = draw(loss_weighting="cosmap")
    np.testing.assert_allclose(weight, compute_loss_weighting_for_sd3("cosmap", torch.from_numpy(sigma)))
    sigma, weight = draw(loss_weighting="linear", shift=3)
    np.testing.assert_allclose(weight, 1 + 3 * sigma)
    sigma, weight = draw(loss_weighting="bell", shift=1)
    assert weight.mean() == pytest.approx(1, abs=0.02)
    assert weight.min() == pytest.approx(0, abs=0.01) and sigma[weight.argmax()] == pytest.approx(
        0.5, abs=0.01
    )


def exact_but_for(batch, error):
    """A denoiser that works the true velocity out from its input, and is then wrong by `error`."""

    def denoiser(hidden_states, timestep, **_):
        return [(hidden_states - batch["latents"]) / (timestep / 1000).view(-1, 1, 1, 1, 1) + error]

    return denoiser


def test_the_loss_is_the_mean_squared_error_where_it_counts():
    batch = next(iter(rf.Loader(rf.synthetic.latents([(9, 32, 32)] * 2, MODEL), batch_size=2)))
    error = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1) * torch.tensor([1.0, 1.0, 10.0, 10.0])  # (T, 1, W)

    def loss(**masks):
        return objective()(exact_but_for(batch, error), batch | masks).tolist()

    assert loss() == pytest.approx([14 / 3 * 50.5] * 2, rel=1e-4)
    left_half = torch.tensor([1.0, 1.0, 0.0, 0.0]).expand(1, 1, 1, 4, 4)
    assert loss(loss_mask=torch.cat([left_half, 0 * left_half])) == pytest.approx([14 / 3, 0], rel=1e-4)
    # Five real frames fill two latent frames; seven fill half of the third.
    real = torch.arange(9) < torch.tensor([[5], [7]])
    assert loss(frame_mask=real) == pytest.approx([5 / 2 * 50.5, 9.5 / 2.5 * 50.5], rel=1e-4)


def test_a_visit_has_the_same_loss_in_any_batch_and_reads_no_global_generator():
    samples, denoiser = (
        rf.synthetic.latents([(5, 32, 32)] * 4, MODEL),
        rf.families.load(MODEL).load_denoiser(),
    )

    def by_visit(**options):
        return {
            (batch["epoch"], sample): loss
            for batch in rf.Loader(samples, epochs=2, **options)
            for sample, loss in zip(
                batch["sample_id"].tolist(), objective()(denoiser, batch).tolist(), strict=True
            )
        }

    state = torch.get_rng_state()
    alone = by_visit(batch_size=1)
    assert by_visit(batch_size=4) == pytest.approx(alone, rel=1e-5)
    assert len(set(alone.values())) == 8
    assert torch.equal(torch.get_rng_state(), state)


def test_packed_training_equals_unpacked_with_masks_and_padding(tmp_path):
    def add_masks(samples):
        generator = torch.Generator().manual_seed(0)
        for sample, (_, height, width) in zip(samples, SHAPES, strict=True):
            sample["masks"] = [{"loss_mask": torch.rand(1, 1, height // 8, width // 8, generator=generator)}]

    cache = write_model_cache(tmp_path / "cache", SHAPES, add_masks, valid_frames=np.int32([1, 9, 3, 4]))
    # Each step is a whole epoch, however its samples are batched.
    options = {"steps": 3, "method": "full", "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    run(tmp_path / "plain", cache.location, batches_per_step=4, **options)
    run(tmp_path / "packed", cache.location, pack=True, batch_size=4, pad_multiple=16, recompute=1, **options)

    for key in ("loss", "grad_norm", "tokens", "samples"):
        assert losses(tmp_path / "packed", key) == pytest.approx(losses(tmp_path / "plain", key), rel=1e-5)
    torch.testing.assert_close(trained_weights(tmp_path / "packed"), trained_weights(tmp_path / "plain"))


def test_accumulation_equals_one_large_batch(tmp_path):
    options = {"data": "synthetic:5x32x32", "synthetic_samples": 4, "steps": 3, "learning_rate": 1e-2}
    run(tmp_path / "large", batch_size=4, **options)
    run(tmp_path / "accumulated", batch_size=3, batches_per_step=2, **options)
    for key in ("loss", "grad_norm"):
        assert losses(tmp_path / "accumulated", key) == pytest.approx(
            losses(tmp_path / "large", key), rel=1e-4
        )


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_files(tmp_path):
    def spoil(samples):
        samples[2]["latents"][0]["latents"][0, 0, 0, 0] = torch.inf

    cache = write_model_cache(tmp_path / "cache", [(1, 32, 32)] * 4, spoil)
    with pytest.raises(rf.ReelfeedError, match="loss of step 2 is not finite") as raised:
        run(tmp_path / "run", cache.location, steps=4, batch_size=2, shuffle=False, checkpoint_every=1)
    assert str(raised.value).endswith("\n  clip2.mp4: not finite\n  clip3.mp4")
    assert losses(tmp_path / "run", "step") == [1]
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000000001"]


def test_padding_is_masked_under_any_rule_for_frame_counts():
    denoising = objective()
    denoising.model.spec = dataclasses.replace(
        denoising.model.spec, frame_rule=rf.families.FrameRule(6, 4, 2, 2)
    )
    # Of 10 frames, the four latent frames hold 2, 2, 3 and 3.
    shares = denoising._real_shares(torch.arange(10) < torch.tensor([[10], [5], [1]]))
    torch.testing.assert_close(shares, torch.tensor([[1, 1, 1, 1], [1, 1, 1 / 3, 0], [0.5, 0, 0, 0]]))
