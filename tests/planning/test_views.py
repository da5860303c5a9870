"""Sample keys, and views of catalogs, plans and caches, judged by what the whole gives."""

import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

import reelfeed as rf
from reelfeed import tables
from reelfeed.cache import manifest
from reelfeed.catalog import filtering
from reelfeed.planning.keys import keys_of
from support import edits, footage, released
from support.catalogs import catalog_of, image, video
from support.released import GOLDEN

OPTIONS = {"frames": (1, 9, 17), "clips": "chunks", "holdout": 0.3}
_OF_THE_VISIT = {"sample_id", "seed", "step"}


def files(numbers=range(14)):
    return catalog_of(
        *(
            video(9 + 7 * n, width=640 + 64 * (n % 3), path=f"v/{n}.mp4", repeats=1 + n % 2)
            if n % 4
            else image(512, 512, path=f"i/{n}.png")
            for n in numbers
        )
    )


def rows_of(data):
    ids = np.arange(len(data))
    arrays = (data.sample_keys[ids], data.buckets[data.bucket_ids], data.repeats, data.held_out)
    return list(zip(data.describe(ids), *(each.tolist() for each in arrays), strict=True))


def assert_gives_the_batches_of_its_parent(view, **options):
    whole = list(rf.Loader(view.parent, shuffle=False, **options))
    by_id = {batch["sample_id"].item(): batch for batch in whole}
    batches = list(rf.Loader(view, shuffle=False, **options))
    assert 0 < len(batches) < len(whole)
    for batch in batches:
        expected = by_id[view.parent_ids[batch["sample_id"].item()]]
        assert batch.keys() == expected.keys()
        for key in batch.keys() - _OF_THE_VISIT:
            assert np.array_equal(*(as_array(each[key]) for each in (batch, expected))), key


def as_array(value):
    return value.double() if torch.is_tensor(value) else value


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """A plan, and its cache."""
    folder = tmp_path_factory.mktemp("views")
    plan = footage.plan_of(footage.write_folder(folder / "data"), clips="chunks")
    return plan, rf.encode(plan, folder / "cache", decode_workers=1)


def test_a_key_follows_its_clip_through_plans():
    def by_clip(plan):
        return {
            (row["path"], row["start_seconds"], row["end_seconds"]): key for row, key, *_ in rows_of(plan)
        }

    keys = by_clip(plan := rf.plan(files(), "tiny:wan2.1-t2v", **OPTIONS))
    assert len(set(keys.values())) == len(plan) and min(keys.values()) >= 0
    other = by_clip(rf.plan(files(range(13, 2, -1)), resolution=(64, 128), frames=(1, 17), clips="chunks"))
    assert len(other) > 20 and other.items() <= keys.items()


def test_the_recipe_of_keys_never_changes():
    described = {"path": ["a.jpg", "é/b.mp4"], "start_seconds": [None, 1.5], "end_seconds": [None, 2.0625]}
    assert keys_of(pa.table(described)).tolist() == [6802038733000522544, 5756969910789944525]
    with_sources = keys_of(pa.table(described | {"sources": [[], ["c.jpg"]]})).tolist()
    assert with_sources == [6802038733000522544, 8746041069684666827]


@pytest.mark.parametrize("name", ["cache-v1", "editing-cache-v2/cache"])
def test_a_cache_of_an_earlier_release_has_keys(name):
    cache = rf.Cache(GOLDEN / name)
    expected = keys_of(pa.Table.from_pylist(cache.describe(range(len(cache)))))
    assert np.asarray(cache.sample_keys).tolist() == expected.tolist() and len(set(expected)) == len(cache)


