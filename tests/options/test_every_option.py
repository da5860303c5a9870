"""Every option of every command changes the result, or is warned of or refused where it cannot."""

import ast
import contextlib
import dataclasses
import functools
import importlib
import io
import json
import logging
import re
import shutil
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.cli.flags import Parser
from reelfeed.cli.main import _COMMANDS
from reelfeed.denoisers import loading
from reelfeed.encoding.stage import Session
from reelfeed.loading.prefetcher import Prefetcher
from reelfeed.tools import check, sweep
from reelfeed.tools.sweep import running
from reelfeed.training.options import SETTINGS_CLASSES
from reelfeed.workers import SupervisedPool
from support.comfyui import write_comfyui_files
from support.edits import write_edits
from support.media import write_image, write_video
from support.option_cases import EFFECTS, ELSEWHERE, REFUSALS, SMALL, USUAL, WAN, WARNINGS
from support.planner import save_planner
from support.raw_footage import shot, with_bars
from support.training import losses, run

TESTS = Path(__file__).parents[1]
METRICS = ("step", "epoch", "loss", "learning_rate", "grad_norm", "samples", "tokens", "fixed_noise_loss")
# A sweep's runs measure this, in place of training.
TRAINER = """
import json, os, sys
os.makedirs(sys.argv[1])
row = dict.fromkeys("loss samples tokens device_seconds data_wait_seconds peak_memory_bytes".split(), 1)
rows = [dict(row, step=n, wall_seconds=n, tflops_per_second=None, mfu=None) for n in range(1, 21)]
open(sys.argv[1] + "/metrics.jsonl", "w").write("".join(json.dumps(row) + "\\n" for row in rows))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The files that the cases name."""
    root = tmp_path_factory.mktemp("options")
    write_comfyui_files(root / "i2v", "wan2.1-i2v")
    pictures = ["still/a", "masks/a", "splits/train/a", "splits/test/b", "frames/v/1", "frames/v/2"]
    pictures += ["footage/cats/a", "footage/dogs/b", "mirror/still/a", "damaged/a"]
    for tint, name in enumerate(pictures):
        write_image(root / f"{name}.png", tint=tint)
    for tint, name in enumerate(["footage/cats/v", "videos/v", "damaged/v"]):
        video = write_video(root / f"{name}.mp4", 12, fps=16, gop=4, tint=tint)
    write_image(root / "wide/a.png", 80, 50)
    for name in ("a", "copy"):
        write_video(root / f"raw/{name}.mp4", frames=list(map(with_bars, shot(1, 12) + shot(2, 12))), fps=16)
    content = bytearray(video.read_bytes())
    middle = content.index(b"moov") - 600
    content[middle : middle + 500] = b"\xff" * 500
    video.write_bytes(content)
    texts = {
        "footage/cats/a.txt": "caf\u00e9\nsecond line",
        "footage/cats/a.tags": "tags",
        "subset.txt": "a.png",
        "captions.csv": "path,caption\ncats/a.png,edited",
        "splits/train/metadata.csv": "file_name,text\na.png,a",
        "splits/test/metadata.csv": "file_name,text\nb.png,b",
        "table.csv": "path,twin,caption,notes,score\nstill/a.png,damaged/a.png,a,b,2\n"
        "masks/a.png,masks/a.png,c,d,1",
        "sizes.csv": "path,caption,width,height\nstill/a.png,a,640,480",
        "prompts.txt": "a gull --d 5",
        "system.json": '{"default": "Be brief."}',
        "sweep.yaml": f"data: synthetic:1x32x32\nmodel: {WAN}",
        "other-sweep.yaml": f"data: synthetic:1x32x32\nmodel: {WAN}\naxes: {{seed: [1, 2]}}",
        "nemo/metadata.json": '{"shards": ["shard.json"]}',
        "nemo/shard.json": json.dumps(
            [
                {"cache_file": "0.meta", "video_path": "0", "prompt": "a"}
                | dict.fromkeys(["bucket_resolution", "original_resolution"], (32, 32))
            ]
        ),
    }
    for name, text in texts.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text, "utf-8")
    sample = {"video_latents": torch.ones(1, 16, 2, 4, 4), "text_embeddings": torch.ones(1, 4, 8)}
    torch.save(sample, root / "nemo/0.meta")
    save_planner(root / "planner")
    weights = rf.families.load(WAN).load_denoiser().state_dict()
    save_file({name: 1.5 * each for name, each in weights.items()}, root / "denoiser.safetensors")

    rf.encode(
        rf.plan(rf.scan(write_edits(root / "edits")), WAN, resolution=32, frames=[1, 9]), root / "edit-cache"
    )
    for data in ("still", "frames"):
        rf.encode(rf.plan(rf.scan(root / data), WAN, resolution=32), root / "cache")
    rf.encode(rf.plan(rf.scan(root / "still"), WAN, resolution=32), root / "parts", part=(1, 2))
    rf.train(
        USUAL["train"]["data"], WAN, root / "lora", steps=1, lora_rank=4, learning_rate=0.1, eval_samples=0
    )
    run(root / "full", steps=1, method="full")
    return root


