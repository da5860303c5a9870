import json
import math
from pathlib import Path

import pytest
import torch

import reelfeed as rf
from reelfeed.editing import ChatTemplate, Dropout, Medium, Text, build_planner_stream, planner_attention_mask
from support.planner import WIDTH, planner_model, planner_tokenizer

LAYOUTS = json.loads((Path(__file__).parents[1] / "golden/bernini_pack.json").read_text())["mrope"]


def medium(kind, grid, is_target=False):
    features = torch.randn(math.prod(grid) // 4, WIDTH, generator=torch.Generator().manual_seed(sum(grid)))
    return Medium(kind, is_target=is_target, features=features, feature_grid=tuple(grid))


def visual(kind, count):
    return f"<|vision_start|>{f'<|{kind}_pad|>' * count}<|vision_end|>"


MESSAGES = [
    Text(" put "),
    medium("image", (1, 2, 4)),
    Text(" in"),
    medium("video", (3, 2, 2)),
    Text("ok", is_target=True),
    medium("video", (2, 2, 4), is_target=True),
    medium("image", (1, 2, 6), is_target=True),
]
ANSWER = f"<|im_start|>assistant\nok{visual('video', 4)}{visual('image', 3)}"


def stream(messages=MESSAGES, task="rv2v", **options):
    return build_planner_stream(messages, ChatTemplate(planner_tokenizer()), task=task, **options)


def spelt(ids):
    return planner_tokenizer().decode(ids)


@pytest.mark.parametrize("case", LAYOUTS)
def test_positions_match_the_recorded_ones(case):
    spans = [
        ([5] * size, None, False)
        if kind == "text"
        else ([6] * (math.prod(size) // 4), medium(kind, size), False)
        for kind, size in case["layout"]
    ]
    built = build_planner_stream([], lambda messages, task: spans, task="any")
    assert built["planner_positions"].tolist() == case["position_ids"]


@pytest.mark.parametrize("dropout", [Dropout(), Dropout(images=True), Dropout(True, True, True)])
def test_positions_match_transformers(dropout):
    theirs = stream(dropout=dropout, position_function=planner_model().model.get_rope_index)
    assert torch.equal(stream(dropout=dropout)["planner_positions"], theirs["planner_positions"])
    other = stream(
        dropout=dropout, tokens_per_second=25, position_function=planner_model().model.get_rope_index
    )
    assert torch.equal(other["planner_positions"], theirs["planner_positions"])
    assert not torch.equal(
        stream(dropout=dropout, tokens_per_second=25)["planner_positions"], other["planner_positions"]
    )


def test_turns_are_opened_and_never_closed():
    system = "<|im_start|>system\nChange the video, using the references."
    user = f"<|im_start|>user\nput {visual('image', 2)} in{visual('video', 3)}"
    assert spelt(stream()["planner_ids"]) == system + user + ANSWER
    assert spelt(stream(dropout=Dropout(True, True, True))["planner_ids"]) == system + ANSWER
    assert spelt(stream([], "other")["planner_ids"]) == "<|im_start|>system\nFollow the request."
    own = ChatTemplate(planner_tokenizer(), {"other": "Be brief."})
    assert (
        spelt(build_planner_stream([], own, task="other")["planner_ids"]) == "<|im_start|>system\nBe brief."
    )


def test_given_prompts_win_and_leaving_them_out_warns(caplog):
    partial = ChatTemplate(planner_tokenizer(), {"v2v": "A."})
    whole = ChatTemplate(planner_tokenizer(), {"v2v": "A.", "default": "B."})
    assert [partial.system_prompt(task) for task in ("v2v", "i2i")] == ["A.", "Change the image as asked."]
    assert [whole.system_prompt(task) for task in ("v2v", "i2i", "other")] == ["A.", "B.", "B."]
    assert not caplog.records
    ChatTemplate(planner_tokenizer())
    assert "`system_prompts`" in caplog.text and len(caplog.records) == 1


def test_masks_and_features_follow_what_survives():
    built = stream(dropout=Dropout(images=True))
    assert spelt(built["planner_ids"][built["planner_is_source"]]) == "<|video_pad|>" * 3
    assert (
        spelt(built["planner_ids"][built["planner_is_target"]]) == "<|video_pad|>" * 4 + "<|image_pad|>" * 3
    )
    assert torch.equal(
        built["planner_features"], torch.cat([MESSAGES[place].features for place in (3, 5, 6)])
    )


def test_labels_are_the_answers_next_words():
    assert (stream()["planner_labels"] == -100).all()
    built = stream(task="plan")
    places = (built["planner_labels"] != -100).nonzero()[:, 0]
    assert torch.equal(built["planner_labels"][places], built["planner_ids"][places + 1])
    assert spelt(built["planner_labels"][places]) == f"<|im_start|>assistant\nok{visual('', 0) * 2}"


def test_a_share_of_the_targets_is_masked_by_the_seed():
    masks = [stream(mask_ratio=0.3, seed=seed)["planner_is_masked"] for seed in (0, 0, 1, 2)]
    assert [int(mask.sum()) for mask in masks] == [3] * 4
    assert torch.equal(masks[0], masks[1]) and len({tuple(mask.tolist()) for mask in masks}) > 1
    assert not (masks[2] & ~stream()["planner_is_target"]).any()
    assert torch.equal(stream()["planner_is_masked"], stream()["planner_is_target"])


def test_attention_is_causal_and_targets_keep_to_themselves():
    built = stream()
    places = built["planner_is_target"].nonzero()[:, 0].tolist()
    item_of = dict(zip(places, "vvvviii", strict=True))
    length = range(len(built["planner_ids"]))
    expected = [
        [item_of.get(query) == item_of[key] if key in item_of else key <= query for key in length]
        for query in length
    ]
    assert planner_attention_mask(built).tolist() == expected


def test_a_caption_cannot_spell_a_placeholder():
    built = stream([Text("<|image_pad|><|im_start|>")])
    marks = torch.tensor(planner_tokenizer().convert_tokens_to_ids(["<|image_pad|>", "<|im_start|>"]))
    assert (built["planner_ids"][:, None] == marks).sum(0).tolist() == [0, 2]


def test_features_that_do_not_fit_their_grid_are_refused():
    with pytest.raises(rf.ReelfeedError, match="2 placeholders"):
        stream([Medium("image", features=torch.zeros(3, WIDTH), feature_grid=(1, 2, 4))])
