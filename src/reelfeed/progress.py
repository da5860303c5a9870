"""What users see on stderr: progress bars in a terminal, and reelfeed's own messages."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from reelfeed.errors import printable

# By logger: what other packages say on being imported, about parts of theirs that reelfeed never uses.
_IMPORT_WARNINGS = {
    "torchao": ("Failed to load", "Skipping import of cpp extensions"),
    "torchao.kernel.intmm": ("Detected no triton",),
    "torch.utils._pytree": ("is an Enum subclass",),
    "diffusers.quantizers.torchao.torchao_quantizer": ("Unable to import `torchao` Tensor objects",),
    "transformers.utils.import_utils": ("requires torchvision",),
}


def hide_import_warnings() -> None:
    for name, phrases in _IMPORT_WARNINGS.items():
        logging.getLogger(name).addFilter(functools.partial(_lacks, phrases))
    warnings.filterwarnings("ignore", "IProgress not found", module="tqdm")  # in a notebook without widgets


def keep_messages_printable() -> None:
    """For all of reelfeed's loggers and any handler. A filter would see only its own logger's records."""
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if str(record.name).partition(".")[0] == "reelfeed":
            record.msg, record.args = printable(record.getMessage()), ()
        return record

    logging.setLogRecordFactory(make_printable_record)


def _lacks(phrases: tuple[str, ...], record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in phrases)


@contextmanager
def showing_messages(is_first_rank: bool = True) -> Iterator[None]:
    """Prints what a long call says of its progress, unless the program has set up logging itself."""
    logger, handler = logging.getLogger("reelfeed"), logging.StreamHandler()
    if logger.level or logger.hasHandlers() or not is_first_rank:
        yield
        return
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar by a number of items."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield (lambda count: None) if bar.disable else functools.partial(bar.advance, task)
