"""A field that is declared in one place reaches the plan, the cache and the batches."""

import pytest
import torch

import reelfeed as rf
from reelfeed.encoding import fields
from reelfeed.encoding.decoding import PixelField
from reelfeed.encoding.stage import SampleField
from support.edits import ENCODE, MODEL, PLAN, write_edits
from support.footage import plan_of, write_folder


class Sizes(SampleField):
    """Each file's bytes, and a ramp over the grid of its latents."""

    slot = "sizes"
    on_grid = ("ramp",)

    @classmethod
    def count_values(cls, plan):
        return 1000

    def keys(self):
        return self.file_keys({"entry": "sizes"}, self.table.buckets[self.table.bucket_ids])

    def read(self, places):
        for place, file in zip(
            places, self.table.files(places, "path", "size_bytes").to_pylist(), strict=True
        ):
            height, width = self.table.buckets[self.table.bucket_ids[place], 1:] // 8
            ramp = torch.arange(float(height * width)).view(1, 1, height, width)
            tensors = {"file_bytes": torch.tensor([file["size_bytes"]]), "ramp": ramp}
            yield place, "It is unwanted." if file["path"] == "image1.png" else tensors


@pytest.fixture
def with_sizes(monkeypatch):
    monkeypatch.setattr(fields, "FIELDS", [*fields.FIELDS, Sizes])


def file_bytes(loader, batch, root):
    return [[(root / row["path"]).stat().st_size] for row in loader.describe(batch)]


def test_a_new_field_is_planned_stored_and_batched(tmp_path, monkeypatch):
    data = write_folder(tmp_path / "data")
    without = plan_of(data).expected_cache_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(fields, "FIELDS", [*fields.FIELDS, Sizes])
        assert plan_of(data).expected_cache_bytes() == without + 2 * 1000
        cache = rf.encode(plan_of(data), tmp_path / "cache")
    assert cache.failed == [{"path": "image1.png", "reason": "It is unwanted."}]

    # The cache says all that a loader needs, so the field need not be declared where it is read.
    stacked = rf.Loader(cache, batch_size=3)
    for batch in stacked:
        assert batch["file_bytes"].tolist() == file_bytes(stacked, batch, data)
        assert batch["ramp"].flatten(1).tolist() == [list(range(16))] * len(batch["latents"])
    packed = rf.Loader(cache, batch_size=4, pack=True)
    [batch] = packed
    assert batch["file_bytes"].tolist() == file_bytes(packed, batch, data)
    patches = [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]
    assert batch["ramp"].tolist() == patches * (len(batch["tokens"]) // 4)


def test_in_editing_it_describes_the_primary_target(tmp_path, with_sizes):
    plan = rf.plan(rf.scan(write_edits(tmp_path / "data"), scan_workers=1), MODEL, **PLAN)
    loader = rf.Loader(rf.encode(plan, tmp_path / "cache", **ENCODE), batch_size=4, shuffle=False)
    [batch] = loader
    assert batch["file_bytes"].tolist() == file_bytes(loader, batch, tmp_path / "data")
    segments = batch["ramp"].split(batch["segment_grids"].prod(1).tolist())
    assert [int(segment.any()) for segment in segments] == [0, 0, 1, 0, 1, 1, 0, 1, 0]


def test_in_editing_a_field_of_pixels_gets_the_primary_targets_frames(tmp_path, monkeypatch):
    class Brightness(PixelField):
        slot = "brightness"

        def keys(self):
            return self.file_keys({"entry": "brightness"}, self.table.buckets[self.table.bucket_ids])

        def read(self, places):
            with self.decoded() as clips:
                for clip in clips:
                    yield clip.clip_id, {"brightness": clip.pixels[0].sum()[None]}

    monkeypatch.setattr(fields, "FIELDS", [*fields.FIELDS, Brightness])
    plan = rf.plan(rf.scan(write_edits(tmp_path / "data"), scan_workers=1), MODEL, **PLAN)
    loader = rf.Loader(rf.encode(plan, tmp_path / "cache", **ENCODE), batch_size=1, epochs=3)
    for batch in loader:
        [row] = loader.describe(batch)
        _, height, width = plan.buckets[plan.bucket_ids[batch["sample_id"][0]]].tolist()
        first = rf.read_frames(tmp_path / "data" / row["path"], [0], height=height, width=width)
        assert batch["brightness"].item() == first.sum()
