"""Help, and what the command line answers to mistakes."""

import ast
import re
from pathlib import Path

import pytest

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.cli.printing import as_flags
from reelfeed.cli.suggestions import TRANSLATIONS, WITHOUT_FLAG
from reelfeed.training.options import RESUME_RULES

TRAIN = ["train", "synthetic:1x32x32", "--model=tiny:wan2.1-t2v", "--output=unused"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(capsys, *arguments):
    assert main(arguments) == 1
    return capsys.readouterr().err


def test_help_is_short_in_any_terminal_and_help_all_has_every_flag(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    shown = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main(["train", flag])
        shown.append(capsys.readouterr().out)
    assert (
        len(shown[0].splitlines()) <= 90 and "reelfeed train clips/" in shown[0] and "--help-all" in shown[0]
    )
    assert all(f"  --{name.replace('_', '-')} " in shown[1] for name in RESUME_RULES)


@pytest.mark.parametrize("command", ["plan", "caption", "train"])
def test_short_help_names_cleaning_and_edits(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) <= 90 and "  --clean " in shown and "  --edits " in shown


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--network_dim=32", "Use --lora-rank."),
        ("--gradient_checkpointing", "Use --recompute."),
        ("--gradient-accumulation-steps", "Use --batches-per-step."),
        ("--blocks_to_swap", "Use --offload-blocks. It is a share"),
        ("--resume", "resumes by itself"),
        ("--vae", "Use --vae-file."),
        ("--learning_rate", "Did you mean '--learning-rate'?"),
        ("--resolutoin", "Did you mean '--resolution'?"),
        ("--ema", "'--ema' is not understood. See"),
    ],
)
def test_an_unknown_flag_gets_ours_or_no_guess(flag, words, capsys):
    assert words in refusal(capsys, *TRAIN, flag)


def test_so_does_a_recipe_key_or_a_model(capsys):
    Path("recipe.yaml").write_text("max_train_steps: 5")
    assert "Use steps." in refusal(capsys, *TRAIN, "--config=recipe.yaml")
    assert "Did you mean" not in refusal(capsys, *TRAIN, "--model=z-image")


def test_translations_lead_to_our_options_and_from_none_of_them():
    assert {option for option, *_ in TRANSLATIONS} <= {*RESUME_RULES, "model", "output", "config", "weights"}
    theirs = [name for *_, names in (*TRANSLATIONS, *WITHOUT_FLAG) for name in names.split()]
    assert len(set(theirs)) == len(theirs) and not set(theirs) & RESUME_RULES.keys()


def test_a_dry_runs_keys_do_not_pass_for_another_commands(capsys):
    Path("recipe.yaml").write_text("dry_run: true\nsteps: 5\nmodel: sdxl\ncache: cache")
    assert "unknown key 'dry_run'" in refusal(capsys, "encode", ".", "--config=recipe.yaml")


def test_commands_name_flags_where_python_names_keywords(capsys):
    assert "--from-pixels false and --flip 0.5 do not" in refusal(capsys, *TRAIN, "--flip=0.5")
    with pytest.raises(rf.SettingsError, match=r"`from_pixels=False` and `flip=0\.5`"):
        rf.train("synthetic:1x32x32", "tiny:wan2.1-t2v", "unused", flip=0.5)
    text = "`frames=(1, 5)` `pack=True` `short='pad'` `pip` batch_size/`a.mp4`"
    assert (
        as_flags(text, RESUME_RULES.__contains__)
        == "--frames 1,5 --pack --short pad `pip` batch_size/`a.mp4`"
    )


def test_no_message_names_an_option_without_marking_it():
    """Only names of several words can be told from plain English."""
    bare = re.compile(rf"(?<![\w`.'\"-])({'|'.join(name for name in RESUME_RULES if '_' in name)})\b")
    found = []
    for path in Path(rf.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and re.search(
                r"Error$|BadFile|warn(ing)?$|\.info$", ast.unparse(call.func)
            ):
                texts = [
                    node.value
                    for node in ast.walk(call)
                    if isinstance(node, ast.Constant) and " " in str(node.value)
                ]
                found += [f"{path.name}:{call.lineno}: {name}" for name in bare.findall("{}".join(texts))]
    assert found == []
