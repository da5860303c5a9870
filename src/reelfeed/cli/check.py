"""`reelfeed check`."""

import argparse

from reelfeed import families
from reelfeed.cli.printing import is_distributed, print_on_rank0, print_table
from reelfeed.devices import choose_device
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.settings import warn_of_no_effect

_CPU_PROCESSES = 4  # the fewest on which hybrid sharding differs from the other layouts
_MOST_PROCESSES = 64


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="M", help=f"The family whose tiny model trains. Default: {families.names()[0]}."
    )
    parser.add_argument(
        "--processes",
        type=int,
        metavar="N",
        help=f"How many to start, unless torchrun has. Default: one for each GPU, or {_CPU_PROCESSES} on the "
        "CPU.",
    )
    parser.add_argument("--device", help="cpu or cuda. Default: the GPUs, if there is one for each process.")


def run(args: argparse.Namespace) -> None:
    if args.processes is not None and not 2 <= args.processes <= _MOST_PROCESSES:
        raise SettingsError(f"--processes must be from 2 to {_MOST_PROCESSES}, not {args.processes}.")
    model = families.load("tiny:" + families.load(args.model or families.names()[0]).family)
    import torch

    from reelfeed.tools.check import TOLERANCE, check_here, check_in_new_processes

    if is_distributed():
        warn_of_no_effect(["processes"] * bool(args.processes), "because torchrun has started them")
        comparisons = check_here(model, choose_device(args.device))
    else:
        num_gpus = torch.accelerator.device_count()
        kind = choose_device(args.device or (None if num_gpus >= (args.processes or 2) else "cpu")).type
        if ":" in (args.device or ""):
            warn_of_no_effect(["device"], "beyond its kind, because each process takes a device of its own")
        num_processes = args.processes or (_CPU_PROCESSES if kind == "cpu" else max(2, num_gpus))
        if kind != "cpu" and num_processes > num_gpus:
            raise SettingsError(
                f"{num_processes} processes need a GPU each, and torch sees {num_gpus}. Use --device cpu."
            )
        print_on_rank0(f"Training {model.name} on {num_processes} {kind} processes, and on one.")
        comparisons = check_in_new_processes(model, kind, num_processes)

    print_table(
        ["layout", "method", "loss error", "gradient error", "result"],
        [
            (
                row.layout,
                row.method,
                f"{row.loss_error:.1e}",
                f"{row.gradient_error:.1e}",
                "ok" if row.is_equal else "FAILED",
            )
            for row in comparisons
        ],
    )
    if failed := dict.fromkeys(row.layout for row in comparisons if not row.is_equal):
        raise ReelfeedError(
            f"These layouts differ from one process by more than {TOLERANCE:g}: {', '.join(failed)}. "
            "Do not train with them on this installation; try another version of torch or of the driver."
        )
    print_on_rank0(f"Every layout matches one process to {TOLERANCE:g}.")