@functools.cache
def parser_of(command):
    importlib.import_module(f"reelfeed.cli.{command}").add_flags(parser := Parser())
    return parser


def arguments_of(command, options, root):
    """Those of the options that the command has, as they are typed."""
    options, words = USUAL[command] | options, [command]
    oldest = min(path.name for path in root.glob("cache/manifests/*.json")).partition(".")[0]
    for name, action in parser_of(command)._recipe_actions().items():
        if (value := options.get(name)) is not None:
            flag, text = "".join(action.option_strings[:1]), str(value).replace("{oldest}", oldest)
            words.append(flag if action.nargs == 0 else f"{flag}={text}" if flag else text)
    return tuple(words)


class SeenEnough(BaseException):
    pass


class Operators(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "attention" in operator.name() or "addmm" in operator.name():
            self.seen.append((operator.name(), args[1].shape))
        return operator(*args, **kwargs or {})


def of_catalog(catalog):
    return catalog.table.drop_columns(
        ["location", "stamp"]
    ).to_pylist(), catalog.messages and catalog.messages.to_pylist()


def of_plan(plan):
    return plan.fingerprint, plan.buckets.tolist(), plan.repeats.tolist(), plan.held_out.tolist()


def of_pixels(plan):
    """A fingerprint holds the options of timing themselves, so it changes even if they do nothing."""
    return [batch["pixels"].numpy().tobytes() for batch in rf.Loader(plan)]


@contextlib.contextmanager
def watching(owner, name, seen, describe, is_enough=False):
    """Notes something of each call, and may end the command there."""
    function = getattr(owner, name)

    def watched(*args, **kwargs):
        result = function(*args, **kwargs)
        seen.append(describe(result, *args, **kwargs))
        if is_enough:
            raise SeenEnough
        return result

    with mock.patch.object(owner, name, watched):
        yield


def watchers(look, seen):
    """What a way of looking notes while the command runs."""
    scan, plan = (importlib.import_module(f"reelfeed.api.{name}") for name in ("scan", "plan"))
    if look in ("workers", "scan's workers"):
        yield watching(SupervisedPool, "__init__", seen, lambda _, pool, *sizes, **more: sizes[:2])
        yield watching(Prefetcher, "__init__", seen, lambda *_, **sizes: sizes)
    if look in ("catalog", "scan's workers"):
        yield watching(
            scan, "build_catalog", seen, lambda found, *_: look == "catalog" and of_catalog(found), True
        )
    if look == "first files":
        yield watching(
            importlib.import_module("reelfeed.report"), "write_report", seen, lambda *_: None, True
        )
    if look == "plan":
        yield watching(plan, "_warn_of_unused", seen, lambda _, made, given: of_plan(made), True)
    if look == "pixels":
        yield watching(plan, "_warn_of_unused", seen, lambda _, made, given: of_pixels(made), True)
    if look == "cache":
        yield watching(Session, "publish", seen, lambda cache, *_: cache.fingerprint, True)
    if look == "latents":
        yield watching(
            Session, "publish", seen, lambda cache, *_: next(iter(rf.Loader(cache)))["latents"].tolist(), True
        )
    if look == "operators":
        yield Operators(seen)

    def start_run(recipe, num_processes, real=running.train_command):
        seen.extend([real(Path(), num_processes)] * (look == "commands"))
        return [sys.executable, "-S", "-c", TRAINER, yaml.safe_load(recipe.read_text())["output"]]

    yield mock.patch("gc.collect")  # It would take most of the time.
    yield mock.patch.object(running, "train_command", start_run)
    yield mock.patch.object(check, "check_in_new_processes", return_value=[])


def files_of(folder, look):
    """Contents count only where they hold results. Others hold the time, or repeat the options."""
    found = {}
    for path in folder.rglob("*.*"):
        name = path.relative_to(folder).as_posix()
        if marker := next((up for up in path.parents if (up / "reelfeed-cache.json").exists()), None):
            found[marker.relative_to(folder)] = "a cache"
        elif path.name == "metrics.jsonl":
            found[name] = [
                [row.get(key) for key in METRICS] for row in map(json.loads, path.read_text().splitlines())
            ]
        elif path.suffix == ".mp4" and look == "videos":
            found[name] = rf.read_frames(path, [5]).tobytes()
        elif path.name == "pytorch_lora_weights.safetensors":  # The order of its header varies.
            found[name] = {key: tensor.numpy().tobytes() for key, tensor in load_file(path).items()}
        else:
            found[name.partition(".tfevents")[0]] = path.suffix in (".png", ".mp4") and path.read_bytes()
    return {
        name: each for name, each in found.items() if look != "pictures" or str(name)[-4:] in (".png", ".mp4")
    }


@functools.cache
def outcome(arguments, look, root, attempt=0):
    """Runs a command in a new folder beside the files."""
    folder, seen, printed, records = Path(tempfile.mkdtemp(dir=root)), [], io.StringIO(), []
    for name in re.findall(r"copy-of-(\w+)", " ".join(arguments)):
        shutil.copytree(root / name, folder / f"copy-of-{name}")
    handler = logging.Handler()
    handler.emit = records.append
    with contextlib.ExitStack() as stack:
        logging.getLogger("reelfeed").addHandler(handler)
        stack.callback(logging.getLogger("reelfeed").removeHandler, handler)
        redirected = contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed)
        for context in (contextlib.chdir(folder), *redirected, *watchers(look, seen)):
            stack.enter_context(context)
        try:
            status = main(arguments)
        except SeenEnough:
            status = 0
    messages = [record.getMessage() for record in records]
    text = "\n".join([printed.getvalue(), *messages]).replace(str(folder), "")
    if look in ("files", "first files", "pictures", "videos"):
        seen = files_of(folder, look)
    elif look in ("printed", "first line"):
        seen = re.sub(r"(?m)^(step \d+/).*|^(Latents|Texts|[\d.]+ clips per).*\n|0000\d\d-\w+", r"\1", text)
    elif look == "ending":
        seen = status
    return types.SimpleNamespace(status=status, seen=seen, text=text, messages=messages)


