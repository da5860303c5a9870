"""`train --dry-run` and `--fit` against what the simulated GPU counts, at each family's real width.

    python benchmarks/forecast.py [accuracy] [time] [host]

accuracy   every family under every memory flag, with 6 blocks of each kind
time       the seconds that `train --dry-run --fit 24` takes in a new process, at full depth
host       Wan 14B with --fit 16, through a step and a checkpoint
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import gpu

# isort: split
import psutil
import torch
from harness import Figures, Target, print_findings, print_machine

import reelfeed as rf
from reelfeed.devices import HostMemory
from reelfeed.training import checkpoints, launching
from reelfeed.training.forecast import forecaster
from support.gpu import library
from support.real_widths import LEAN, MEMORY_FLAGS, SHAPES, shallow


def accuracy():
    rows, errors = [], []
    # torchao would compile its step for every shape.
    all_flags = MEMORY_FLAGS | {"8-bit optimizer": {"optimizer": "adamw-8bit", "lora_rank": 128}}
    for family, shape in SHAPES.items():
        rows.append({"family": family})
        for name, options in all_flags.items():
            if options.get("pack") and not rf.families.load(family).can_pack:
                rows[-1][name] = None
                continue
            with tempfile.TemporaryDirectory() as output, shallow(family, 6), quiet():
                arguments = (f"synthetic:{shape}", f"random:{family}", output)
                expected = launching.dry_run(*arguments, **LEAN, **options)
                with (
                    gpu.card("h100", total_bytes=10**12),
                    gpu.shapes_only(),
                    gpu.counting() as counted,
                    torch.compiler.set_stance("force_eager"),
                ):
                    launching.train(*arguments, steps=2, **LEAN, **options)
            errors.append(100 * (expected.gpu_bytes / counted.peak_bytes - 1))
            rows[-1][name] = f"{errors[-1]:+.1f}"
        print(*rows[-1].values(), file=sys.stderr)
    yield Figures("The forecast, in percent above the counted peak", rows)
    yield Target("Lowest, %", min(errors), "-3", min(errors) >= -3)
    yield Target("Highest, %", max(errors), "10", max(errors) <= 10)


def seconds():
    rows = []
    for family, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as output:
            command = [sys.executable, "-m", "reelfeed", "train", f"synthetic:{shape}", f"--model={family}"]
            start = time.perf_counter()
            subprocess.run(
                [*command, f"--output={output}", "--dry-run", "--fit=24"], capture_output=True, check=True
            )
            rows.append({"family": family, "seconds": time.perf_counter() - start})
    yield Figures("A dry run with --fit 24, imports included", rows)
    slowest = max(row["seconds"] for row in rows)
    yield Target("Slowest, seconds", slowest, "under 20", slowest < 20)


def host():
    """Simulated pinned memory is counted and never touched, so it is added to the process's own."""
    own_bytes, is_done, save = [0], threading.Event(), checkpoints.CheckpointWriter.save

    def watch():
        while not is_done.wait(0.01):
            memory = psutil.Process().memory_info()
            own_bytes.append(memory.rss - memory.shared)

    def save_for_real(*args):
        library.state().is_shapes_only = False
        save(*args)

    watcher = threading.Thread(target=watch)
    with (
        tempfile.TemporaryDirectory() as output,
        mock.patch.object(forecaster, "host_memory", lambda: HostMemory(32 * 2**30, 32 * 2**30)),
        mock.patch.object(checkpoints.CheckpointWriter, "save", save_for_real),
        quiet(),
    ):
        arguments = ("synthetic:33x480x832", "random:wan2.2-t2v", output)  # Each expert is Wan 2.1 14B.
        options = {"experts": "low", "fit": 16, "steps": 2, "eval_samples": 0}
        expected = launching.dry_run(*arguments, **options)
        watcher.start()
        try:
            with gpu.shapes_only(), gpu.counting() as counted:
                launching.train(*arguments, **options)
        finally:
            is_done.set()
    device_gb, host_gb = counted.peak_bytes / 1e9, (counted.peak_pinned_bytes + max(own_bytes)) / 1e9
    row = {"chosen": " ".join(expected.flags), "pinned_gb": counted.peak_pinned_bytes / 1e9}
    row |= {"forecast_gpu_gb": expected.gpu_bytes / 1e9, "forecast_host_gb": expected.host_bytes / 1e9}
    yield Figures("Wan 14B LoRA, 33 frames of 832x480, --fit 16 on a machine of 32 GB", [row])
    yield Target("On the device, GB", device_gb, "under 14.5", device_gb < 14.5)
    yield Target("On the host, GB", host_gb, "under 16", host_gb < 16)


def quiet():
    return contextlib.redirect_stderr(io.StringIO())


def main():
    cases = {"host": host, "time": seconds, "accuracy": accuracy}  # The first needs a fresh process.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help="Default: all.")
    chosen = parser.parse_args().cases or cases
    if unknown := set(chosen) - set(cases):
        parser.error(f"{unknown.pop()} is no case.")
    if not gpu.is_simulated:
        sys.exit(gpu.missing_reason or "This needs the simulated GPU. On a real one, run benchmarks/gpu.py.")
    print_machine("torch", "diffusers")
    print_findings(finding for name, case in cases.items() if name in chosen for finding in case())


if __name__ == "__main__":
    main()
