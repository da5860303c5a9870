"""What the benchmarks share: interleaved timing, and tables that can be pasted into the docs."""

import dataclasses
import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata


@dataclasses.dataclass(frozen=True)
class Figures:
    """A table of measurements. The name of each column carries its unit."""

    title: str
    rows: list[dict[str, str | float | None]]


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    measured: float
    must_reach: str
    is_met: bool | None  # None: not judged on this device
    aim: str = ""


@dataclasses.dataclass(frozen=True)
class Failure:
    """Something could not be measured, and the benchmark went on."""

    message: str


Finding = Figures | Target | Failure


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds of each contender. Every round runs all of them, in a new order."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            start = clock()
            contenders[name]()
            seconds[name].append(clock() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_findings(findings: Iterable[Finding]) -> None:
    """Prints figures and failures as they come, and then one table of the targets."""
    targets = []
    for finding in findings:
        if isinstance(finding, Figures):
            print(f"{finding.title}\n")
            header = [name.replace("_", " ") for name in finding.rows[0]]
            print_table(header, [map(_cell, row.values()) for row in finding.rows])
        elif isinstance(finding, Target):
            verdict = {True: "yes", False: "no", None: "needs a GPU"}[finding.is_met]
            targets.append([finding.name, _cell(finding.measured), finding.must_reach, finding.aim, verdict])
        else:
            print(f"Failed: {finding.message}\n", flush=True)
    if targets:
        print_table(["Target", "Measured", "Must reach", "Aim", "Met"], targets)


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"
    return "" if value is None else str(value)


def print_machine(*packages: str) -> None:
    versions = "".join(f", {name} {metadata.version(name)}" for name in packages)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}{versions}\n")
