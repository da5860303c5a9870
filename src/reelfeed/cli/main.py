"""Finds the command, runs it, and turns a user's mistake into a short message."""

import argparse
import errno
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import reelfeed
from reelfeed.cli import printing
from reelfeed.errors import TRAIN_EXTRA, ReelfeedError, printable

# Each is a module of this package with `add_flags(parser)` and `run(args)`, imported only when it is used.
_COMMANDS = {
    "demo": "Run every stage on a tiny model, offline.",
    "scan": "List every file of a dataset, and say whether it can be used.",
    "plan": "Show the samples that a dataset gives, before any GPU time is spent.",
    "caption": "Describe each planned clip that has no caption, in an edits table.",
    "encode": "Encode what the cache lacks of a dataset.",
    "train": "Encode what is missing and train, or resume.",
    "sample": "Generate images or videos.",
    "sweep": "Benchmark training over a grid of settings.",
    "check": "Compare every parallel layout with one process.",
    "cache": "Inspect, verify, clean, preview or import a cache.",
    "proxy": "Write small copies of videos that are quick to decode.",
    "download": "Fetch a model ahead of time.",
}
_INTERRUPTED = 130


def run_program() -> NoReturn:
    """What the command `reelfeed` runs. Unlike `main`, it ends the process."""
    from reelfeed.workers import groups

    groups.is_command = True
    groups.exit_program(main())


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = _choose_command(arguments[:1])
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of a file's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("reelfeed").setLevel(logging.INFO if printing.is_first_rank() else logging.WARNING)
    try:
        from reelfeed.cli.flags import Parser

        module = importlib.import_module(f"reelfeed.cli.{command}")
        parser = Parser(prog=f"reelfeed {command}", description=_COMMANDS[command])
        module.add_flags(parser)
        printing.option_names.clear()
        printing.option_names.update(action.dest for action in parser._actions if action.option_strings)
        module.run(parser.parse(arguments[1:]))
    except ReelfeedError as error:
        return _fail(str(error))
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_EXTRA:
            raise
        return _fail(f"This needs {error.name}. Install reelfeed with its extra `train`.")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, MemoryError) as error:
        if isinstance(error, MemoryError) or error.errno == errno.ENOMEM:
            return _fail("The machine is out of memory. Lower the batch, the resolution or the frames.")
        return _fail(f"{printable(str(error))}. Check the path, its permissions and the space on its disk.")
    except KeyboardInterrupt:
        _fail("Interrupted. Run the same command to go on.")
        return _INTERRUPTED
    return 0


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(printing.as_flags(record.message))


def _choose_command(first_argument: list[str]) -> str:
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="reelfeed",
        description="Turns a folder of footage into balanced, resumable training batches.",
        epilog=f"commands:\n{listing}\n\n`reelfeed COMMAND --help` lists the flags of each.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=reelfeed.__version__)
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of those below")
    return str(parser.parse_args(first_argument or ["--help"]).command)


def _fail(message: str) -> int:
    print(f"reelfeed: {printing.as_flags(message)}", file=sys.stderr)
    return 1
