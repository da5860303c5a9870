"""All the datasets of a run, as one mix and one reference."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import reelfeed as rf
from reelfeed import storage
from reelfeed.api import several
from reelfeed.api.outlook import BaseDataset, is_cache
from reelfeed.api.several import Entry, Mix
from reelfeed.datasets.settings import ScanSettings
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.planning.defaults import resolve_settings
from reelfeed.planning.settings import PlanSettings
from reelfeed.settings import warn_of_unused
from reelfeed.training.data import DataRef, DataSource
from reelfeed.training.options import Options
from reelfeed.training.shapes import kind_of_data

_Found = tuple[BaseDataset, DataRef]
_REMEDY = "Undo that change, add `new_data=True` to go on with it, or choose another output folder."
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSources:
    """Its calls are collective.

    The reference to one dataset is that of its `DataSource`, and that to several lists theirs as `datasets`.
    Each may also have its `entry` in a recipe, its `folder` in the cache, and its TOML file's `batch_sizes`,
    which are null if the user overruled them.
    """

    entries: Sequence[Entry]
    cache: str | None
    output: Path
    model: Model
    options: Options
    asked: Mapping[str, Any]
    on_plan: Callable[[rf.Plan], None]

    def protect_data(self) -> None:
        for entry in self.entries:
            self._source(entry, {}).protect_data()
            if self.cache and len(self.entries) > 1:
                storage.refuse_inside(self.cache, entry.data, "cache")

    @property
    def facts(self) -> dict[str, bool]:
        """An option has an effect if it has one on any dataset."""
        kinds = list(map(_kind_of, self.entries))
        return {name: (all if name == "is_synthetic" else any)(k[name] for k in kinds) for name in kinds[0]}

    def find(self, earlier: Mapping[str, Any]) -> tuple[Mix, DataRef]:
        """The data as it is now. Each dataset goes on with the cache that it had in the `earlier` one."""
        befores = self._match(_parts_of(earlier))
        is_alone = len(self.entries) == 1 and "datasets" not in earlier
        known = [each.get("folder", "") if each or is_alone else None for each in befores]
        folders = several.name_folders(self.entries, known)
        several.warn_of_overruled(self.entries, self.asked)

        def check(number: int) -> None:  # A mistake in the last should not wait for the scan of the first.
            entry = self.entries[number]
            if entry.options and _kind_of(entry)["is_footage"]:
                resolve_settings(self._source(entry, {}).options.plan, {}, self.model.spec)

        def find(number: int) -> _Found:
            entry, before = self.entries[number], befores[number]
            notes: DataRef = {"entry": entry.to_remember(), "folder": folders[number]}
            source = self._source(entry, notes)
            dataset, ref = source.find(before)
            if entry.options or len(self.entries) > 1:
                warn_of_unused([source.options.scan, source.options.plan], _kind_of(entry))
            if self._sizes_batches or before.get("batch_sizes", ...) is None:
                if isinstance(dataset, rf.Plan) and any("batch_size" in g for g in dataset.catalog.groups):
                    ref["batch_sizes"] = None
            elif "batch_size" not in entry.options:
                notes["batch_sizes"] = several.config_batch_sizes(dataset, self.options.schedule.pack)
            return dataset, ref | {name: value for name, value in notes.items() if value}

        several.for_each(self.entries, self._shared, check)
        mix, ref = self._joined(several.for_each(self.entries, self._shared, find))
        for entry, dataset in zip(self.entries, mix.datasets, strict=True):
            # The loader refuses it too, but only after all is encoded.
            if mix.is_editing and isinstance(dataset, rf.Plan) and dataset.settings.short == "pad":
                raise SettingsError(
                    f"{entry.data} has `short='pad'`, and padded clips do not mix with samples that have "
                    "sources. Leave that out."
                )
        for line in several.describe_shares(mix) if mix.names else ():
            _log.info("%s", line)
        return mix, ref

    def reopen(self, earlier: Mapping[str, Any]) -> tuple[Mix, DataRef]:
        """The samples of a checkpoint, or for a damaged cache the plan from which `encode` repairs it."""
        refs = _parts_of(earlier)
        if len(refs) != len(self.entries):
            now = ", ".join(entry.data for entry in self.entries)
            raise SettingsError(
                f"This run cannot resume: its data was {earlier['source']} and is now {now}. {_REMEDY}"
            )
        for entry, ref in zip(self.entries, refs, strict=True):
            was, own = ref.get("entry", {}), entry.to_remember()
            changes = [
                f"{name} was {was.get(name, 'not set')} and is now {own.get(name, 'not set')}"
                for name in was | own
                if was.get(name) != own.get(name)
            ]
            if self._sizes_batches and ref.get("batch_sizes"):
                changes.append("the batch size was its file's own")
            if changes:
                raise SettingsError(
                    f"This run cannot resume: for {entry.data}, {'; '.join(changes)}. {_REMEDY}"
                )

        def reopen(number: int) -> _Found:
            return self._source(self.entries[number], refs[number]).reopen(refs[number])

        return self._joined(several.for_each(self.entries, self._shared, reopen))

    def encode(self, mix: Mix, ref: DataRef, is_new: bool) -> tuple[Mix, DataRef]:
        """Encodes what the caches lack. Unless the data `is_new`, that is only what is damaged."""
        refs = _parts_of(ref)

        def encode(number: int) -> _Found:
            dataset, own = mix.datasets[number], refs[number]
            if not (is_new or (isinstance(dataset, rf.Plan) and "manifest" in own)):
                return dataset, own
            encoded, own = self._source(self.entries[number], own).encode(dataset, own)
            if is_new and own.get("batch_sizes"):
                own = own | {"batch_sizes": several.carry_batch_sizes(own["batch_sizes"], dataset, encoded)}
            return encoded, own

        return self._joined(several.for_each(self.entries, self._shared, encode))

    @property
    def _shared(self) -> dict[str, Any]:
        return self.options.scan.given | self.options.plan.given

    @property
    def _sizes_batches(self) -> bool:
        """Whether the user's size wins over that of a TOML file. A checkpoint's 1 may be a mere default."""
        return bool(self.asked.get("batch_size")) or self.options.schedule.batch_size != 1

    def _source(self, entry: Entry, ref: Mapping[str, Any]) -> DataSource:
        own, folder = entry.over(self._shared), [ref["folder"]] if ref.get("folder") else []
        is_encoded = len(self.entries) > 1 and not _kind_of(entry)["is_footage"]
        uses_cache = self.cache and not (is_encoded and self.facts["is_footage"])
        return DataSource(
            data=entry.data,
            cache=storage.join(self.cache, *folder) if self.cache and uses_cache else None,
            default_cache=self.output.joinpath("cache", *folder),
            output=self.output,
            model=self.model,
            options=dataclasses.replace(
                self.options, scan=ScanSettings.pick(own), plan=PlanSettings.pick(own)
            ),
            on_plan=self.on_plan,
        )

    def _match(self, refs: Sequence[DataRef]) -> list[DataRef]:
        """For each dataset, its earlier reference or an empty one. One folder may be listed several times."""
        if len(refs) == len(self.entries) == 1:
            return list(refs)
        free, found = list(refs), [DataRef() for _ in self.entries]
        for is_strict in (True, False):
            for number, entry in enumerate(self.entries):
                for ref in () if found[number] else free:
                    is_alike = not is_strict or ref.get("entry", {}) == entry.to_remember()
                    if is_alike and ref["source"] in (entry.data, storage.absolute(entry.data)):
                        found[number] = free.pop(free.index(ref))
                        break
        return found

    def _joined(self, found: Sequence[_Found]) -> tuple[Mix, DataRef]:
        datasets, refs = [dataset for dataset, _ in found], [ref for _, ref in found]
        sizes = [
            # A plan that only repairs a cache may have other samples than that.
            several.config_batch_sizes(dataset, is_packed=False)
            if isinstance(dataset, rf.Plan) and "manifest" in ref and ref.get("batch_sizes")
            else ref.get("batch_sizes")
            for dataset, ref in found
        ]
        mix = several.mix_of(self.entries, datasets, sizes)
        if len(refs) == 1:
            return mix, refs[0]
        decisive = [(ref["fingerprint"], ref.get("entry"), ref.get("batch_sizes")) for ref in refs]
        growing = [ref.get("cache") for dataset, ref in found if isinstance(dataset, rf.Plan)]
        return mix, {
            "source": ", ".join(ref["source"] for ref in refs),
            "fingerprint": storage.checksum([json.dumps(decisive, sort_keys=True).encode()]),
            "cache": next(iter(growing), None),  # for the checks before encoding
            "datasets": refs,
        }


def _parts_of(ref: Mapping[str, Any]) -> list[DataRef]:
    return list(ref.get("datasets") or [{**ref}] * bool(ref))


def _kind_of(entry: Entry) -> dict[str, bool]:
    return kind_of_data(entry.data, is_cache(storage.absolute(entry.data)))
