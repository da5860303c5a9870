"""Captions past a text encoder's limit."""

import pytest
import torch
import transformers

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.families.runtime.captions import is_cut
from reelfeed.families.runtime.components import load_components
from support.footage import FLAGS, write_folder

# One family for each way of encoding text.
FAMILIES = list(
    {rf.families.registry.find_family(name).encode_texts: name for name in rf.families.names()}.values()
)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_huge_caption_is_cut_before_it_is_tokenised_with_the_same_result(family, monkeypatch):
    model = rf.families.load(f"tiny:{family}")
    encode, lengths = model.text_encoder("cpu"), []
    prompts = ["a red kite, " * 5000 + 'and a sign that says "STOP"', "a cat"]
    tokenise = transformers.PreTrainedTokenizerFast.__call__

    def spy(self, text, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return tokenise(self, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "__call__", spy)
    found = encode(prompts)
    assert max(lengths) < 20_000
    monkeypatch.setattr(model, "_shorten", lambda pipeline, prompts: prompts)
    torch.testing.assert_close(found, encode(prompts), rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stated_limit_is_where_the_end_of_a_caption_stops_to_matter(family):
    model = rf.families.load(f"tiny:{family}")
    (name, limit), encode = model.text_limit, model.text_encoder("cpu")
    tokenizer = load_components(model.checkpoint, [name], "cpu", torch.float32)[name]
    for length in (limit - 2, limit + 2):  # A tiny model has a token for each letter.
        first, second = (encode(["a" * (length - 1) + last])[0]["text_embeds"] for last in "xy")
        assert (
            first.equal(second)
            == is_cut("a" * length, tokenizer, limit, model._clean_text)
            == (length > limit)
        )


def test_blanks_that_the_tokenizer_never_sees_do_not_count():
    encode = rf.families.load("tiny:wan2.1-t2v").text_encoder("cpu")
    torch.testing.assert_close(*encode(["a" + " " * 50_000 + "cat", "a cat"]))


def test_encode_and_train_name_long_captions(tmp_path, caplog):
    data = write_folder(tmp_path / "data", 0, 5)
    for number in range(4):
        (data / f"image{number + 1}.txt").write_text(f"{number} words " * 100)
    cache, train = ["--cache", f"{tmp_path}/cache"], ["train", "--steps", "1", "--output"]
    for command in (
        ["encode", *cache],
        [*train, f"{tmp_path}/a", *cache],
        [*train, f"{tmp_path}/b", "--from-pixels"],
    ):
        caplog.clear()
        assert main([*command, str(data), *FLAGS]) == 0
        [warning] = [message for message in caplog.messages if "captions are longer" in message]
        assert "4 captions are longer than the 512 tokens" in warning
        assert "'image1.png', 'image2.png', 'image3.png' and 1 more" in warning


def test_sample_names_a_long_prompt(tmp_path, caplog):
    flags = [
        "--output",
        str(tmp_path),
        "--sample-steps",
        "1",
        "--sample-height",
        "16",
        "--sample-width",
        "16",
    ]
    prompts = ["--prompt", "a cat", "--prompt", "a dog " * 100]
    assert main(["sample", *FLAGS[:2], *flags, "--sample-frames", "1", *prompts]) == 0
    [warning] = [message for message in caplog.messages if "first 512 tokens" in message]
    assert "'a dog a dog" in warning
