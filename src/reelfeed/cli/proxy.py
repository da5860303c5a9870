"""`reelfeed proxy`."""

import argparse

import pyarrow as pa

from reelfeed.cli.flags import add_settings
from reelfeed.cli.printing import count_of, print_json, print_on_rank0, print_reasons
from reelfeed.errors import ReelfeedError
from reelfeed.tools.proxy import ProxySettings, write_proxies

_LEFTOVER = "It is in the output, but has no original. Delete it, or it may train."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="A folder or its URL, or a local list or table.")
    parser.add_argument("--output", metavar="DIR", required=True, help="A local folder outside DATA.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of text.")
    add_settings(parser, ProxySettings)


def run(args: argparse.Namespace) -> None:
    result = write_proxies(args.data, args.output, ProxySettings.pick(vars(args)))
    if args.json:
        print_json(result)
    else:
        print_on_rank0(
            f"Wrote {count_of(result['videos_written'], 'video')}, kept {result['videos_reused']:,} "
            f"from before, and mirrored {count_of(result['other_files'], 'other file')}."
        )
        print_reasons("Failed", pa.Table.from_pylist(result["failed"]))
        leftovers = [{"path": path, "reason": _LEFTOVER} for path in result["leftovers"]]
        print_reasons("Left over", pa.Table.from_pylist(leftovers))
        print_on_rank0(f"Use {result['dataset']} in place of {args.data}.")
    if not result["videos_written"] + result["videos_reused"]:
        raise ReelfeedError(f"No video of {args.data} could be read. Mend the files that are listed.")
