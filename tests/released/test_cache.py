"""What a release stored must open in every later one, and its keys must still be found."""

from pathlib import Path
from types import SimpleNamespace

import torch

import reelfeed as rf
from reelfeed.cache.keys import make_keys
from reelfeed.encoding import EncodeSettings
from reelfeed.encoding.latents import Latents
from support.catalogs import catalog_of, image, video

VERSION_1 = Path(__file__).parents[1] / "golden/cache-v1"


def test_a_cache_of_version_1_opens_whole():
    cache = rf.Cache(VERSION_1)
    loader = rf.Loader(cache, shuffle=False)
    batches = {loader.describe(batch)[0]["path"]: batch for batch in loader}
    assert batches.keys() == {"a.png", "b.mp4"}
    for path, frames in (("a.png", 1), ("b.mp4", 2)):
        expected = torch.arange(16 * frames * 4, dtype=torch.bfloat16).view(1, 16, frames, 2, 2)
        assert torch.equal(batches[path]["latents"], expected)
        assert batches[path]["text_embeds"].shape == (1, 512, 32)
    assert batches["a.png"]["text_embeds"].sum() == 2 * 32
    assert batches["b.mp4"]["frame_mask"].tolist() == [[True, True, True, False, False]]
    assert cache.describe([1])[0]["captions"] == ["one", "two"]


def test_keys_stay_as_they_are():
    plan = rf.plan(
        catalog_of(image(64, 64), video(30, 25)), "wan2.1-t2v", resolution=32, frames=5, clips="middle"
    )
    session = SimpleNamespace(
        model=SimpleNamespace(latent_identity=lambda: "weights"), settings=EncodeSettings()
    )
    assert [key.tobytes().hex() for key in Latents(session, plan).keys()] == [  # noqa: SIM118
        "0f409f95f708ad03559b1883a115a1b7",
        "259acb31ff952a710a2ac4aaf891f0fe",
    ]
    assert make_keys({"entry": "text"}, [b"a fox"]).tobytes().hex() == "dbb1be359ca2ea6735fecad2a0e2c8f7"


def test_a_cache_that_records_no_system_prompts_keeps_its_packs_and_says_so(caplog):
    cache = rf.Cache(VERSION_1.parent / "editing-cache-v1/cache")
    for batch in rf.Loader(cache, batch_size=1):
        assert len(batch["planner_ids"]) <= cache.arrays["planner_tokens"][batch["sample_id"][0], 0]
    assert caplog.text.count("pass those as `system_prompts`") == 1
