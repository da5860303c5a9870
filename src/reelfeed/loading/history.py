"""What a run has been through, from which follows how often each sample has been seen.

A stage is a stretch of a run with one set of data and settings. Which samples it has handed over cannot be
listed in a small state, but its schedule can be made again from notes on its datasets. So a state lists its
stages, and loading it replays them, carrying each sample's count from one to the next by its key.

Earlier stages are forgotten once the cycles that they began are complete, or if the counts are few to list.
"""

import base64
import contextlib
import dataclasses
import functools
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reelfeed.cache import Cache
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.manifest import manifest_names
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.loading import state as states
from reelfeed.loading.mixing import Mix
from reelfeed.loading.notes import Note, match, name_of, pair_samples, reopen, whole_of, write_note
from reelfeed.loading.reader import Reader, Split
from reelfeed.loading.state import Position
from reelfeed.planning import BaseDataset
from reelfeed.planning.views import Selectable
from reelfeed.scheduling import Mixture, Runs, Schedule, ScheduleSettings, Storage
from reelfeed.scheduling.changes import Seen, Start, close_cycles, repeats_of, share_out_rest
from reelfeed.scheduling.schedule import open_stream

OpenReader = Callable[[Sequence[BaseDataset], ScheduleSettings], Reader]

_MOST_LISTED_SAMPLES, _MOST_LISTED_BYTES = 2**16, 1024
_MOST_HISTORY_BYTES = 2**26


class Stage(NamedTuple):
    """In JSON's types. Each list has an entry for each dataset."""

    settings: dict[str, Any]  # those of the schedule that are not the defaults
    buffer_bytes: int | None  # with `shuffle="shards"`
    notes: list[Note]
    visits_per_epoch: Sequence[int]
    bucket_costs: str
    # The rest is for a stage that follows another.
    start: Start | None = None
    left_at: Sequence[int] = ()  # the epoch and the step in it at which the other ended
    sources: Sequence[int | None] = ()  # each dataset's number in the other
    cycles_done: Sequence[int] = ()  # in the epoch of `start`, before it
    visits_done: int = 0  # likewise, of all datasets
    listed: Sequence[str | None] | None = None  # what was seen before it, if that is short

    def find_places(self, epoch: int) -> list[int]:
        """Where an epoch begins in each stream, counted from the end of its lead."""
        start = self.start or Start(0, 0, 0, self.visits_per_epoch, [0] * len(self.notes))
        places = start.find_places(epoch, self.visits_per_epoch)
        return [place - lead for place, lead in zip(places, start.leads, strict=True)]

    def needs_past(self, epoch: int) -> bool:
        return min(self.find_places(epoch)) < 0


class _Tally(NamedTuple):
    """How a stage ended."""

    notes: Sequence[Note] = ()
    datasets: Sequence[BaseDataset | None] = ()  # None where one is gone
    seen: Sequence[Seen] = ()  # in the whole of a view, so that a sample keeps its count while it is excluded
    is_midway: Sequence[bool] = ()  # through a cycle; known even of a dataset that is gone
    cycles_done: Sequence[int] = ()
    visits_done: int = 0