def test_plans_and_caches_agree_on_keys_and_fillers_have_none(encoded):
    plan, cache = encoded
    keys = plan.sample_keys.tolist()
    assert cache.arrays[manifest.SAMPLE_KEYS].tolist() == keys
    for data in (plan, cache, rf.mix([cache.filter("frames == 1"), cache.filter("frames > 1")])):
        batches = [batch for rank in range(3) for batch in rf.Loader(data, 2, rank=rank, world_size=3)]
        found = torch.cat([batch["sample_key"] for batch in batches])
        assert (found == -1).tolist() == (torch.cat([batch["weight"] for batch in batches]) == 0).tolist()
        assert -1 in found and sorted(found[found != -1].tolist()) == sorted(keys)
    padded = next(iter(rf.Loader(cache, batch_tokens=64, pack=True, pad_multiple=61)))
    assert padded["sample_key"].tolist() == [keys[each] for each in padded["sample_id"][:-1]] + [-1]
    made_up = next(iter(rf.Loader(rf.synthetic.latents([(1, 32, 32)] * 9, footage.MODEL), 4)))
    assert torch.equal(made_up["sample_key"], made_up["sample_id"])


@pytest.mark.parametrize(
    ("expression", "passes"),
    [
        ("frames > 9 and Width != 704", lambda row, shape: shape[0] > 9 and row["width"] != 704),
        ("kind == 'image' or '/1' in path", lambda row, shape: shape[0] == 1 or "/1" in row["path"]),
        ("0 < duration < 1", lambda row, shape: shape[0] == 9),
        ("bucket_width > bucket_height and fps == 16", lambda row, shape: shape[0] > 1),
        ("not 'V/1' in caption", lambda row, shape: "v/1" not in row["path"]),
    ],
)
def test_a_filter_keeps_the_samples_that_pass(expression, passes, tmp_path, monkeypatch):
    for module in (tables, filtering):
        monkeypatch.setattr(module, "CHUNK_ROWS", 8)
    plan = rf.plan(files(), "tiny:wan2.1-t2v", **OPTIONS)
    expected = [row for row in rows_of(plan) if passes(row[0], row[2])]
    plan.save(tmp_path / "whole")
    monkeypatch.delattr(rf.families, "load")
    view = rf.Plan.open(tmp_path / "whole").filter(expression)
    assert rows_of(view) == rows_of(pickle.loads(pickle.dumps(view))) == expected
    assert len(view.buckets) == len(set(view.bucket_ids))
    used = {row[0]["path"] for row in expected}
    assert set(view.skipped["path"].to_pylist()) == set(plan.catalog.table["path"].to_pylist()) - used
    plan.filter(expression).save(tmp_path / "view")
    opened = rf.Plan.open(tmp_path / "view")
    assert (rows_of(opened), opened.fingerprint, opened.skipped) == (expected, view.fingerprint, view.skipped)


def test_views_chain_in_any_order(caplog):
    plan = rf.plan(files(), **OPTIONS)
    keys = plan.sample_keys[:6]
    first = plan.filter("frames > 1").exclude(torch.from_numpy(np.append(keys, -1)))
    second = plan.exclude(set(keys[:3].tolist())).exclude([keys[3:]]).filter("kind == 'video'")
    ids = [n for n in range(6, len(plan)) if plan.clips.frames[n] > 1]
    assert first.parent is second.parent is plan and first.parent_ids.tolist() == ids
    assert first.fingerprint == second.fingerprint != plan.filter("frames > 1").fingerprint
    assert plan.exclude([]) is plan and not caplog.text
    assert len(plan.exclude([keys[0], 5])) == len(plan) - 1 and "1 of the 2 keys" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.filter("widht > 5"), "Did you mean 'width'.*`columns`"),
        (lambda data: data.filter("kind == video"), "text needs quotes"),
        (lambda data: data.filter("path > 5"), "compares text with a number"),
        (lambda data: data.filter("width < 0"), "Keep at least one"),
        (lambda data: data.filter("width = 5"), "equality is =="),
        (lambda data: data.filter("True"), "only comparisons"),
        (lambda data: data.filter(bool), "A filter is text"),
        (lambda data: data.exclude([1e18]), "whole numbers"),
        (lambda data: data.exclude("a.jpg"), "whole numbers"),
    ],
)
def test_mistakes_are_refused(encoded, call, message):
    for data in encoded:
        with pytest.raises(rf.SettingsError, match=message):
            call(data)


