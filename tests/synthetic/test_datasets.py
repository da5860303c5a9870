import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reelfeed as rf

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "veomni_shapes.json").read_text())["cases"]
SOUND_CASES = [case for case in GOLDEN if "upstream_bug" not in case]
KINDS = list(dict.fromkeys(case["kind"] for case in GOLDEN))
MINIMUM = {"text": 2, "qwen2vl": 49, "qwen3vl": 49, "qwen2omni": 250, "qwen3omni": 154, "ug": 2196}


def spans_of(mask):
    edges = torch.diff(mask.int(), prepend=torch.zeros(1), append=torch.zeros(1))
    return edges.nonzero().view(-1, 2).tolist()


def equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("case", SOUND_CASES, ids=lambda case: f"{case['kind']}-{case['seq_length']}")
def test_items_have_veomnis_fields(case):
    item = rf.synthetic.dataset(case["kind"], seq_length=case["seq_length"])[0]
    assert item.keys() == case["fields"].keys()
    for key, field in case["fields"].items():
        assert list(item[key].shape) == field["shape"], key
        assert item[key].dtype == getattr(torch, field["dtype"]), key
        if "spans" in field:
            assert spans_of(item[key]) == field["spans"], key
        if "value" in field:
            assert item[key].tolist() == field["value"], key


def test_qwen3omni_is_veomnis_with_its_missing_tokens():
    fields = next(case for case in GOLDEN if case["kind"] == "qwen3omni")["fields"]
    item = rf.synthetic.dataset("qwen3omni", seq_length=928)[0]
    assert {key: list(value.shape) for key, value in item.items()} == {
        k: f["shape"] for k, f in fields.items()
    }
    assert all(spans_of(item[key]) == field["spans"] for key, field in fields.items() if "spans" in field)


@pytest.mark.parametrize("kind", MINIMUM)
@pytest.mark.parametrize("spare", [0, 1, 777])
def test_masks_are_disjoint_and_match_their_grids_at_any_length(kind, spare):
    length = MINIMUM[kind] + spare
    item = rf.synthetic.dataset(kind, seq_length=length)[3]
    masks = {key: value for key, value in item.items() if value.dtype == torch.bool}
    for key in ("input_ids", "attention_mask", "labels", "position_ids", *masks):
        assert item[key].shape[-1] == length
    uses = sum(masks.values(), torch.zeros(length))
    assert uses.max() <= 1
    for key in item:
        if key.endswith("grid_thw"):
            assert masks[key.replace("grid_thw", "mask")].sum() == item[key].prod(1).sum() // 4

    is_label = (uses == 0) & (torch.arange(length) > 0)
    assert torch.equal(item["labels"], torch.where(is_label, item["input_ids"], -100))
    assert is_label.any() or kind == "ug"
    assert torch.equal(item["input_ids"] >= 1020, uses == 1)
    assert 0 <= item["input_ids"].min() <= item["input_ids"].max() < 1024


@pytest.mark.parametrize("kind", MINIMUM)
def test_a_short_length_is_refused_with_the_minimum(kind):
    with pytest.raises(rf.ReelfeedError, match=f"minimum is {MINIMUM[kind]}"):
        rf.synthetic.dataset(kind, seq_length=MINIMUM[kind] - 1)


@pytest.mark.parametrize("kind", KINDS)
def test_an_item_depends_on_seed_and_index_alone(kind):
    data = rf.synthetic.dataset(kind, size=4)
    global_state = torch.get_rng_state()
    item = data[2]
    assert torch.equal(torch.get_rng_state(), global_state)
    for tensor in data[2].values():
        tensor.zero_()
    assert equal(item, data[-2])
    assert equal(item, rf.synthetic.dataset(kind, size=10**9)[2])
    assert not equal(item, data[1])
    assert not equal(item, rf.synthetic.dataset(kind, seed=1)[2])


def test_indices_end():
    data = rf.synthetic.dataset("text", size=3, seq_length=8)
    assert len(data) == len(list(data)) == 3
    for index in (3, -4):
        with pytest.raises(IndexError):
            data[index]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "qwen2-vl"}, "Did you mean 'qwen2vl'"),
        ({"kind": "text", "size": 0}, "`size` must be at least 1"),
        ({"kind": "text", "seq_length": 10**12}, "`seq_length` must be at most"),
        ({"kind": "text", "seq_length": "4k"}, "whole number"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        rf.synthetic.dataset(**options)


def test_features_are_uniform_and_text_embeddings_normal():
    pixels = rf.synthetic.dataset("qwen2vl")[0]["pixel_values_videos"]
    assert 0 <= pixels.min() <= pixels.max() < 1
    assert (pixels.mean(), pixels.var()) == pytest.approx((1 / 2, 1 / 12), rel=0.01)
    text = rf.synthetic.dataset("wan_t2v")[0]["encoder_hidden_states"]
    assert (text.mean(), text.var(), (text.abs() < 1).float().mean()) == pytest.approx(
        (0, 1, 0.683), abs=0.05
    )


@pytest.mark.parametrize("kind", ["wan_t2v", "qwen_image"])
def test_the_target_leads_from_the_input_to_the_latents(kind):
    item = rf.synthetic.dataset(kind)[5]
    torch.testing.assert_close(item["hidden_states"] - 0.5 * item["training_target"], item["latents"])


def test_the_loader_keeps_the_kinds_of_a_mix_apart():
    datasets = [rf.synthetic.dataset(kind, size=4, seq_length=64) for kind in ("text", "qwen2vl", "qwen3vl")]
    seen = []
    for batch in rf.Loader(rf.mix(datasets), batch_tokens=128):
        assert batch["input_ids"].shape == (2, 64)
        ids = list(zip(batch["dataset_id"].tolist(), batch["sample_id"].tolist(), strict=True))
        items = [datasets[dataset_id][sample_id] for dataset_id, sample_id in ids]
        assert torch.equal(batch["labels"], torch.stack([item["labels"] for item in items]))
        if "pixel_values" in batch:
            assert torch.equal(batch["pixel_values"][32:], items[1]["pixel_values"])
            assert torch.equal(batch["position_ids"][:, 1], items[1]["position_ids"])
        seen += ids
    assert sorted(seen) == [(dataset_id, index) for dataset_id in range(3) for index in range(4)]


def test_footage_needs_no_torch():
    code = "import sys, reelfeed.synthetic.footage; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
