"""Several prompts, and prompt files as kohya's scripts and musubi-tuner have them."""

from pathlib import Path
from unittest import mock

import pytest
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.generation.generator import PromptSampler, read_requests
from reelfeed.generation.prompts import read_prompts
from reelfeed.generation.settings import SampleSettings
from support.media import write_image
from support.training import MODEL, run

SMALL = {"sample_frames": 1, "sample_height": 32, "sample_width": 32, "sample_steps": 1}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, model=MODEL):
    Path("prompts.txt").write_text(text)
    return read_prompts(rf.families.load(model), SampleSettings(prompt_file="prompts.txt"))


def test_a_lines_options_give_what_the_flags_do(caplog):
    model, frame = "tiny:wan2.1-i2v", write_image(Path("texts/frame.png"))
    other = write_image(Path("other.png"), tint=2)
    Path("texts/prompts.txt").write_text(
        "# a comment --w wide\r\n\r\n"
        "a red kite --w 64 --H 48 --f 5 --d 7 --s 2 --l 2.5 --n blurry, dark --i frame.png\r\n"
        "gull #2 -- well-fed\r\n"
    )
    first, second = rf.sample(model, prompt_file="texts/prompts.txt", sample_image=other, **SMALL)
    own = {"sample_width": 64, "sample_height": 48, "sample_frames": 5, "sample_seed": 7, "sample_steps": 2}
    own |= {"sample_guidance": 2.5, "negative_prompt": "blurry, dark", "sample_image": frame}
    assert (first.name, second.name) == ("sample-000.mp4", "sample-001.png")
    # x264 does not always give the same bytes for the same frames.
    from_file, from_flags = (
        rf.read_frames(path, range(5)).astype(int)
        for path in (first, *rf.sample(model, prompt="a red kite", **own))
    )
    assert abs(from_file - from_flags).mean() < 3
    [plain] = rf.sample(model, prompt="gull #2 -- well-fed", sample_image=other, **SMALL)
    assert second.read_bytes() == plain.read_bytes()
    assert "Warning" not in caplog.text


def test_training_samples_each_line_at_its_own_size(caplog):
    Path("prompts.txt").write_text("a kite --w 64 --fs 3\ra gull --f 5 --fs 3")
    run("run", steps=1, prompt_file="prompts.txt", **SMALL)
    found = [rf.probe(path) for path in sorted(Path("run/samples").iterdir())]
    assert [(each.kind, each.width) for each in found] == [("image", 64), ("video", 32)] * 2
    assert caplog.text.count("line 1: --fs has no effect") == caplog.text.count("Warning") == 1


@pytest.mark.parametrize(("family", "expected"), [("flux2-klein", 1), ("qwen-image-edit", 2)])
def test_a_prompt_is_encoded_for_each_size_only_if_the_encoder_sees_the_sources(family, expected):
    Path("prompts.txt").write_text("a kite --w 64\na kite")
    model, source = rf.families.load(f"tiny:{family}"), write_image(Path("source.png"))
    settings = SampleSettings(prompt_file="prompts.txt", sample_source=(str(source),), **SMALL)
    with mock.patch.object(model, "encode_texts", wraps=model.encode_texts) as encode:
        PromptSampler(model, read_requests(model, settings, (1, 32, 32)), torch.device("cpu"), {})
    assert [call.args[1] for call in encode.call_args_list].count(["a kite"]) == expected


@pytest.mark.parametrize(
    ("model", "options", "name", "value", "words"),
    [
        (MODEL, "--f 30", "sample_frames", 29, "in place of 30"),
        (MODEL, "--w 500", "sample_width", 496, "in place of 500"),
        (MODEL, "--d 1 --d 2", "sample_seed", 1, "--d has no effect"),
        (MODEL, "--g 3 --l 4", "sample_guidance", 4, "--g has no effect"),
        (MODEL, "--i a.png", "sample_image", None, "line 1: --i has no effect"),
        ("sdxl", "--i a.png", "sample_image", None, "line 1: --i has no effect"),
        ("flux-dev", "--l 4 --g 3", "sample_guidance", 3, "--l has no effect"),
        ("flux-dev", "--n dark", "negative_prompt", "dark", "--n has no effect"),
    ],
)
def test_what_is_not_used_as_it_stands_is_named(model, options, name, value, words, caplog):
    [prompt] = read(f"a kite {options}", model)
    assert (prompt.text, getattr(prompt.settings, name)) == ("a kite", value)
    assert words in caplog.text


@pytest.mark.parametrize("options", ["--w wide", "--s", "--l nan", "--h 0", "--d -1", "--f 99999999"])
def test_a_bad_value_is_refused_with_its_line(options):
    with pytest.raises(rf.SettingsError, match=r"prompts\.txt, line 2: .* must be"):
        read(f"a gull\na kite {options}")


def test_the_flag_may_be_given_twice_and_taken_back():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    train = ["train", "synthetic:1x32x32", f"--model={MODEL}", "--output=run", "--eval-samples=0"]
    assert main([*train, "--steps=1", "--prompt=a kite, red", "--prompt=a gull", *flags]) == 0
    assert main([*train, "--steps=2"]) == 0
    assert main([*train, "--steps=3", "--prompt="]) == 0
    names = sorted(path.stem[-3:] for path in Path("run/samples").iterdir())
    assert names == ["0-0", "0-1", "1-0", "1-1", "2-0", "2-1"]


def test_only_a_model_that_can_start_from_an_image_takes_one():
    assert read("a kite --i a.png", "wan2.2-ti2v")[0].settings.sample_image == "a.png"
    with pytest.raises(rf.SettingsError, match="Leave `sample_image` out"):
        run("run", steps=1, prompt="a kite", sample_image=write_image(Path("a.png")))
    assert not Path("run/metrics.jsonl").exists()


def test_an_option_without_its_space_or_its_prompt_is_named(caplog):
    assert [each.text for each in read("a --w=48\nb --h48\n--d 3")] == ["a --w=48", "b --h48", ""]
    for words in ("1: --w is read as text", "2: --h is read as text", "3: the prompt is empty"):
        assert f"line {words}" in caplog.text


def test_the_most_prompts():
    assert len(read("a kite\n\n# a comment\n" * 10_000)) == 10_000
    with pytest.raises(rf.SettingsError, match="10,001 prompts"):
        read("a kite\n" * 10_001)
