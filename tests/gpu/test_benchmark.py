"""benchmarks/gpu.py runs its GPU branches, at a small size."""

import json
import os
import subprocess
import sys

from support import gpu
from support.latents import REPOSITORY

pytestmark = gpu.simulated_only  # On a real GPU, it is the benchmark that runs the tests.


def benchmark(tmp_path, *arguments):
    """The exit code, and the file."""
    command = [sys.executable, REPOSITORY / "benchmarks" / "gpu.py", f"--output={tmp_path / 'out.json'}"]
    done = subprocess.run([*command, *arguments], env=os.environ | {"CUDA_VISIBLE_DEVICES": "0,1"})
    return done.returncode, json.loads((tmp_path / "out.json").read_text())


def test_each_kind_of_part_gives_figures_and_no_verdict(tmp_path):
    names = ["check/one-gpu", "tests/test_device_streams", "attention", "vae", "clip", "offload"]
    exit_code, report = benchmark(tmp_path, *names, "mixed/varlen", "balance/buckets", "memory/wan-14b-24gb")
    parts = report["parts"]
    assert exit_code == 0, [(part["errors"], part["log_tail"]) for part in parts.values()]
    assert (report["format_version"], report["is_simulated"]) == (1, True)
    assert "not a GPU's" in report["note"]
    assert all(part["status"] == "done" and part["figures"] for part in parts.values())
    assert {target["is_met"] for part in parts.values() for target in part["targets"]} == {None}

    def rows(name):
        return parts[name]["figures"][0]["rows"]

    assert rows("tests/test_device_streams")[0]["passed"] > 0
    assert all(row["varlen_attn_ms"] > 0 for row in rows("attention"))
    assert [row["trainer"] for row in rows("mixed/varlen")] == ["stock diffusers", "varlen"]
    assert min(rows("memory/wan-14b-24gb")[0][key] for key in ("forecast_gb", "peak_gb")) > 0
    assert any("idle" in target["name"] for target in parts["balance/buckets"]["targets"])


def test_after_a_part_has_failed_the_check_command_runs_and_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-flag")
    exit_code, report = benchmark(tmp_path, "tests/test_transfer", "check/layouts")
    failed, check = report["parts"].values()
    assert (exit_code, failed["status"]) == (1, "failed")
    assert "--no-such-flag" in failed["log_tail"]

    assert check["status"] == "done", check["log_tail"]
    lines = [row["output"] for row in check["figures"][0]["rows"]]
    assert "on 2 cuda processes" in lines[0]
    assert sum(line.endswith(" ok") for line in lines) == 8


def test_a_part_out_of_time_is_recorded_and_the_next_one_starts(tmp_path):
    exit_code, report = benchmark(tmp_path, "check", "--minutes=0")
    assert exit_code == 1
    assert [part["status"] for part in report["parts"].values()] == ["out of time"] * 2
    assert "Raise --minutes" in report["parts"]["check/layouts"]["errors"][0]
