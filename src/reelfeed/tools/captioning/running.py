"""Captioning the clips of a plan that have no caption yet."""

import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.planning import Plan
from reelfeed.planning.clock import Ints
from reelfeed.planning.edits import borrows_caption
from reelfeed.progress import progress_bar
from reelfeed.tools.captioning.asking import Captioner, NoCaption, RequestFailed
from reelfeed.tools.captioning.settings import CaptionSettings
from reelfeed.tools.captioning.table import EditsWriter

if TYPE_CHECKING:
    from reelfeed.tools.captioning.frames import Shown

_MOST_FAILURES_IN_A_ROW = 10
_SAY_EVERY_SECONDS = 60

_log = logging.getLogger(__name__)

Outcome = tuple[int, str | Exception]
"""A clip's place, and its caption or what was raised instead."""


@dataclasses.dataclass
class Tally:
    """Of distinct clips: one that is planned at several sizes counts once."""

    num_clips: int
    num_kept: int
    """Those that had a caption already."""
    num_written: int = 0
    failed: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    stopped: str | None = None
    """Why the other clips were not tried."""


def caption_plan(
    plan: Plan, table: EditsWriter, settings: CaptionSettings, open_captioner: Callable[[], Captioner]
) -> Tally:
    """`open_captioner` is called only if there is something to do."""
    if plan.catalog.encoded:
        raise SettingsError(f"{plan.catalog.data} holds latents, which cannot be shown. Caption its footage.")
    clip_ids, num_clips = _without_captions(plan)
    tally = Tally(num_clips, num_clips - len(clip_ids))
    captioner = open_captioner() if len(clip_ids) else None
    table.prepare()
    if captioner is None:
        return tally
    from reelfeed.tools.captioning.frames import show_clips  # It imports torch.

    clips = plan.whereabouts(clip_ids)

    def describe(shown: "Shown") -> str:
        if shown.failure:
            raise NoCaption(shown.failure)
        start, end = (clips[name][shown.place].as_py() or 0 for name in ("start_seconds", "end_seconds"))
        return captioner.describe(shown.frames, end - start, settings.prompt)

    _log.info("Clips to describe with %s: %s.", captioner.name, f"{len(clip_ids):,}")
    stop, num_in_a_row, said_at = threading.Event(), 0, time.monotonic()
    with (
        contextlib.closing(show_clips(plan, clip_ids, settings.caption_frames)) as shown,
        progress_bar("Captioning", len(clip_ids)) as advance,
    ):
        for place, result in _as_finished(describe, shown, captioner.num_at_once, stop):
            clip = clips.slice(place, 1).to_pylist()[0]
            if isinstance(result, str):
                times = {"start": clip["start_seconds"], "end": clip["end_seconds"]}
                table.add({"path": clip["path"], "caption": result, **times}, place)
                tally.num_written, num_in_a_row = tally.num_written + 1, 0
            elif isinstance(result, NoCaption):
                tally.failed.append(clip | {"reason": str(result)})
                num_in_a_row += isinstance(result, RequestFailed)
                if num_in_a_row >= _MOST_FAILURES_IN_A_ROW:
                    tally.stopped = tally.stopped or f"{num_in_a_row} clips in a row failed. {result}"
            elif isinstance(result, ReelfeedError):
                tally.stopped = tally.stopped or str(result)
            else:
                raise result
            if tally.stopped:
                stop.set()
            advance(1)
            if time.monotonic() > said_at + _SAY_EVERY_SECONDS:
                _log.info("Described %d of %d; %d failed.", tally.num_written, len(clips), len(tally.failed))
                said_at = time.monotonic()
    table.sort()
    tally.failed.sort(key=lambda clip: (clip["path"], clip["start_seconds"] or 0))
    return tally


def _without_captions(plan: Plan) -> tuple[Ints, int]:
    """One sample for each distinct clip that has none of its own, and the number of all distinct clips."""
    keys = np.asarray(plan.sample_keys)
    distinct, firsts = np.unique(keys, return_index=True)
    is_bare = ~np.isin(distinct, keys[plan.column("has_caption").to_numpy() & ~borrows_caption(plan)])
    return np.sort(firsts[is_bare]), len(distinct)


def _as_finished(
    describe: Callable[["Shown"], str], clips: Iterator["Shown"], num_at_once: int, stop: threading.Event
) -> Generator[Outcome, None, None]:
    """No result waits for a slower one. After `stop`, only those that are under way still come."""
    finished, num_running = queue.SimpleQueue[Outcome](), 0

    def work(shown: "Shown") -> None:
        try:
            finished.put((shown.place, describe(shown)))
        except Exception as error:
            finished.put((shown.place, error))

    for shown in clips:
        num_running += 1
        if num_at_once == 1:  # torch keeps the current device by thread.
            work(shown)
        else:  # An executor's threads would make Ctrl-C wait for the server.
            threading.Thread(target=work, args=(shown,), daemon=True).start()
        while num_running == num_at_once or not finished.empty():
            yield finished.get()
            num_running -= 1
        if stop.is_set():
            break
    yield from (finished.get() for _ in range(num_running))