def test_a_catalog_lists_what_a_filter_leaves_out():
    clips = [video(160, start_seconds=2.0, end_seconds=3.0), video(160, start_seconds=4.0), video(20, 30)]
    catalog = catalog_of(*clips, image(64, 64), video(9, reason="It is lost."))
    for expression, kept in [("frames == 16", "0"), ("duration > 5", "1"), ("fps > 24 or frames == 1", "23")]:
        view = catalog.filter(expression)
        assert "".join(rf.plan(view, frames=(1, 5)).column("path").to_pylist()) == kept
        assert len(view.skipped) == 5 - len(kept) and view.skipped["reason"][-1].as_py() == "It is lost."
    assert len(catalog.skipped) == 1


def test_a_view_loads_and_encodes_like_the_whole(encoded, tmp_path):
    plan, cache = encoded
    views = [each.filter("not 'video1' in path").exclude(plan.sample_keys[0]) for each in encoded]
    assert rows_of(views[0]) == rows_of(views[1])
    for view in views:
        assert_gives_the_batches_of_its_parent(view)
        loader = rf.Loader(view, shuffle="shards")
        assert sorted(batch["sample_key"].item() for batch in loader) == sorted(view.sample_keys)
    with pytest.raises(rf.ReelfeedError, match="other data"):
        rf.Loader(cache).load_state_dict(rf.Loader(views[1]).state_dict())
    copy = shutil.copytree(cache.location, tmp_path / "cache")
    assert rows_of(rf.encode(views[0], copy)) == rows_of(views[1])
    assert rows_of([rf.encode(views[0], copy, part=(part, 2)) for part in range(2)][-1]) == rows_of(views[1])


def test_a_view_of_an_editing_cache_keeps_each_samples_sources():
    cache = rf.Cache(GOLDEN / "editing-cache-v2/cache")
    view = cache.exclude(cache.sample_keys[[0, 2]])
    options = {"batch_tokens": released.EDITING["batch_tokens"], "shuffle": False}
    whole, some = (list(rf.Loader(each, **options)) for each in (cache, view))

    def by_key(batches):
        found = {}
        for batch in batches:
            tokens = batch["tokens"].split(batch["cu_seqlens"].diff().tolist())
            rows = zip(batch["task"], (each.tolist() for each in tokens), strict=True)
            found |= zip(batch["sample_key"].tolist(), rows, strict=True)
        return found

    assert len(by_key(some)) == len(cache) - 2 and by_key(some).items() <= by_key(whole).items()


def test_what_the_scan_applied_is_not_applied_to_its_cache_again(encoded, tmp_path, caplog):
    plan, cache = encoded
    catalog = rf.scan(plan.catalog.data, where="frames > 9", exclude="video0*")
    copy = shutil.copytree(cache.location, tmp_path / "cache")
    cache = rf.encode(rf.plan(catalog, footage.MODEL, **plan.options), copy)
    assert cache.narrowed("frames > 9", ["video0*"]) is cache and not caplog.text
    view = cache.narrowed("frames == 5", ["*1.mp4", "*.gif"])
    assert {row["path"] for row, *_ in rows_of(view)} == {
        "video2.mp4"
    } and "fit no path: *.gif" in caplog.text
    old = rf.Cache(GOLDEN / "cache-v1")
    assert old.narrowed("score > 5", ()) is old and "`where` has no effect" in caplog.text


def test_a_filter_judges_an_editing_sample_by_its_target(tmp_path):
    catalog = rf.scan(edits.write_edits(tmp_path), scan_workers=1)
    plan = rf.plan(catalog, edits.MODEL, **edits.PLAN)
    view, direct = (
        plan.filter("kind == 'video'"),
        rf.plan(catalog.filter("kind == 'video'"), edits.MODEL, **edits.PLAN),
    )
    assert rows_of(view) == rows_of(direct) == [row for row in rows_of(plan) if row[2][0] > 1] != []
    assert rows_of(view.media) == rows_of(direct.media) and view.skipped["path"] == direct.skipped["path"]
    assert view.expected_cache_bytes() == direct.expected_cache_bytes()
    caches = [rf.encode(each, tmp_path.with_name("edits-cache"), decode_workers=1) for each in (view, direct)]
    tokens = [[batch["tokens"].tolist() for batch in rf.Loader(each, batch_tokens=400)] for each in caches]
    assert tokens[0] == tokens[1]