def each_option(rows):
    cases = [(command, row, name) for row in rows for command in row.commands for name in row.tried]
    return pytest.mark.parametrize(("command", "row", "name"), cases, ids=[f"{c}-{n}" for c, _, n in cases])


def test_every_option_of_every_command_has_a_case():
    shown = {(command, name) for row in EFFECTS for command in row.commands for name in row.tried}
    shown |= {(command, name) for command, tests in ELSEWHERE.items() for name in tests}
    shown |= {("sweep", name) for command, name in shown if command == "train"}
    shown |= {("caption", name) for command, name in shown if command == "plan"}  # It plans with plan's code.
    refused = ("stills_as_clips", "short_side")
    shown |= {(command, name) for command in ("encode", "train", "sweep") for name in refused}
    options = {(command, name) for command in _COMMANDS for name in parser_of(command)._recipe_actions()}
    assert sorted(options - shown) == []


def test_everything_that_an_option_needs_has_a_case():
    for cls in SETTINGS_CLASSES:
        for field in dataclasses.fields(cls):
            if needs := (*cls.needs, *field.metadata["needs"]):
                warned = any(field.name in row.tried for row in WARNINGS)
                assert warned or field.name in ("prompt", "prompt_file"), field.name
            for need in needs:
                assert any(row.expected in need.otherwise for row in WARNINGS), need.otherwise


@pytest.mark.parametrize(("name", "test"), [pair for tests in ELSEWHERE.values() for pair in tests.items()])
def test_a_test_that_is_named_exists_and_uses_the_option(name, test):
    path, function = test.split("::")
    nodes = ast.parse((TESTS / path).read_text()).body
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    fixtures = [functions[each.arg] for each in functions[function].args.args if each.arg in functions]
    source = "\n".join(map(ast.unparse, [functions[function], *fixtures]))
    tables = [
        node for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in source
    ]
    assert re.search(rf"\b{name.replace('_', '[-_]')}\b", "\n".join([source, *map(ast.unparse, tables)]))


@each_option(EFFECTS)
def test_it_changes_the_result(command, row, name, root):
    without = outcome(arguments_of(command, row.shared, root), row.expected, root)
    given = outcome(arguments_of(command, row.shared | {name: row.tried[name]}, root), row.expected, root)
    statuses = without.status + given.status
    assert statuses == (row.expected == "ending"), without.text + given.text
    assert given.seen != without.seen
    assert not [message for message in given.messages if "no effect" in message and f"`{name}`" in message]


@pytest.mark.parametrize("look", sorted({(row.commands[-1], row.expected) for row in EFFECTS}), ids="-".join)
def test_nothing_else_does_and_an_ordinary_command_warns_of_nothing(look, root):
    row = next(row for row in EFFECTS if (row.commands[-1], row.expected) == look)
    arguments = arguments_of(look[0], row.shared, root)
    first, second = outcome(arguments, row.expected, root), outcome(arguments, row.expected, root, attempt=1)
    assert first.seen == second.seen
    assert "no effect" not in first.text


