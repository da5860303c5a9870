import dataclasses

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.families import FrameRule, ModelSpec, TextPadding, registry
from support.catalogs import catalog_of, image, video
from support.latents import SPEC, spec_with, write_cache

ODD_RULE = FrameRule(step=17, first=5, step_latents=5, first_latents=2)


@pytest.fixture
def odd_family(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    @rf.families.register
    class Odd(rf.families.Wan21TextToVideo):
        family = "odd"

        @classmethod
        def describe(cls, configs):
            spec = super().describe(configs)
            return dataclasses.replace(spec, frame_rule=ODD_RULE, default_frames=(1, 22, 39))

    return "tiny:odd"


@pytest.mark.parametrize(
    ("rule", "lengths", "latents"),
    [
        (FrameRule(1), [1, 2, 3, 4], [1, 2, 3, 4]),
        (FrameRule(4), [1, 5, 9, 13], [1, 2, 3, 4]),
        (ODD_RULE, [1, 5, 22, 39], [1, 2, 7, 12]),
    ],
)
def test_a_rule_rounds_and_counts_numbers_and_arrays_alike(rule, lengths, latents):
    given = range(lengths[-1] + 1)
    rounded = [max(length for length in (0, *lengths) if length <= frames) for frames in given]
    assert (
        [rule.round_down(frames) for frames in given] == rule.round_down(np.array(given)).tolist() == rounded
    )
    assert list(map(rule.count_latents, lengths)) == rule.count_latents(np.array(lengths)).tolist() == latents
    for wanted in range(1, latents[-1] + 1):
        assert rule.count_frames(wanted) == lengths[np.searchsorted(latents, wanted)]
    assert rule.shortest_video == lengths[1]


@pytest.mark.parametrize(("frames", "nearest"), [(3, "1 or 5"), (21, "5 or 22")])
def test_a_wrong_length_is_told_its_neighbours(frames, nearest):
    with pytest.raises(rf.SettingsError, match=rf"17n\+5 frames, not {frames}. Use {nearest}\."):
        spec_with(frame_rule=ODD_RULE).check_size(frames)


@pytest.mark.parametrize(
    ("options", "frames"), [({}, [1, 22, 39]), ({"clips": "full", "frames": [1, 90]}, [1, 5, 22, 56])]
)
def test_planning_follows_the_familys_rule(odd_family, options, frames):
    catalog = catalog_of(image(832, 480), video(10), video(30), video(60))
    plan = rf.plan(catalog, odd_family, height=32, width=32, **options)
    assert plan.buckets[plan.bucket_ids, 0].tolist() == frames
    with pytest.raises(rf.SettingsError, match=r"17n\+5"):
        rf.plan(catalog, odd_family, frames=33)


def test_synthetic_latents_follow_the_familys_rule(odd_family):
    data = rf.synthetic.latents([[1, 32, 32], [5, 32, 32], [39, 32, 32]], odd_family)
    assert sorted(batch["latents"].shape[2] for batch in rf.Loader(data, batch_size=1)) == [1, 2, 12]


def test_a_manifest_keeps_the_rule_and_names_none_where_there_is_none(tmp_path):
    spec = spec_with(frame_rule=ODD_RULE)
    write_cache(tmp_path, [(22, 32, 32)], spec=spec)
    cache = rf.Cache(tmp_path)
    assert cache.spec == spec and str(cache.spec.frames) == "17n+5"
    assert [batch["latents"].shape[2] for batch in rf.Loader(cache, batch_size=1)] == [7]
    assert "frame_rule" not in SPEC.to_dict() and ModelSpec.from_dict(SPEC.to_dict()) == SPEC


def test_texts_are_padded_to_a_fixed_length_or_to_the_longest():
    assert TextPadding(4).token_mask([1, 2]).int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0]]
    assert [TextPadding(None).padded_length(lengths) for lengths in ([1, 3], [0])] == [3, 1]
