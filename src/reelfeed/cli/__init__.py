"""The command line: flags and printing only."""

from reelfeed.cli.main import main

__all__ = ["main"]