@each_option(WARNINGS)
def test_where_it_cannot_it_gets_one_line(command, row, name, root):
    look = "plan" if command != "plan" and "encode" in row.commands and "plan" in row.commands else "ending"
    options = row.shared | row.tried | ({"dry_run": True} if command == "sweep" else {})
    found = outcome(arguments_of(command, options, root), look, root)
    assert found.status == 0, found.text
    [line] = [
        message
        for message in found.messages
        if f"`{name}`" in message.partition("no effect")[0] and "no effect" in message
    ]
    assert line.startswith("Warning: ")
    assert row.expected in line


@each_option(REFUSALS)
def test_or_it_is_refused(command, row, name, root):
    found = outcome(arguments_of(command, row.shared | {name: row.tried[name]}, root), "ending", root)
    assert found.status == 1
    assert f"--{name.replace('_', '-')}" in found.text


def test_a_sweep_hands_every_option_of_train_to_its_run(root, tmp_path):
    pending = [
        (row.shared, {name: value})
        for row in EFFECTS + WARNINGS + REFUSALS
        if "train" in row.commands
        for name, value in row.tried.items()
    ]
    pending += [
        ({}, {"compile": True, "activation_budget": 0.5, "optimizer": "adamw-8bit", "max_failures": 1}),
        ({"sharding": "hybrid"}, {"shard_ranks": 1}),
        ({"optimizer": "prodigy"}, {"optimizer_args": "d_coef=2", "ema_decay": 0.5}),
        ({}, {"resume_from": 1}),
    ]
    names = parser_of("train")._recipe_actions().keys() & parser_of("sweep")._recipe_actions().keys()
    names -= {"output", "dry_run"}
    for shared, tried in pending:
        if not names & tried.keys():
            continue
        options = {
            name: value for name, value in (USUAL["train"] | shared | tried).items() if name != "output"
        }
        with (
            mock.patch.object(sweep, "run_sweep", side_effect=SeenEnough) as started,
            contextlib.suppress(SeenEnough),
        ):
            main(arguments_of("sweep", options | {"file": root / "sweep.yaml", "warmup_steps": 0}, root))
        if started.called:
            (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(started.call_args[0][1][0].recipe))
            handed = parser_of("train").parse([f"--config={recipe}", "--output=run"])
            typed = parser_of("train").parse(arguments_of("train", options, root)[1:])
            assert {name: vars(handed)[name] for name in tried} == {name: vars(typed)[name] for name in tried}
            names -= tried.keys()
    assert names == set()


def test_the_compiler_gets_the_budget(tmp_path, monkeypatch):
    budgets = set()

    def compile(forward, **_):
        return lambda *args, **kwargs: (
            budgets.add(torch._functorch.config.activation_memory_budget) or forward(*args, **kwargs)
        )

    monkeypatch.setattr(torch, "compile", compile)
    run(tmp_path, steps=1, compile=True, activation_budget=0.25)
    assert budgets == {0.25}


def test_a_run_keeps_a_local_copy_within_its_limit(root, tmp_path):
    import fsspec

    fsspec.filesystem("memory").put(f"{root}/cache/", url := f"memory://{tmp_path.name}", recursive=True)
    sizes = []
    for limit in (1, 10**9):
        run(tmp_path / f"run-{limit}", url, steps=2, local_copy=tmp_path / str(limit), local_copy_bytes=limit)
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob(f"{limit}/**/*") if path.is_file()))
    assert sizes[0] < sizes[1]


def test_a_run_stops_at_its_budget_of_failures(tmp_path):
    images = [write_image(tmp_path / f"data/{tint}.png", tint=tint) for tint in range(4)]
    options = {"from_pixels": True, "resolution": 32, "steps": 4, "on_plan": lambda _: images[0].unlink()}
    with pytest.raises(rf.ReelfeedError, match="max_failures"):
        run(tmp_path / "strict", tmp_path / "data", max_failures=0, **options)
    write_image(images[0])
    run(tmp_path / "patient", tmp_path / "data", max_failures=2, **options)
    assert len(losses(tmp_path / "patient")) == 4


def test_sampling_offloads_where_it_can(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loading, "can_offload", lambda device: True)
    monkeypatch.setattr(loading, "Offloader", offloader := mock.Mock())
    rf.sample(WAN, prompt="a kite", output=tmp_path, offload_blocks=0.5, **SMALL)
    assert offloader.return_value.add.call_count == 1  # of two blocks
    assert "no effect" not in caplog.text