class History:
    """The stages of a loader, of which the last has its own data and `schedule`. It never changes."""

    def __init__(
        self, mix: Mix, split: Split, pack: bool, schedule: Schedule, stages: Sequence[Stage] = ()
    ) -> None:
        """`pack` is as it was given, since a reader may turn it on."""
        self.schedule, self._mix, self._split, self._pack, self._stages = schedule, mix, split, pack, stages
        self._texts: dict[bool, str] = {}

    def save(self, position: Position) -> str:
        """As text, and with only those stages that still matter."""
        if (needs_past := self._own.needs_past(position.epoch)) not in self._texts:
            stages = [*self._stages[:-1], self._own] if needs_past else [self._own._replace(listed=None)]
            self._texts[needs_past] = _pack(json.dumps(stages, separators=(",", ":")).encode())
        return self._texts[needs_past]

    def afresh(self, schedule: Schedule) -> "History":
        return History(self._mix, self._split, self._pack, schedule)

    def resumed(self, state: Mapping[str, Any], position: Position, open_reader: OpenReader) -> "History":
        """After the stages of a state, whose last has the same data and settings as this one."""
        stages = _read_stages(state, position)
        if stages[-1].start is None:
            raise states.damaged("version", state["version"])
        seen = _Replay(self._mix.datasets, self._split, open_reader).find_seen(stages)
        return self._following(stages, seen)

    def changed(
        self, state: Mapping[str, Any], position: Position, open_reader: OpenReader
    ) -> tuple["History", Position]:
        """With this data and these settings as a further stage, and the position at which that starts."""
        datasets, replay = self._mix.datasets, _Replay(self._mix.datasets, self._split, open_reader)
        left_at = position.epoch, position.step_in_epoch
        if "history" in state or state["version"] > 1:
            stages = _read_stages(state, position)
        else:
            stages = self._guess_stages(state, position, open_reader)
        tally = replay.tally(stages[-1], replay.find_seen(stages), *left_at) if stages else _Tally()
        sources = match(tally.datasets, datasets)
        for number, old in enumerate(tally.datasets):
            # Was it dropped while another was added, or is it that other? Only keys can tell.
            is_in_doubt = None in sources and number not in sources and not isinstance(old, Selectable)
            if is_in_doubt and tally.is_midway[number]:
                raise _lost(tally.notes[number], "none of the datasets is that, or has grown from it")
        seen, cycles_done = replay.carry(tally, sources, datasets)

        first = self._own._replace(left_at=left_at, sources=sources, listed=_list(seen))
        stages = stages if first.listed is None else []
        mixture, own_seen, visits_done = self.schedule.mixture, _of_views(datasets, seen), tally.visits_done
        has_whole_cycles = self._mix.weights is None and self._mix.samples_per_epoch is None

        def start_with(visits: Sequence[int]) -> "History":
            start = Start(position.step, position.epoch, position.step_in_epoch, visits, leads)
            stage = first._replace(start=start, cycles_done=cycles_done, visits_done=visits_done)
            history = self._following([*stages, stage], seen)
            history.schedule.epoch(position.epoch)
            return history

        rest, leads = share_out_rest(
            mixture, own_seen, cycles_done if has_whole_cycles else None, visits_done
        )
        if any(rest):
            with contextlib.suppress(SettingsError):  # Under `drop_last`, a rest that fills no step moves on.
                return start_with(rest), position
        position = Position(position.step, position.epoch + 1, 0, position.epoch_in_pass + 1)
        cycles_done, visits_done = [0] * len(datasets), 0
        visits = np.add(rest, mixture.visits_per_epoch).tolist()
        return start_with(visits), position

    @functools.cached_property
    def _own(self) -> Stage:
        schedule = self.schedule
        stage = _describe(
            self._mix.datasets, schedule, dataclasses.replace(schedule.settings, pack=self._pack)
        )
        for note, sizes in zip(stage.notes, self._mix.batch_sizes or (), strict=False):
            note["batch_sizes"] = sizes
        # The notes are made anew, since the data may have moved.
        return self._stages[-1]._replace(notes=stage.notes) if self._stages else stage

    def _following(self, stages: Sequence[Stage], seen: Sequence[Seen]) -> "History":
        plain, own_seen = self.schedule, _of_views(self._mix.datasets, seen)
        schedule = Schedule(plain.mixture, plain.settings, 1, plain.runs, stages[-1].start, own_seen)
        return History(self._mix, self._split, self._pack, schedule, stages)

    def _guess_stages(
        self, state: Mapping[str, Any], position: Position, open_reader: OpenReader
    ) -> list[Stage]:
        """For a state of a release that wrote no notes. Empty if every dataset is between two cycles."""
        if not (position.step_in_epoch or state.get("weights") or state.get("samples_per_epoch")):
            return []
        datasets = next(
            (each for each in self._guess_data() if states.name_data(each) == state["data"]), None
        )
        if datasets is None:
            count = int(state["data"].partition(" ")[0])
            raise _lost({"count": count}, "an earlier release saved no note of where that is")
        values = states.read_options(state, self._mix)
        settings = ScheduleSettings.pick(values)
        reader = open_reader(datasets, settings)
        mixture = Mixture(reader.workloads, values["weights"], values["repeats"], values["samples_per_epoch"])
        runs = None
        if settings.shuffle == "shards":
            runs = Runs(states.read_buffer_bytes(state), [each.describe_storage() for each in datasets])
        stage = _describe(datasets, Schedule(mixture, settings, 1, runs), settings)
        return [stage._replace(bucket_costs=state["bucket_costs"])]

    def _guess_data(self) -> Iterator[Sequence[BaseDataset]]:
        yield (wholes := list(map(whole_of, self._mix.datasets)))
        if len(wholes) == 1 and isinstance(cache := wholes[0], Cache):
            for name in reversed(manifest_names(CacheFolder.open(cache.location))):
                with contextlib.suppress(ReelfeedError):
                    yield [Cache(cache.location, name)]


