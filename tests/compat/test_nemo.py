"""NeMo Automodel's builders. What is expected here was read from its code, and checked by running it."""

import argparse
import dataclasses
import inspect
import io
import itertools
import shutil
from unittest import mock

import pytest
import torch

import reelfeed as rf
from reelfeed.compat import nemo
from support.nemo import video_sample, write_nemo

videos = nemo.build_video_multiresolution_dataloader
images = nemo.build_text_to_image_multiresolution_dataloader

# Two of the buckets differ only in frames, which NeMo's own loader cannot tell apart.
GRIDS = [(3, 4, 8)] * 7 + [(2, 4, 8)] * 3 + [(3, 4, 4)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    samples = [video_sample(number, 2, grid=grid) for number, grid in enumerate(GRIDS)]
    for number, sample in enumerate(samples):
        sample["video_latents"].fill_(number)
    return write_nemo(tmp_path_factory.mktemp("nemo"), samples, "video")


def numbers(batch):
    return batch["video_latents"].flatten(1)[:, 0].int().tolist()


def test_the_signatures_are_nemos():
    def defaults(function):
        parameters = inspect.signature(function).parameters.values()
        assert {each.kind for each in parameters} == {inspect.Parameter.KEYWORD_ONLY}
        return " ".join(
            each.name + f"={each.default}" * (each.default is not each.empty) for each in parameters
        )

    shared = (
        "batch_size=1 dp_rank=0 dp_world_size=1 base_resolution={} drop_last=True shuffle=True "
        "dynamic_batch_size=False num_workers={} pin_memory=True prefetch_factor=2"
    )
    assert defaults(videos) == "cache_dir model_type=wan device=cpu " + shared.format((512, 512), 2)
    assert defaults(images) == "cache_dir train_text_encoder=False " + shared.format((256, 256), 4)


def test_a_builder_is_a_target_that_nemos_recipe_takes(source):
    """The recipe wants a dataclass with `build`, calls it with the YAML's keys, and then calls `build`."""
    for target in (videos, images):
        assert dataclasses.is_dataclass(target) and hasattr(target, "build")
        keys = inspect.signature(target).parameters.keys() - {"batch_size", "dp_rank", "dp_world_size"}
        assert {field.name for field in dataclasses.fields(target)} == keys
    built = videos(cache_dir=str(source), drop_last=False).build(dp_rank=1, dp_world_size=2, batch_size=3)
    loader, sampler = videos(cache_dir=source, drop_last=False, dp_rank=1, dp_world_size=2, batch_size=3)
    assert len(built.dataloader) == len(built.sampler) == len(sampler) == 3
    assert list(map(numbers, built.dataloader)) == list(map(numbers, loader))


def test_a_batch_of_videos_is_nemos(tmp_path):
    mask = torch.arange(4)[None] < 2
    more = {"text_mask": torch.ones(1, 226).long(), "text_mask_2": mask, "image_embeds": torch.rand(1, 5, 6)}
    more |= {"text_embeddings_2": torch.rand(1, 4, 3), "audio_latents": torch.rand(1, 8, 3, 16)}
    samples = [video_sample(seed, **more) for seed in range(2)]
    unread = {"first_frame": torch.zeros(4, 4, 3), "model_version": "2.1"}
    built = videos(cache_dir=write_nemo(tmp_path, [each | unread for each in samples], "video"), batch_size=2)
    [ids], [batch] = built[1], built[0]
    assert isinstance(built, tuple) and batch.pop("data_type") == "video"
    expected = {key: torch.cat([samples[number][key] for number in ids]) for key in samples[0]}
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_a_batch_of_images_is_nemos(tmp_path):
    samples = [
        {
            "latent": torch.rand(16, 4, 8).half(),
            "prompt_embeds": torch.rand(1, length, 4),
            "pooled_prompt_embeds": torch.rand(1, 6),
            "clip_hidden": torch.rand(1, 5, 2),
            "t5_tokens": torch.ones(1, 9).long(),
            "crop_offset": (length, 1),
        }
        for length in (3, 10)
    ]
    [batch], _ = images(cache_dir=write_nemo(tmp_path, samples, "image"), batch_size=2, shuffle=False)
    metadata = batch.pop("metadata")
    assert batch.pop("data_type") == "image"
    texts = torch.zeros(2, 16, 4)
    texts[0, :3], texts[1, :10] = (each["prompt_embeds"][0] for each in samples)
    expected = {
        key: torch.cat([each[key] for each in samples]) for key in ("pooled_prompt_embeds", "clip_hidden")
    }
    expected |= {"image_latents": torch.stack([each["latent"] for each in samples]), "text_embeddings": texts}
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    sizes = {
        name: metadata.pop(name).tolist()
        for name in ("crop_resolution", "original_resolution", "crop_offset")
    }
    assert list(sizes.values()) == [[[64, 32]] * 2, [[640, 300]] * 2, [[3, 1], [10, 1]]]
    assert metadata == {
        "prompts": ["prompt 0", "prompt 1"],
        "image_paths": ["0", "1"],
        "bucket_ids": [7, 7],
        "aspect_ratios": [2.1, 2.1],
    }


def test_hunyuans_second_text_is_mapped_both_ways(tmp_path):
    spec = rf.families.load("tiny:hunyuan-video-1.5").spec
    glyphs, is_glyph = torch.rand(1, 6, 8), torch.arange(6)[None] < 2
    sample = video_sample(0, 32, 16, text_mask=torch.arange(226)[None] < 3)
    source = write_nemo(
        tmp_path / "nemo", [sample | {"text_embeddings_2": glyphs, "text_mask_2": is_glyph}], "video"
    )
    listing = source / "metadata_shard_0000.json"
    listing.write_text(
        listing.read_text().replace("[64, 32]", str([8 * spec.space_ratio, 4 * spec.space_ratio]))
    )
    cache = nemo.import_cache(source, tmp_path / "cache", "tiny:hunyuan-video-1.5")
    [ours], [renamed], [theirs] = (
        rf.Loader(cache),
        rf.Loader(cache, collate="nemo"),
        videos(cache_dir=cache.location)[0],
    )
    assert ours["glyph_embeds"].equal(glyphs[:, :2]) and ours["glyph_mask"].tolist() == [[True, True]]
    for batch in (renamed, theirs):
        assert batch["text_embeddings_2"].equal(glyphs[:, :2]) and batch["text_mask_2"].equal(
            ours["glyph_mask"]
        )
    assert theirs.keys() == {*sample, "text_embeddings_2", "text_mask_2", "data_type"}


def train(source, checkpoint=None, accumulation=2, **arguments):
    """NeMo's loop for two epochs. It saves after each step, while that step's epoch is the current one."""
    loader, sampler = videos(cache_dir=source, batch_size=2, drop_last=False, **arguments)
    first, steps, checkpoints = 0, [], []

    def step(batches):
        steps.append((epoch, list(map(numbers, batches))))
        torch.save([epoch, loader.state_dict(), sampler.state_dict()], file := io.BytesIO())
        checkpoints.append(file.getvalue())

    if checkpoint:
        first, *states = torch.load(io.BytesIO(checkpoint), weights_only=True)
        loader.load_state_dict(states[0])
        sampler.load_state_dict(states[1])
    for epoch in range(first, 2):
        sampler.set_epoch(epoch)
        waiting = []
        for batch in loader:
            if len(waiting := [*waiting, batch]) == accumulation:
                step(waiting)
                waiting = []
        if waiting:
            step(waiting)
    return steps, checkpoints


@pytest.mark.parametrize("place", [{}, {"dp_rank": 1, "dp_world_size": 2}])
def test_nemos_loop_resumes_after_every_step_and_again(source, place):
    steps, checkpoints = train(source, **place)
    assert steps[0][1] != steps[len(steps) // 2][1]
    for done, checkpoint in enumerate(checkpoints, 1):
        again, later = train(source, checkpoint, **place)
        assert again == steps[done:]
        if later:
            assert train(source, later[0], **place)[0] == steps[done + 1 :]


@pytest.mark.parametrize(("before", "after"), [(1, 2), (3, 2), (2, 1)])
def test_a_run_goes_on_with_other_ranks_but_not_with_other_settings(source, before, after):
    def loaders(world_size, **arguments):
        arguments |= {"cache_dir": source, "drop_last": False, "dp_world_size": world_size}
        return [videos(dp_rank=rank, **arguments)[0] for rank in range(world_size)]

    first, second = loaders(before), loaders(after)
    seen = [numbers(batch)[0] for loader in first for batch in itertools.islice(loader, 2)]
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
        loader.batch_sampler.set_epoch(0)
        seen += [numbers(batch)[0] for batch in loader]
    assert set(seen) == set(range(11)) and len(seen) == 11 + (11 - 2 * before) % after
    with pytest.raises(rf.ReelfeedError, match="batch_size was 1"):
        loaders(after, batch_size=2)[0].load_state_dict(first[0].state_dict())


def test_every_row_is_real_and_what_is_dropped_or_repeated_is_counted(source):
    def epoch(world_size, **arguments):
        loaders = [
            videos(cache_dir=source, batch_size=4, dp_rank=rank, dp_world_size=world_size, **arguments)[0]
            for rank in range(world_size)
        ]
        batches = [list(map(numbers, loader)) for loader in loaders]
        assert [len(own) for own in batches] == [len(loaders[0])] * world_size
        repeats = sum(loader.stats()["repeats"] for loader in loaders)
        return [batch for own in batches for batch in own], repeats, loaders[0].stats()["dropped"]

    assert sorted(number for batch in epoch(1, drop_last=False)[0] for number in batch) == list(range(11))
    for world_size, drop_last in ((3, False), (1, True), (2, True)):
        batches, repeats, dropped = epoch(world_size, drop_last=drop_last)
        rows = [number for batch in batches for number in batch]
        assert {len(batch) for batch in batches} == {4}
        assert (len(set(rows)), len(rows)) == (11 - dropped, 11 - dropped + repeats)
        assert drop_last or not dropped


def test_dynamic_batches_scale_by_area(source):
    loader, _ = videos(cache_dir=source, dynamic_batch_size=True, base_resolution=[64, 64], batch_size=1)
    assert {(batch["video_latents"].shape[-1], len(numbers(batch))) for batch in loader} == {(8, 2), (4, 4)}


def test_nemos_folder_is_read_once_never_written_and_never_stale(source, tmp_path, caplog):
    source = shutil.copytree(source, tmp_path / "nemo")
    before = {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    first = videos(cache_dir=source)[0].dataset
    assert {path: path.stat().st_mtime_ns for path in source.rglob("*")} == before
    with mock.patch("torch.load", side_effect=KeyboardInterrupt):
        assert videos(cache_dir=source)[0].dataset.name == first.name

    changed = video_sample(0, 2)
    changed["video_latents"].fill_(50)
    torch.save(changed, source / "64x32/0.meta")
    torch.save(video_sample(1, 2, code=argparse.Namespace()), source / "64x32/1.meta")
    (source / "64x32/2.meta").unlink()
    loader, _ = videos(cache_dir=source)
    assert sorted(numbers(batch)[0] for batch in loader) == [*range(3, 11), 50]
    assert "are left out (2)" in caplog.text and "other than tensors" in caplog.text

    shutil.rmtree(f"{first.location}/shards")
    assert len(list(videos(cache_dir=source)[0])) == 9


def test_a_video_whose_name_is_not_utf8_is_kept(tmp_path):
    listing = write_nemo(tmp_path, [video_sample(0)], "video") / "metadata_shard_0000.json"
    listing.write_text(listing.read_text().replace('"video_path": "0"', r'"video_path": "caf\udce9"'))
    assert videos(cache_dir=tmp_path)[0].dataset.describe([0])[0]["path"] == r"caf\udce9"


def test_what_cannot_be_honoured_is_named(source, tmp_path):
    for builder, arguments, message in (
        (images, {"train_text_encoder": True}, "`train_text_encoder`"),
        (images, {}, "Use build_video_multiresolution_dataloader"),
        (videos, {"dp_rank": 1}, "`dp_rank=1`"),
        (videos, {"num_workers": -1}, "`num_workers`"),
        (videos, {"cache_dir": None}, "`cache_dir`"),
        (videos, {"cache_dir": tmp_path}, "metadata.json is missing"),
    ):
        with pytest.raises(rf.ReelfeedError, match=message):
            builder(**{"cache_dir": source} | arguments)
    with pytest.raises(rf.SettingsError, match="NeMo's own loader"):
        videos(cache_dir=source)[1].load_state_dict({"epoch": 0, "batches_yielded": 2})
