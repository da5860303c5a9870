import pytest
import torch

import reelfeed as rf


@pytest.mark.parametrize("family", rf.families.names())
def test_latents_have_the_fields_and_shapes_of_the_family(family):
    data = rf.synthetic.latents([[1, 128, 192]] * 2, model=f"tiny:{family}")
    (batch,) = rf.Loader(data, batch_size=2)
    for name, shape in data.spec.latent_fields(1, 128, 192).items():
        assert batch[name].shape == (2, *shape)
    for name, shape in data.spec.text_shapes.items():
        assert all(wanted in (-1, size) for wanted, size in zip(shape, batch[name].shape[1:], strict=True))
    (packed,) = rf.Loader(data, batch_size=2, pack=True)
    assert torch.equal(packed["tokens"].flatten().sort().values, batch["latents"].flatten().sort().values)


def test_latents_depend_on_the_sample_and_seed_alone():
    def load(data_seed, **options):
        data = rf.synthetic.latents([[5, 128, 128]] * 4, seed=data_seed)
        batches = list(rf.Loader(data, **options))
        order = torch.cat([batch["sample_id"] for batch in batches]).argsort()
        return torch.cat([batch["latents"] for batch in batches])[order].flatten(1)

    assert torch.equal(load(0), load(0, batch_size=3, seed=5))
    assert torch.cat([load(0), load(1)]).cov() == pytest.approx(torch.eye(8), abs=0.06)


@pytest.mark.parametrize(
    ("shapes", "model", "message"),
    [
        ([], "wan2.1-t2v", "at least one row"),
        ([1, 64, 64], "wan2.1-t2v", r"\(N, 3\)"),
        ([[1, 64, 64], [1, 64]], "wan2.1-t2v", "differ in length"),
        ([[1, 0, 64]], "wan2.1-t2v", r"\[1, 0, 64\]"),
        ([[1, 64.5, 64]], "wan2.1-t2v", "whole numbers"),
        ([[16, 64, 64]], "wan2.1-t2v", r"4n\+1 frames, not 16"),
        ([[1, 64, 72]], "wan2.1-t2v", "multiple of 16"),
        ([[5, 64, 64]], "flux-dev", "1 frame, not 5"),
    ],
)
def test_shapes_that_a_model_cannot_take_are_refused(shapes, model, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        rf.synthetic.latents(shapes, model=model)


def test_items_are_batched_with_their_own_kind_and_length():
    kinds = [("text", 256), ("qwen2vl", 256), ("text", 128)]
    datasets = [rf.synthetic.dataset(kind, size=5, seq_length=length) for kind, length in kinds]
    seen = []
    for batch in rf.Loader(rf.mix(datasets), batch_tokens=512):
        (dataset_id,) = batch["dataset_id"].unique().tolist()
        items = [datasets[dataset_id][index] for index in batch["sample_id"].tolist()]
        assert torch.equal(batch["input_ids"], torch.stack([item["input_ids"] for item in items]))
        assert batch["input_ids"].numel() <= 512
        seen += [(dataset_id, index) for index in batch["sample_id"].tolist()]
    assert sorted(seen) == [(dataset_id, index) for dataset_id in range(3) for index in range(5)]
    with pytest.raises(rf.ReelfeedError, match="different kinds of batch"):
        rf.Loader(rf.mix([datasets[0], rf.synthetic.latents([[1, 64, 64]])]))


def test_token_items_pack_into_one_row():
    datasets = [rf.synthetic.dataset("text", 6, 30), rf.synthetic.dataset("qwen2vl", 3, 60)]
    batches = list(rf.Loader(rf.mix(datasets), batch_tokens=210, pack=True))
    assert sum(len(batch["sample_id"]) for batch in batches) == 9
    assert any(len(batch["dataset_id"].unique()) == 2 for batch in batches)
    for batch in batches:
        bounds = batch["cu_seqlens"].tolist()
        assert batch["input_ids"].shape == (1, bounds[-1]) and bounds[-1] <= 210
        items = [datasets[n][i] for n, i in zip(batch["dataset_id"], batch["sample_id"], strict=True)]
        for item, start, stop in zip(items, bounds, bounds[1:], strict=False):
            for key in {"input_ids", "labels", "position_ids", "video_mask"} & batch.keys():
                assert (batch[key][..., 0, start:stop] == item.get(key, False)).all()
        if pixels := [item["pixel_values"] for item in items if "pixel_values" in item]:
            assert torch.equal(batch["pixel_values"], torch.cat(pixels))
    with pytest.raises(rf.SettingsError, match="gives whole latents"):
        rf.Loader(rf.synthetic.dataset("wan_t2v"), pack=True)
    with pytest.raises(rf.SettingsError, match="qwen2vl and qwen3vl, whose media differ"):
        rf.Loader(rf.mix([datasets[1], rf.synthetic.dataset("qwen3vl")]), pack=True)
