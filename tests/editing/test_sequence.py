import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed.compat.bernini import bernini_keys
from reelfeed.editing import Dropout, Medium, Text, build_sequence, draw_sigma, rotary_phases
from reelfeed.editing.sequence import assign_source_ids

CASES = json.loads((Path(__file__).parents[1] / "golden/bernini_pack.json").read_text())["cases"]


def build(case, sigma=0.0, **extra):
    media = [
        Medium(
            segment["kind"],
            1000.0 * place + torch.arange(2 * math.prod(segment["thw"])).view(2, *segment["thw"]),
            is_target=segment["target"],
        )
        for place, segment in enumerate(case["segments"])
    ]
    options = case["options"]
    return build_sequence(
        media,
        sigma,
        dropout=Dropout(images=options.get("drop_img", False), videos=options.get("drop_video", False)),
        max_latent_frames=options.get("max_vae_frames"),
        max_source_id=options.get("max_trained_src_id", 5),
        interpolate_source_ids=options.get("interpolate_src_id", True),
        **extra,
    )


def named(name):
    return next(case for case in CASES if case["name"] == name)


def pair(seed=0):
    source, target = torch.randn(2, 4, 3, 8, 12, generator=torch.Generator().manual_seed(seed))
    return [Medium("video", source), Text("recolour"), Medium("video", target, is_target=True)]


@pytest.mark.parametrize(
    "case", [case for case in CASES if "error" not in case], ids=lambda case: case["name"]
)
def test_matches_bernini(case):
    sequence = build(case)
    keys = bernini_keys(sequence, head_dim=12)

    assert sorted(keys.keys() - {"timesteps", "num_tokens"}) == case["keys"]
    for name in ("input_vae_shape", "vae_latents_mask", "target_lens"):
        assert keys[name].tolist() == case[name]
    assert keys["vae_seqlen"].tolist() == keys["num_tokens"].tolist() == [case["vae_seqlen"]]
    if case["segments"]:
        assert keys["input_vae_latents"].shape[1:] == (2, 1, 2, 2)
        assert keys["input_vae_latents"].flatten(1).tolist() == case["tokens"]
    ids = [0, 1, 2, 3, 4, 5] if "upstream_bug" in case else case["source_ids"]
    expected = torch.tensor(ids).repeat_interleave(sequence["segment_grids"].prod(1))
    assert torch.allclose(sequence["source_ids"], expected.float())
    if "rope_angles" in case:
        angles = torch.tensor(case["rope_angles"], dtype=torch.float64)[:, None]
        assert torch.allclose(keys["input_vae_rope"], torch.exp(1j * angles), atol=1e-5)


def test_odd_sizes_are_refused_with_the_size():
    with pytest.raises(rf.ReelfeedError, match="1x3x4"):
        build(named("odd_height"))


def test_no_source_id_leaves_the_trained_range():
    for pattern in range(2**10):
        is_target = [bool(pattern >> place & 1) for place in range(10)]
        for limit in (1, 3, 5):
            ids = np.array(assign_source_ids(is_target, limit, True))
            sources = ids[np.logical_not(is_target)]
            assert not ids[is_target].any() and ((sources >= 1) & (sources <= limit)).all()
            assert limit == 1 or (np.diff(sources) > 0).all()


def test_only_targets_are_noised_along_their_velocity():
    case = named("seven_mixed")
    clean, noised = build(case)["noisy_tokens"], build(case, 0.3, seed=4)
    is_target = noised["is_target"]
    assert torch.equal(noised["noisy_tokens"][~is_target], clean[~is_target])
    assert torch.allclose(noised["noisy_tokens"][is_target], clean[is_target] + 0.3 * noised["velocity"])


def test_noise_is_standard_and_follows_the_seed_alone():
    messages, state = pair(), torch.get_rng_state()
    before = messages[2].latents.clone()
    first, again, other = (build_sequence(messages, 1.0, seed=seed) for seed in (7, 7, 8))
    noise = first["noisy_tokens"][first["is_target"]]
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1
    assert torch.equal(first["velocity"], again["velocity"])
    assert not torch.equal(first["velocity"], other["velocity"])
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(before, messages[2].latents)


