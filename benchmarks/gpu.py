"""Runs the GPU tests, `reelfeed check` and the GPU benchmarks, and writes one JSON file.

    python benchmarks/gpu.py [PART ...] [--output FILE] [--minutes LIMIT] [--list]

It needs the extra `train`, and no model: weights are random. If pytest is missing, pip fetches it into a
temporary folder. Each part has a process of its own, and by calculation takes under 8 minutes on an H100.
A part that fails or runs out of time is recorded, and the next one starts. A name such as `mixed` selects
all parts that start with `mixed/`.

Without a GPU the parts run on the tests' simulated one, at a small size. That tries the code, and no more.
"""

import argparse
import contextlib
import dataclasses
import datetime
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import gpu

# isort: split
import gpu_parts
import torch
from harness import Failure, Figures, Target, print_findings

from reelfeed.tools.sweep.running import describe_environment

FORMAT_VERSION = 1
LOG_TAIL_CHARACTERS = 6000
KINDS = {kind.__name__: kind for kind in (Failure, Figures, Target)}
REAL_NOTE = "Measured on a real GPU. The targets for speed are set for one H100."
SIMULATED_NOTE = (
    "No GPU was used. Tiny models ran on a simulated device, which computes on the CPU: these times are not "
    "a GPU's, and no target is judged."
)


def run_part(name, limit_seconds):
    """The part's entry in the file, and its findings. What it found before it stopped is kept."""
    # A simulated part forks from a server that has done the imports once. CUDA does not survive a fork.
    context = multiprocessing.get_context("forkserver" if gpu.is_simulated else "spawn")
    if gpu.is_simulated:
        context.set_forkserver_preload(gpu.ranks.PRELOADED)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder, start = Path(scratch), time.perf_counter()
        (folder / "log").touch()
        process = context.Process(target=work, args=(name, folder))
        process.start()
        try:
            process.join(limit_seconds)
            exit_code = process.exitcode
        finally:
            stop_with_children(process)
        stored = json.loads(saved.read_bytes()) if (saved := folder / "findings").exists() else []
        findings = [KINDS[kind](**fields) for kind, fields in stored]
        log = (folder / "log").read_text("utf-8", "replace")

    if exit_code is None:
        findings.append(Failure(f"It was stopped after {limit_seconds:g} seconds. Raise --minutes."))
    elif exit_code:
        findings.append(Failure(f"Its process ended with exit code {exit_code}."))
    errors = [finding.message for finding in findings if isinstance(finding, Failure)]
    entry = {
        "status": "out of time" if exit_code is None else "failed" if errors else "done",
        "seconds": time.perf_counter() - start,
        "figures": [dataclasses.asdict(finding) for finding in findings if isinstance(finding, Figures)],
        "targets": [dataclasses.asdict(finding) for finding in findings if isinstance(finding, Target)],
        "errors": errors,
        "log_tail": log[-LOG_TAIL_CHARACTERS:] if errors else "",
    }
    return entry, findings


def work(name, folder):
    """Runs in the part's process. Its output and its findings go to `folder`."""
    if hasattr(os, "setsid"):
        os.setsid()
    with open(folder / "log", "wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    gc.freeze()  # Collecting garbage between runs then passes over the imported libraries.
    findings = []
    for finding in gpu_parts.PARTS[name]():
        findings.append((type(finding).__name__, dataclasses.asdict(finding)))
        write(findings, folder / "findings")


def stop_with_children(process):
    """A rank or a compiler that outlived its part would hold the GPU during the next."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    elif process.is_alive():
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    process.kill()
    process.join()


def describe_machine():
    return describe_environment(None) | {
        "cuda": torch.version.cuda or torch.version.hip,
        "capability": list(torch.cuda.get_device_capability()),
        "gpu_bytes": torch.cuda.get_device_properties(0).total_memory,
    }


def write(report, path):
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1) + "\n", "utf-8")
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="Default: all.")
    parser.add_argument("--output", type=Path, default="gpu-results.json", help="Default: %(default)s.")
    parser.add_argument("--minutes", type=float, default=8, help="Time limit of each part. Default: 8.")
    parser.add_argument("--list", action="store_true", help="Print the names of the parts, and run none.")
    args = parser.parse_args()
    names = []
    for given in args.parts or gpu_parts.PARTS:
        matches = [name for name in gpu_parts.PARTS if given in (name, name.partition("/")[0])]
        names += matches or parser.error(f"{given} is no part. --list prints their names.")
    if args.list:
        return print(*names, sep="\n")
    if gpu.missing_reason:
        return gpu.missing_reason

    report = {
        "format_version": FORMAT_VERSION,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "is_simulated": gpu.is_simulated,
        "note": SIMULATED_NOTE if gpu.is_simulated else REAL_NOTE,
        "machine": describe_machine(),
        "parts": {name: {"status": "not run"} for name in names},
    }
    print(f"{report['machine']['hardware']}\n{report['note']}\n")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    write(report, args.output)
    for number, name in enumerate(report["parts"], 1):
        print(f"## {name}: part {number} of {len(report['parts'])}\n", flush=True)
        report["parts"][name], findings = run_part(name, 60 * args.minutes)
        write(report, args.output)
        print_findings(findings)
    print(f"The results are in {args.output}.")
    failed = [name for name, entry in report["parts"].items() if entry["errors"]]
    return (
        f"These parts failed, and the file has the end of their logs: {', '.join(failed)}." if failed else 0
    )


if __name__ == "__main__":
    sys.exit(main())