class _Replay:
    def __init__(self, at_hand: Sequence[BaseDataset], split: Split, open_reader: OpenReader) -> None:
        self._at_hand, self._split, self._open_reader = at_hand, split, open_reader
        self._latest: list[BaseDataset] = []

    def find_seen(self, stages: Sequence[Stage]) -> list[Seen]:
        """At the start of the last stage."""
        seen = [_unlist(text) for text in stages[0].listed or [None] * len(stages[0].notes)]
        for stage, following in itertools.pairwise(stages):
            tally = self.tally(stage, seen, *following.left_at)
            seen, _ = self.carry(tally, following.sources, self._reopen(following))
        return seen

    def tally(self, stage: Stage, seen_before: Sequence[Seen], epoch: int, step_in_epoch: int) -> _Tally:
        datasets, start, places = self._reopen(stage), stage.start, stage.find_places(epoch)
        is_first = start is not None and epoch == start.epoch
        num_steps = step_in_epoch - (start.step_in_epoch if start and is_first else 0)
        cycles_done = list(stage.cycles_done) if is_first else [0] * len(datasets)
        visits_done, own_seen = stage.visits_done if is_first else 0, _of_views(datasets, seen_before)
        settings, runs = ScheduleSettings.from_options(stage.settings), None
        if stage.buffer_bytes:
            storages = [Storage(0) if each is None else each.describe_storage() for each in datasets]
            runs = Runs(stage.buffer_bytes, storages)

        # Whole epochs have taken a stretch of each stream, whatever the other datasets were.
        seen: list[Seen] = [None] * len(datasets)
        is_midway = [
            place < 0 or place % max(1, note["cycle_length"]) > 0
            for place, note in zip(places, stage.notes, strict=True)
        ]
        for number, (dataset, place) in enumerate(zip(datasets, places, strict=True)):
            if dataset is None or not (is_midway[number] or num_steps):
                continue
            workload, lead = dataset.workload(self._split), start.leads[number] if start else 0
            before = seen_before[number] if place < 0 else None
            counts = seen[number] = np.zeros(len(whole_of(dataset)), np.int32) + (
                0 if before is None else before
            )
            if count := lead + place if place < 0 else place % max(1, workload.cycle_length):
                stream = open_stream(workload, number, settings, runs, start, own_seen[number])
                for ids in stream.stretch(lead + place - count, count):
                    _count(counts, dataset, ids)
            self._close_cycles(dataset, counts)

        # What the steps of an epoch hold depends on all its datasets.
        if num_steps:
            schedule = self._rebuild(stage, datasets, settings, runs, own_seen)
            if num_steps >= schedule.epoch(epoch).num_steps:
                raise states.damaged("step_in_epoch", step_in_epoch)
            for visits in schedule.epoch(epoch).visits_before(num_steps):
                visits_done += len(visits)
                for number in np.unique(visits.dataset_ids).tolist():
                    _count(seen[number], datasets[number], visits.sample_ids[visits.dataset_ids == number])
            for number, (dataset, own) in enumerate(zip(datasets, seen, strict=True)):
                assert dataset is not None and own is not None
                cycles_done[number] += self._close_cycles(dataset, own)
                is_midway[number] = bool(own.any())
        seen = [own if is_midway[number] else None for number, own in enumerate(seen)]
        return _Tally(stage.notes, datasets, seen, is_midway, cycles_done, visits_done)

    def carry(
        self, tally: _Tally, sources: Sequence[int | None], datasets: Sequence[BaseDataset | None]
    ) -> tuple[list[Seen], list[int]]:
        """What has been seen of the next stage's datasets, and the cycles done in this epoch."""
        seen: list[Seen] = [None] * len(datasets)
        cycles_done = [0 if source is None else tally.cycles_done[source] for source in sources]
        for number, (dataset, source) in enumerate(zip(datasets, sources, strict=True)):
            if dataset is None or source is None or not tally.is_midway[source]:
                continue
            if (earlier := tally.datasets[source]) is None or (counts := tally.seen[source]) is None:
                raise _lost(tally.notes[source], "that is gone")
            old, new = whole_of(earlier), whole_of(dataset)
            if old.fingerprint != new.fingerprint:
                old_ids, new_ids = pair_samples(old, new)
                cycles, turns = np.divmod(counts[old_ids], np.maximum(1, self._repeats(old)[old_ids]))
                counts, due = np.zeros(len(new), np.int32), self._repeats(new)[new_ids]
                counts[new_ids] = cycles * due + np.minimum(turns, due)
            cycles_done[number] += self._close_cycles(dataset, counts)
            seen[number] = counts if counts.any() else None
        return seen, cycles_done

    def _reopen(self, stage: Stage) -> list[BaseDataset | None]:
        found = [reopen(note, [*self._at_hand, *self._latest]) for note in stage.notes]
        self._latest = [each for each in found if each is not None]
        return found

    def _rebuild(
        self,
        stage: Stage,
        datasets: Sequence[BaseDataset | None],
        settings: ScheduleSettings,
        runs: Runs | None,
        seen: Sequence[Seen],
    ) -> Schedule:
        for note, dataset in zip(stage.notes, datasets, strict=True):
            if dataset is None:
                raise _lost(note, "that is gone")
        reader = self._open_reader([each for each in datasets if each is not None], settings)
        workloads = [
            each.with_batch_sizes(note.get("batch_sizes"))
            for each, note in zip(reader.workloads, stage.notes, strict=True)
        ]
        mixture = Mixture(workloads, stage.visits_per_epoch, None, sum(stage.visits_per_epoch))
        if states.digest_costs(mixture) != stage.bucket_costs:
            raise _lost(stage.notes[0], "its samples now fall into other buckets")
        return Schedule(mixture, dataclasses.replace(settings, pack=reader.pack), 1, runs, stage.start, seen)

    def _repeats(self, whole: BaseDataset) -> Any:
        return repeats_of(BaseDataset.workload(whole, self._split))

    def _close_cycles(self, dataset: BaseDataset, counts: Any) -> int:
        used = slice(None) if dataset.parent_ids is None else dataset.parent_ids
        return close_cycles(counts, self._repeats(whole_of(dataset)), used)