def test_low_copy_has_the_same_dropout_and_fresh_noise():
    case = named("drop_img")
    clean, keys = build(case)["noisy_tokens"], bernini_keys(build(case, 0.9, sigma_low=0.25))
    low = {name.removesuffix("_low") for name in keys if name.endswith("_low")}
    assert low == {*case["keys"], "timesteps"}
    assert (keys["timesteps"].item(), keys["timesteps_low"].item()) == (900, 250)
    assert keys["num_tokens"].item() == case["vae_seqlen"]
    assert not torch.allclose(keys["target_velocity"], keys["target_velocity_low"], atol=1e-2, rtol=0)
    clean[keys["vae_latents_mask_low"]] += 0.25 * keys["target_velocity_low"].flatten(1)
    assert torch.allclose(keys["input_vae_latents_low"].flatten(1), clean)


def test_posterior_is_normalised_and_sampled():
    mean, log_variance = torch.full((2, 2, 40, 40), 7.0), torch.full((2, 2, 40, 40), math.log(9))
    medium = Medium.from_moments("video", torch.cat([mean, log_variance])[None])
    options = {"channel_mean": [1.0, 3.0], "channel_std": torch.tensor([2.0, 4.0]).view(2, 1, 1, 1)}
    mode, drawn = (
        build_sequence([medium], 0, posterior=posterior, **options)["noisy_tokens"].view(-1, 2, 4)
        for posterior in ("mode", "sample")
    )
    assert mode[:, 0].unique().tolist() == [3.0] and mode[:, 1].unique().tolist() == [1.0]
    assert drawn.mean((0, 2)).tolist() == pytest.approx([3, 1], abs=0.1)
    assert drawn.std((0, 2)).tolist() == pytest.approx([1.5, 0.75], abs=0.1)


def test_the_callers_rotary_function_is_used():
    sequence = build_sequence(pair(), 0.5, rotary=lambda positions, ids: rotary_phases(positions, ids, 24))
    assert bernini_keys(sequence)["input_vae_rope"] is sequence["rotary"]
    assert sequence["rotary"].shape == (144, 12)


def test_dropouts_are_independent_and_spare_targets():
    draws = np.array([Dropout.draw(seed, 0.1, 0.3, 0.5) for seed in range(3000)])
    assert draws.mean(0) == pytest.approx([0.1, 0.3, 0.5], abs=0.03)
    assert np.abs(np.corrcoef(draws.T) - np.eye(3)).max() < 0.06
    answer, messages = Text("a plan", is_target=True), pair()
    assert Dropout(True, True, True).apply([*messages, answer]) == [messages[2], answer]


@pytest.mark.parametrize(
    ("task", "is_video", "shift"), [("t2i", False, 3), ("r2v", True, 4), ("v2v", True, 5)]
)
@pytest.mark.parametrize("limits", [(0, 1), (0.875, 1), (0, 0.875)])
def test_noise_levels_match_rejection_sampling_from_a_table(task, is_video, shift, limits):
    random = np.random.default_rng(0)
    u = random.random(100_000)
    places = 1 - u - 1.29 * (np.cos(np.pi * u / 2) ** 2 - 1 + u)
    if not is_video:
        places = 1 / (1 + np.exp(-random.normal(0.5, 1, len(u))))
    table = np.linspace(1, 0.001, 1000)
    expected = (shift * table / (1 + (shift - 1) * table))[(places * 1000).astype(int)]
    expected = expected[(expected >= limits[0]) & (expected <= limits[1])]

    drawn = [draw_sigma(seed, task, is_video, *limits) for seed in range(1000)]
    assert limits[0] <= min(drawn) and max(drawn) <= limits[1]
    below = [np.mean(drawn < level) for level in np.quantile(expected, [0.1, 0.5, 0.9])]
    assert below == pytest.approx([0.1, 0.5, 0.9], abs=0.045)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sigma": 875}, "875"),
        ({"posterior": "sample"}, "latent_std"),
        ({"channel_mean": [0.0]}, "each channel"),
        ({"max_latent_frames": 0}, "max_latent_frames"),
        ({"messages": [Medium("image", torch.zeros(1, 4, 1, 2, 2))]}, r"\(C, T, H, W\)"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(rf.ReelfeedError, match=words):
        build_sequence(**{"messages": pair(), "sigma": 0.5, **options})
