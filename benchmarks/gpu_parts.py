"""The parts of benchmarks/gpu.py. Each is a function that yields its findings."""

import contextlib
import importlib.util
import io
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch
import torch.distributed as dist
import training
import vae
from device import ON_REAL_GPU
from harness import Failure, Figures
from torch.distributed.device_mesh import init_device_mesh

import reelfeed as rf
from reelfeed import cli
from reelfeed.tools import check as checking
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims

REPOSITORY = Path(__file__).parents[1]
# A sample of the mix takes 150 TFLOP on average: half a second at 300 TFLOP/s.
SPEED_SAMPLES, BALANCE_SAMPLES = (256, 768) if ON_REAL_GPU else (6, 24)


def tests(file):
    with tempfile.TemporaryDirectory() as scratch:
        results, environment = Path(scratch, "results.xml"), dict(os.environ)
        if not importlib.util.find_spec("pytest"):
            install = ["pip", "install", "--target", scratch, "-c", REPOSITORY / "constraints.txt", "pytest"]
            if subprocess.run([sys.executable, "-m", *install]).returncode:
                yield Failure("The tests need pytest, which pip could not fetch. Install it.")
                return
            environment["PYTHONPATH"] += os.pathsep + scratch
        command = ["pytest", file, "-q", "--tb=short", "-p", "no:cacheprovider", f"--junit-xml={results}"]
        exit_code = subprocess.run([sys.executable, "-m", *command], env=environment).returncode
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []

    counts = dict.fromkeys(["passed", "skipped", "failed"], 0)
    for case in cases:
        problems = [*case.iter("failure"), *case.iter("error")]
        counts["failed" if problems else "passed" if case.find("skipped") is None else "skipped"] += 1
        yield from (Failure(f"{case.get('name')}: {problem.get('message')}") for problem in problems)
    yield Figures(file.name, [counts])
    if exit_code and not counts["failed"]:
        yield Failure(f"pytest ended with exit code {exit_code}.")


def check():
    """With a single GPU, the command compares the layouts on the CPU."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        failed = cli.main(["check"])
    if lines := printed.getvalue().splitlines():
        yield Figures("`reelfeed check`", [{"output": line.rstrip()} for line in lines])
    if failed:
        yield Failure("`reelfeed check` failed.")


def check_one_gpu():
    """The steps of `reelfeed check` under FSDP2 and NCCL with one rank, which a single GPU can run."""
    model, device = rf.families.load("tiny:wan2.1-t2v"), torch.device("cuda", 0)
    dist.init_process_group(
        "nccl" if dist.is_nccl_available() else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    plain, sharded = ParallelDims(device), ParallelDims(device, shard_mesh=init_device_mesh("cuda", (1,)))
    rows = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for method in ("full", "lora"):
            options = Options.of(checking._OPTIONS | {"method": method})
            runs = [list(checking._train(model, options, layout)) for layout in (sharded, plain)]
            errors = torch.tensor([checking._errors(*pair) for pair in zip(*runs, strict=True)])
            rows.append(checking.Comparison("FSDP2", method, *errors.amax(0).tolist()))
    dist.destroy_process_group()
    yield Figures("One rank of FSDP2 against a plain run on the same GPU", [row._asdict() for row in rows])
    yield from (Failure(f"FSDP2 changes the {row.method} steps.") for row in rows if not row.is_equal)


# The longest come last, so that a run which is cut short has the most to show.
PARTS = {
    "check/one-gpu": check_one_gpu,
    "check/layouts": check,
    **{f"tests/{file.stem}": partial(tests, file) for file in sorted(REPOSITORY.glob("tests/gpu/test_*.py"))},
    "attention": training.attention,
    **{f"memory/{recipe}": partial(training.memory, recipe) for recipe in training.RECIPES},
    "vae": vae.measure,
    "clip": training.clip,
    "offload": partial(training.offload, rounds=2 if ON_REAL_GPU else 1),
    **{
        f"mixed/{name}": partial(training.mixed, SPEED_SAMPLES, [name], measures=["speed"])
        for name in training.BATCHINGS
    },
    **{
        f"balance/{name}": partial(training.mixed, BALANCE_SAMPLES, [name], measures=["balance"])
        for name in ("buckets", "packed")
    },
}