def _describe(datasets: Sequence[BaseDataset], schedule: Schedule, settings: ScheduleSettings) -> Stage:
    mixture, runs, defaults = schedule.mixture, schedule.runs, dataclasses.asdict(ScheduleSettings())
    notes = [
        write_note(dataset, workload.cycle_length, runs and runs.storages[number])
        for number, (dataset, workload) in enumerate(zip(datasets, mixture.workloads, strict=True))
    ]
    unusual = {name: value for name, value in dataclasses.asdict(settings).items() if value != defaults[name]}
    return Stage(
        unusual, runs and runs.buffer_bytes, notes, mixture.visits_per_epoch, states.digest_costs(mixture)
    )


def _read_stages(state: Mapping[str, Any], position: Position) -> list[Stage]:
    try:
        stages = [Stage(*each) for each in json.loads(_unpack(state["history"]))]
        stages = [stage._replace(start=stage.start and Start(*stage.start)) for stage in stages]
        start = stages[-1].start
    except (LookupError, TypeError, ValueError, zlib.error):
        raise states.damaged("history", str(state.get("history"))[:20]) from None
    if start and (position.epoch, position.step_in_epoch) < (start.epoch, start.step_in_epoch):
        raise states.damaged("epoch", position.epoch)
    if len(stages) == 1 and stages[0].listed is None and stages[0].needs_past(position.epoch):
        raise states.damaged("epoch", position.epoch)
    return stages


def _lost(note: Note, cause: str) -> ReelfeedError:
    return ReelfeedError(
        f"The state's place cannot be kept: it lies in {name_of(note)}, and {cause}. To tell which samples "
        "have been seen, the loader needs the data as it was. Restore that manifest or plan, or keep the "
        "data in the mix with a weight of 0. An rf.Dataset may only grow at its end, under the same "
        "`version`. Otherwise give up the place: load no state and call set_epoch. Samples may then repeat."
    )


def _count(counts: Any, dataset: Any, sample_ids: Any) -> None:
    np.add.at(
        counts, sample_ids if dataset.parent_ids is None else dataset.parent_ids[sample_ids], np.int32(1)
    )


def _of_views(datasets: Sequence[BaseDataset | None], seen: Sequence[Seen]) -> list[Seen]:
    return [
        own if own is None or dataset is None or dataset.parent_ids is None else own[dataset.parent_ids]
        for dataset, own in zip(datasets, seen, strict=True)
    ]


def _list(seen: Sequence[Seen]) -> list[str | None] | None:
    """None if the list would be long."""
    if any(own is not None and (len(own) > _MOST_LISTED_SAMPLES or own.max() > 255) for own in seen):
        return None
    texts = [None if own is None else _pack(own.astype(np.uint8).tobytes()) for own in seen]
    return texts if sum(map(len, filter(None, texts))) <= _MOST_LISTED_BYTES else None


def _unlist(text: str | None) -> Seen:
    return None if text is None else np.frombuffer(_unpack(text), np.uint8).astype(np.int32)


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 9)).decode()


def _unpack(text: str) -> bytes:
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(base64.b64decode(text), _MOST_HISTORY_BYTES)
    if not unpacker.eof:
        raise ValueError("cut short")
    return data
