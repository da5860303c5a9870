"""Input that is too large or not finite is refused at once, and users' text stays text."""

import dataclasses
import logging
import math
import re
import time
import typing

import pytest

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.settings import without_none
from reelfeed.tools.proxy import ProxySettings
from reelfeed.tools.sweep.grid import ProcessSettings
from reelfeed.training.options import SETTINGS_CLASSES
from support.footage import FLAGS, write_folder
from support.training import MODEL, SYNTHETIC, losses, run

NUMBERS = [
    (cls, field, kind)
    for cls in (*SETTINGS_CLASSES, ProxySettings, ProcessSettings)
    for field in dataclasses.fields(cls)
    for kind in (int, float)
    if without_none(typing.get_type_hints(cls)[field.name]) in (kind, tuple[kind, ...])
]
FLAT = "a: &a [x, x, x, x, x, x, x, x, x]\n"
BOMB = FLAT + "".join(
    f"{b}: &{b} [{', '.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)
WIDE = (
    "frames: ["
    + ", ".join(f"&{b} [{', '.join([a] * 300)}]" for a, b in [("1", "a"), ("*a", "b"), ("*b", "c")])
    + "]"
)
HOSTILE = "a\x1b[2J\nforged\r\x9b\u202e"


def test_no_number_may_be_infinite():
    for cls, field, kind in NUMBERS:
        for value in (math.inf, -math.inf, math.nan, 1e39, 10**400) if kind is float else (2**64, -(2**64)):
            with pytest.raises(rf.SettingsError, match=f"`{field.name}` must be"):
                cls(**{field.name: value})


def test_a_count_without_a_maximum_costs_nothing(tmp_path):
    free = {field.name: 2**62 for _, field, kind in NUMBERS if kind is int and not field.metadata["maximum"]}
    del free["resume_from"]  # It names a step.
    run(tmp_path / "run", write_folder(tmp_path / "data", 0, 1), resolution=32, **free | {"steps": 1})
    assert len(losses(tmp_path / "run")) == 1


@pytest.mark.parametrize(
    "flag", ["--learning-rate=inf", "--shift=inf", "--prefetch=1000000000", "--num-threads=1000000"]
)
def test_an_absurd_flag_is_refused(flag, tmp_path, capsys):
    assert main(["train", SYNTHETIC, "--model", MODEL, "--output", str(tmp_path / "run"), flag]) == 1
    assert f"{flag.partition('=')[0]} must be" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_weights_that_are_not_finite_are_never_saved(method, tmp_path):
    with pytest.raises(rf.ReelfeedError, match="weights after step 1 are not finite"):
        run(tmp_path, steps=1, method=method, learning_rate=1e30, weight_decay=1e30)
    assert not list(tmp_path.glob("**/*.safetensors"))


def test_a_lora_that_is_not_finite_is_not_written(tmp_path):
    model = rf.families.load(MODEL)
    model.add_lora(denoiser := model.load_denoiser(), 2)
    next(weight for weight in denoiser.parameters() if weight.requires_grad).data[0] = math.nan
    with pytest.raises(rf.ReelfeedError, match="not finite"):
        model.save_lora(denoiser, tmp_path / "lora.safetensors")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "nested too deeply|over 20,000 values"),
        (WIDE, "over 20,000 values"),
        (f"? {WIDE.removeprefix('frames: ')}\n: 1", "over 20,000 values"),
        (f"prompt: &a {'x' * 500_000}\nframes: [{'*a, ' * 5000}]", "2 MB"),
        ("frames: &a [*a]", "nested too deeply"),
        ("frames: " + "[" * 3000 + "]" * 3000, "nested too deeply"),
        ("frames: " + "{a: " * 3000, "nested too deeply"),
        ("- " * 3000, "nested too deeply"),
        ("[1]: 2", "name of an option"),
        ("sample_source: {a: b}", "one value is wanted"),
        (r'data: "C:\0"', "no character"),
        (r'prompt: "\UFFFFFFFF"', "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_monstrous_recipe_is_refused_quickly(text, message, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    began = time.process_time()
    with pytest.raises(rf.SettingsError, match=message):
        rf.read_recipe(tmp_path / "recipe.yaml")
    assert time.process_time() - began < 5


def test_a_recipe_may_use_aliases(tmp_path):
    (tmp_path / "recipe.yaml").write_text("height: &side 64\nwidth: *side")
    assert rf.read_recipe(tmp_path / "recipe.yaml") == {"height": 64, "width": 64}


def is_plain(text):
    return r"a\x1b[2J\nforged" in text and not re.search("[\x1b\r\x9b\u202e]|^forged", text, re.M)


def test_names_stay_text_in_output_logs_and_errors(tmp_path, capsys, caplog):
    data = write_folder(tmp_path / HOSTILE, 0, 1)
    (data / f"{HOSTILE}.png").write_text("not a picture")
    for arguments in (
        ["scan"],
        ["train", *FLAGS, "--steps=1", f"--output={data}-run"],
        ["plan", "--max-file-bytes=1"],
    ):
        main([*arguments, str(data)])
        assert is_plain("".join(capsys.readouterr()))

    caplog.clear()
    logging.getLogger("reelfeed.anything").warning("%(path)s is 100%% wrong", {"path": HOSTILE})
    assert is_plain(caplog.text)
    for call in (lambda: rf.probe(data / f"{HOSTILE}.png"), lambda: rf.plan(rf.scan(data), max_file_bytes=1)):
        with pytest.raises(rf.ReelfeedError) as caught:
            call()
        assert is_plain(str(caught.value))
