import subprocess
import sys

import pytest

from reelfeed.cli import main
from support.footage import FLAGS, run_json, write_folder
from support.media import write_image


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("data"), 2, 1)
    write_image(folder / "a_red_door.jpg", 48, 48)
    (folder / "[bold]\x1b[31m.mp4").touch()
    return folder


def test_scan(data, capsys):
    files = {
        file["path"]: file for file in run_json(capsys, "scan", data, "--caption-prefix", "ohwx")["files"]
    }
    assert [file["status"] for file in files.values()].count("ok") == 4
    assert files["a_red_door.jpg"]["captions"] == ["ohwx a red door"]
    assert "empty" in files["[bold]\x1b[31m.mp4"]["reason"]

    assert main(["scan", "--verify", str(data), "--frame-folders", "false"]) == 0
    printed = capsys.readouterr().out
    assert "2 videos and 2 images" in printed
    assert "No caption for 1 file" in printed
    assert "[bold]\\x1b[31m.mp4" in printed


def test_plan_forecasts_the_cache_and_the_epoch(data, tmp_path, capsys):
    plan = run_json(capsys, "plan", data, *FLAGS, "--batch-size", 2, "--loss-mean", "token")
    assert (plan["num_samples"], plan["steps_per_epoch"], len(plan["skipped"])) == (4, 2, 1)
    assert [(bucket["frames"], bucket["width"], bucket["num_samples"]) for bucket in plan["buckets"]] == [
        (1, 32, 2),
        (5, 32, 2),
    ]
    assert [bucket["loss_share"] for bucket in plan["buckets"]] == pytest.approx([1 / 3, 2 / 3])
    run_json(capsys, "encode", data, *FLAGS, "--cache", tmp_path)
    assert 0.5 < plan["cache_bytes"] / run_json(capsys, "cache", "info", tmp_path)["num_bytes"] < 1.5


def test_help_scan_and_plan_import_neither_torch_nor_diffusers(data, tmp_path):
    script = (
        "import contextlib, sys\nfrom reelfeed.cli import main\n"
        "for command in [], ['train'], ['encode'], ['sweep'], ['sample'], ['check'], ['cache'], ['demo']:\n"
        "    with contextlib.suppress(SystemExit): main([*command, '--help'])\n"
        "assert main(['scan', sys.argv[1]]) == main(['plan', sys.argv[1], '--config', sys.argv[2]]) == 0\n"
        "assert not {'torch', 'diffusers'} & sys.modules.keys()"
    )
    (tmp_path / "recipe.yaml").write_text("model: wan2.1-t2v\nsteps: 100")
    result = subprocess.run(
        [sys.executable, "-c", script, data, tmp_path / "recipe.yaml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_gives_any_flag_and_flags_override_it(data, tmp_path, capsys, encoding):
    recipe = tmp_path / "recipe.yaml"
    lines = [
        f"data: {data}",
        "model: tiny:wan2.1-t2v",
        "frames: [1, 9]",
        "resolution: 16,32",
        "batch-size: 4",
    ]
    recipe.write_text(
        "\r\n".join([*lines, "holdout: 1e-9", "upscale: no", "fps:", "learning_rate: 1e-4"]), encoding
    )

    def shapes(*flags):
        return [
            (b["frames"], b["width"]) for b in run_json(capsys, "plan", "--config", recipe, *flags)["buckets"]
        ]

    assert shapes() == [(1, 16), (1, 32), (9, 16), (9, 32)]
    assert shapes("--frames", "5", "--resolution=64", "--upscale") == [(1, 64), (5, 64)]


@pytest.mark.parametrize(
    ("arguments", "recipe", "message"),
    [
        (["plan", "DATA", "--resolutoin", "64"], "", "Did you mean '--resolution'?"),
        (["plan", "DATA", "--frames", "1,x"], "", "'x' is not a whole number"),
        (["plan", "DATA", "--frames", "1", "33"], "", "commas"),
        (["plan", "DATA", "--model", "wan2.1-t2v", "--frames", "32"], "", "Use 29 or 33"),
        (["plan", "DATA", "--model", "wan21-t2v"], "", "wan2.1-t2v"),
        (["plan", "DATA", "--batch-size", "0"], "", "at least 1, not 0"),
        (["encode", "DATA", "--model", "wan2.1-t2v"], "", "--cache is required"),
        (["encode", "DATA", *FLAGS, "--cache", "TMP", "--device", "gpu"], "", "no device 'gpu'"),
        (["scan"], "", "DATA is required"),
        (["scan", "no/such/folder"], "", "no/such/folder"),
        (["cache", "info", "DATA"], "", "no cache"),
        (["plan", "DATA"], "resolutoin: 64", "Did you mean 'resolution'?"),
        (["plan", "DATA"], "fps: 8\nfps: 16", "line 2: fps is set twice"),
        (["plan", "DATA"], "fps: fast", "fps: 'fast' is not a number"),
        (["plan", "DATA"], "fps:8", "space after the colon"),
        (["plan", "DATA"], "frames: [1, 33", "not valid YAML"),
        (["plan", "DATA"], "caption_prefix: caf\xe9", "Save it as UTF-8"),
    ],
)
def test_a_mistake_ends_in_a_short_message(data, tmp_path, capsys, arguments, recipe, message):
    (tmp_path / "recipe.yaml").write_text(recipe, "cp1252")
    arguments = [str({"DATA": data, "TMP": tmp_path / "cache"}.get(word, word)) for word in arguments]
    assert main([*arguments, "--config", str(tmp_path / "recipe.yaml")]) == 1
    printed = capsys.readouterr().err
    assert message in printed
    assert len(printed) < 700
