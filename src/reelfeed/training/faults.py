"""What ends a run early: signals, and a loss or weights that are not finite."""

import contextlib
import json
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

import reelfeed as rf
from reelfeed.errors import ReelfeedError
from reelfeed.training.experts import TrainedDenoiser
from reelfeed.training.steps import BatchLoss
from reelfeed.workers import Ranks

_FILES_NAMED = 200


@contextlib.contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Yields the list of SIGTERMs and SIGINTs received. A second Ctrl-C does not wait."""
    received: list[int] = []

    def defer(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, defer))
        yield received


def require_finite_weights(step: int, experts: Sequence[TrainedDenoiser], ranks: Ranks) -> None:
    """A finite loss says nothing of the update that follows it. Collective."""
    weights = [weight.detach() for expert in experts for weight in expert.parameters.values()]
    own = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights]
    is_finite = torch.stack([weight.isfinite().all() for weight in own]).all()
    if any(ranks.gather(b"" if is_finite else b"no")):
        raise ReelfeedError(
            f"The weights after step {step} are not finite, so they are not saved; earlier checkpoints are "
            "intact. Lower `learning_rate` or `weight_decay`, and run again."
        )


def not_finite(
    what: str, step: int, losses: Sequence[BatchLoss], loader: rf.Loader, ranks: Ranks
) -> ReelfeedError:
    """Names the files that all ranks had in this step, those at fault first. Collective."""
    mine = [
        (not torch.isfinite(loss), row["path"], row["start_seconds"])
        for batch in losses
        for loss, row in zip(batch.per_sample.cpu(), loader.describe(batch.ids), strict=True)
        if row["path"] is not None
    ]
    samples = {
        tuple(sample) for part in ranks.gather(json.dumps(mine).encode()) for sample in json.loads(part)
    }
    lines = [
        f"  {path}{f' at {start:g} s' if start else ''}{': not finite' if is_bad else ''}"
        for is_bad, path, start in sorted(
            samples, key=lambda sample: (not sample[0], sample[1], sample[2] or 0)
        )
    ]
    if len(lines) > _FILES_NAMED:
        lines[_FILES_NAMED:] = [f"  and {len(lines) - _FILES_NAMED:,} more"]
    return ReelfeedError(
        f"The {what} of step {step} is not finite, so the run stops; its checkpoints are intact. If some of "
        "these files are at fault, remove them and resume with `new_data=True`. If all are, lower the "
        "learning rate. The step held:",
        *lines,
    )
