"""Results on stdout, with users' text kept as text."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from reelfeed.errors import printable
from reelfeed.workers import find_rank

if TYPE_CHECKING:
    import pyarrow as pa

_OPTION = re.compile(r"`([a-z][a-z0-9_]*)(?:=([^`\n]+))?`")
_FILES_LISTED = 100
_NEVER_WRAP = 10_000

option_names: set[str] = set()
"""Those of the command that runs."""


def is_first_rank() -> bool:
    return find_rank()[0] == 0


def is_distributed() -> bool:
    return find_rank()[1] > 1


def as_flags(text: str, is_option: Callable[[str], bool] = option_names.__contains__) -> str:
    """Shows the options that a message names, such as `batch_size=2`, as the flags that users type."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1], (match[2] or "True").strip("'\"")
        if not is_option(name):
            return match[0]
        spelled = "--" + name.replace("_", "-")
        if re.fullmatch(r"[(\[].*[)\]]", value):
            value = ",".join(re.findall(r"[^\s,'\"]+", value[1:-1]))
        return spelled if value == "True" else f"{spelled} {'false' if value == 'False' else value}"

    return _OPTION.sub(flag, text)


def print_on_rank0(*lines: str) -> None:
    if is_first_rank():
        print("\n".join(map(printable, lines)), flush=True)


def print_json(result: Any) -> None:
    if is_first_rank():
        print(json.dumps(result))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(name, justify="right") for name in header)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    if is_first_rank():
        Console(width=_NEVER_WRAP, markup=False, emoji=False, highlight=False).print(table)


def print_reasons(title: str, files: "pa.Table") -> None:
    """Lists a table of `path` and `reason`, and of the times if it has clips."""
    if len(files) == 0:
        return
    print_on_rank0(f"{title} ({len(files):,}):")
    for file in files.slice(0, _FILES_LISTED).to_pylist():
        start, end = file.get("start_seconds"), file.get("end_seconds")
        times = "" if start is None else f", {start:.2f} to {end:.2f} s"
        print_on_rank0(f"  {file['path']}{times}: {as_flags(file['reason'])}")
    if len(files) > _FILES_LISTED:
        print_on_rank0(f"  and {len(files) - _FILES_LISTED:,} more; --json lists them all")


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_of(num_bytes: int) -> str:
    from rich.filesize import decimal

    return decimal(num_bytes)
