import inspect
import json
import pickle
from pathlib import Path

import pytest
import torch

import reelfeed as rf
from reelfeed.compat.veomni import build_dummy_dataset

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/veomni_shapes.json").read_text())["cases"]
CASES = {case["kind"]: case for case in GOLDEN if case["seq_length"] == 4096}


def test_the_signature_is_veomnis():
    parameters = inspect.signature(build_dummy_dataset).parameters.values()
    assert [each.name for each in parameters] == ["task_type", "size", "max_seq_len"]
    assert all(each.default is each.empty for each in parameters)


@pytest.mark.parametrize("kind", CASES)
def test_items_have_veomnis_layout(kind):
    fields = CASES[kind]["fields"]
    # VeOmni's qwen3omni comes out shorter than it is asked for, and ours does not.
    length = fields["input_ids"]["shape"][0] if "input_ids" in fields else None
    dataset = pickle.loads(pickle.dumps(build_dummy_dataset(task_type=kind, size=3, max_seq_len=length)))
    assert isinstance(dataset, torch.utils.data.Dataset) and len(dataset) == 3
    assert type(dataset[2]) is list
    [item] = dataset[2]
    layout = {key: ([*value.shape], str(value.dtype)) for key, value in item.items()}
    assert layout == {key: (field["shape"], f"torch.{field['dtype']}") for key, field in fields.items()}
    for key, field in fields.items():
        if "spans" in field:
            assert item[key].nonzero()[:, 0].tolist() == [*range(*field["spans"][0])]
        assert "value" not in field or item[key].tolist() == field["value"]
    if length:  # VeOmni's collator starts a sequence at each position 0.
        assert (item["position_ids"].view(-1, length)[0] == 0).nonzero().tolist() == [[0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("qwen2-vl", 4, 64), "`task_type` 'qwen2-vl'. Did you mean 'qwen2vl'"),
        (("ug", 4, 1024), "`max_seq_len=1024` is too short"),
        (("text", 4, None), "`max_seq_len` must be"),
        (("text", 0, 8), "`size` must be"),
    ],
)
def test_refusals_use_veomnis_names(arguments, message):
    with pytest.raises(rf.SettingsError, match=message):
        build_dummy_dataset(*arguments)


def test_an_index_past_the_end_ends_a_loop():
    assert len(list(build_dummy_dataset("text", 3, 8))) == 3
