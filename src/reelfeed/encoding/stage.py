"""A stage stores one field of a plan's samples. This module has the loop that every stage runs."""

import abc
import contextlib
import functools
import itertools
import json
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed.cache import Cache, Stored, leases
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.index import Index
from reelfeed.cache.joining import join
from reelfeed.cache.keys import Keys, distinct_keys, make_keys
from reelfeed.cache.manifest import Contents, Draft, find_equal, write_manifest
from reelfeed.cache.parts import Job, withdraw_all
from reelfeed.cache.writer import ShardWriter
from reelfeed.devices import choose_device
from reelfeed.encoding.aliases import take_over_keys
from reelfeed.encoding.files import file_identities
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.errors import StorageError
from reelfeed.families import Model, ModelSpec
from reelfeed.families.registry import is_full_size
from reelfeed.families.sharing import origin_of
from reelfeed.planning import ClipTable, Plan
from reelfeed.progress import progress_bar
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    import torch

Places = NDArray[np.intp]
Tensors = Mapping[str, "torch.Tensor | Stored"]
Results = Generator[tuple[int, Tensors | str], None, None]
"""Places, each with its tensors by name, or with the reason why it has none."""

_LIBRARIES, _MODEL_LIBRARIES = ("reelfeed", "torch", "av", "pillow"), ("diffusers", "transformers")


class OwnEncoder(NamedTuple):
    """A user's function of pixels, which takes the place of a model."""

    function: Callable[["torch.Tensor"], Mapping[str, "torch.Tensor"]]
    name: str
    """Its `identity`."""


@dataclass
class EncodeReport:
    """What one call of `encode` did. The counts cover all ranks."""

    latents_encoded: int = 0
    """Clips that were encoded and stored. Equal clips count once."""
    latents_reused: int = 0
    """Clips whose latents the cache had already."""
    texts_encoded: int = 0
    """Distinct captions that were encoded and stored."""
    texts_reused: int = 0
    """Distinct captions that the cache had already."""
    failed: list[dict[str, str]] = field(default_factory=list)
    """The `path` and `reason` of each file that is left out. The next call tries these again."""
    clips_per_second: float | None = None
    """The speed at which latents were encoded, or None if the VAE did not run."""
    stage_seconds: dict[str, float] = field(default_factory=dict)
    """How this rank spent its time on latents: waiting for `decode`, in the `vae`, and waiting to `write`."""
    missing_parts: list[int] = field(default_factory=list)
    """With `part`: the other parts that were not finished when this one was."""

    @property
    def limit(self) -> str | None:
        """The key of `stage_seconds` that took the most time, and so limits the speed."""
        return max(self.stage_seconds, key=self.stage_seconds.__getitem__, default=None)


class Session:
    """What the stages of one run share: the cache, the model, the ranks, and the count of what was done."""

    def __init__(
        self,
        folder: CacheFolder,
        encoder: Model | OwnEncoder,
        settings: EncodeSettings,
        ranks: Ranks,
        write_error: StorageError | None = None,
    ) -> None:
        """A cache that cannot be written serves if it is complete. Otherwise `write_error` is raised."""
        self.folder, self.encoder, self.settings, self.ranks = folder, encoder, settings, ranks
        self.spec: ModelSpec | None = encoder.spec if isinstance(encoder, Model) else None
        # What a user's function gives may be no feature but a number that must stay exact.
        self.keeps_dtypes = self.spec is None and "cache_dtype" not in settings.given
        self.report, self._write_error = EncodeReport(), write_error

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, location: str, encoder: Model | OwnEncoder, settings: EncodeSettings, ranks: Ranks
    ) -> Iterator["Session"]:
        folder, write_error = CacheFolder.create(location), None
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(leases.writing(folder))
            except StorageError as error:
                write_error = error
            if isinstance(encoder, Model):
                take_over_keys(encoder, folder, ranks)
            yield cls(folder, encoder, settings, ranks, write_error)

    @property
    def model(self) -> Model:
        assert isinstance(self.encoder, Model)
        return self.encoder

    def origin(self) -> dict[str, Any]:
        """What a manifest says of the encoder."""
        if isinstance(self.encoder, OwnEncoder):
            return {"encoder": self.encoder.name}
        return origin_of(self.encoder)

    @functools.cached_property
    def device(self) -> "torch.device":
        return choose_device(self.settings.device, needs_gpu=bool(self.spec) and is_full_size(self.model))

    def missing(self, keys: Keys) -> Places:
        """The first place of each distinct key that the cache lacks."""
        absent = np.empty(0, np.intp)
        # Only rank 0 looks, so that all ranks agree on what is missing even while another job writes.
        if self.ranks.rank == 0:
            index, (firsts, _) = Index(self.folder, keys), distinct_keys(keys)
            absent = firsts[index.find(keys[firsts])["offset"].is_null().to_numpy()]
            if not self._write_error:
                index.save()
        absent = np.frombuffer(self.ranks.from_first(absent.tobytes()), np.intp)
        if len(absent) and self._write_error:
            raise self._write_error
        return absent

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        return [json.loads(text) for text in self.ranks.gather(json.dumps(value).encode())]

    def writer(self, encoder_dtype: object) -> ShardWriter:
        libraries = _LIBRARIES + (_MODEL_LIBRARIES if self.spec else ())
        versions = {library: metadata.version(library) for library in libraries}
        precision = str(encoder_dtype).removeprefix("torch.")
        return ShardWriter(self.folder, {"model": self.encoder.name, "precision": precision, **versions})

    def to_stored(self, tensors: Tensors) -> dict[str, Stored] | None:
        """An entry in the cache's dtype, or None if it is not finite in that type."""
        import torch

        entry, dtype = {}, getattr(torch, self.settings.cache_dtype)
        for name, value in tensors.items():
            if not isinstance(value, Stored):
                value = value.to(dtype) if value.is_floating_point() and not self.keeps_dtypes else value
                if not value.isfinite().all():
                    return None
                value = Stored.of(value)
            entry[name] = value
        return entry

    def publish(self, contents: Contents) -> Cache:
        """Writes the manifest, once every rank's shards are in."""
        self.ranks.wait()
        if self.ranks.rank:
            name = ""
        elif not self._write_error:
            name = write_manifest(Index(self.folder, contents.all_keys()), contents)
            withdraw_all(self.folder)
        elif not (name := find_equal(self.folder, contents) or ""):
            raise self._write_error
        return Cache(self.folder.root, self.ranks.from_first(name.encode()).decode())

    def begin_part(self, job: Job, part: int) -> None:
        self.folder = CacheFolder(self.folder.root, job.writer(part))
        if self.ranks.rank == 0:
            job.announce()

    def publish_part(self, job: Job, part: int, contents: Contents) -> Cache | None:
        """Finishes a part. Each looks for the others afterwards, so at least one sees that it is the last."""
        self.ranks.wait()
        name = ""
        if self.ranks.rank == 0:
            job.announce()  # If this part is killed while it joins them, whoever opens the cache does.
            job.record(part, Draft(contents, Index(self.folder, contents.all_keys()).find))
            self.report.missing_parts = job.missing()
            if not self.report.missing_parts:
                name = join(job)
                job.withdraw()
        self.report.missing_parts, name = self.gather([self.report.missing_parts, name])[0]
        return Cache(self.folder.root, name) if name else None


class SampleField(abc.ABC):
    """Declares a field and reads it, for one plan in one run."""

    slot: ClassVar[str]
    """The field's name in a manifest. A batch has the names of its tensors instead."""
    per: ClassVar[Literal["media", "sample", "caption"]] = "sample"
    """What has an entry. In editing, a sample's is its first target's. With "media" its sources have one
    too, which only the fields that `EditingReader` joins into sequences can use."""
    on_grid: ClassVar[tuple[str, ...]] = ()
    """The tensors that are (C, T or 1, H, W) at the latents' size. Packing cuts them into patches."""
    not_finite: ClassVar[str] = "It gives values that are not finite. Check the file and `cache_dtype`."
    sees_picture: ClassVar[bool] = True
    """Whether its tensors may depend on which part of a frame is shown."""
    precision: object = "uint8"
    """The type in which `read` is computing, which shards record."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self.session, self._plan = session, plan
        self.table: ClipTable = plan.media_items()[0] if self.per == "media" else plan
        self.seconds: dict[str, float] = {}  # where `read` spent its time, if it keeps count

    @classmethod
    def applies_to(cls, plan: Plan) -> bool:
        return True

    @classmethod
    def count_values(cls, plan: Plan) -> int:
        """About how many numbers a cache holds of it, which `reelfeed plan` shows before any is stored."""
        return 0

    @abc.abstractmethod
    def keys(self) -> Keys:
        """A key for each entry, which covers all that its tensors depend on. Equal keys are stored once."""

    def columns(self) -> dict[str, NDArray[Any]]:
        """Numbers (N,) that a manifest keeps, since they are needed before any tensor is read."""
        return {}

    def share(self, missing: Places) -> Places:
        """This rank's part of the places that the cache lacks, in the order in which to read them."""
        ordered = missing[np.argsort(self.positions(missing), kind="stable")]
        return np.array_split(ordered, self.session.ranks.world_size)[self.session.ranks.rank]

    def offsets(self) -> NDArray[np.int64] | None:
        """(N + 1,): where each sample's places begin. None if each has exactly one."""
        if self.per == "caption":
            return np.append(0, np.cumsum(pc.list_value_length(self._plan.column("captions")).fill_null(0)))
        return self._plan.media_items()[1] if self.per == "media" else None

    def positions(self, places: Places) -> NDArray[np.int64]:
        """Numbers by which to order entries. All fields share them, so neighbours in one are so in all.

        Files of one bucket come together, for the VAE's batches, and within it in the plan's order.
        """
        plan, offsets = self._plan, self.offsets()
        samples = places if offsets is None else offsets[:-1].searchsorted(places, side="right") - 1
        rows = np.asarray(plan.clips.row)
        first_of_file = rows.searchsorted(rows[samples])
        return np.asarray(samples - plan.bucket_ids[first_of_file].astype(np.int64) * len(plan))

    @abc.abstractmethod
    def read(self, places: Places) -> Results:
        """A result for each place, in any order. It is not called if there is none, so load models here."""

    def file_keys(self, shared: dict[str, Any], *numbers: ArrayLike, column: str = "content_hash") -> Keys:
        """Keys from the settings that all clips share, each one's file, and whole numbers (N,) or (N, k).

        Where a clip's borders are cropped, its key also covers what is left.
        """
        rows = [file_identities(self.table.catalog.table, column)[self.table.clips.row]]
        if numbers:
            rows.append(np.column_stack(numbers).astype("<i8", order="C").view(np.uint8))
        shared = shared | {"dtype": self.session.settings.cache_dtype}
        keys = make_keys(shared, map(bytes, np.hstack(rows)))
        if self.sees_picture and self.table.is_cropped:
            ids = np.flatnonzero(self.table.has_borders(np.arange(len(keys))))
            sides = self.table.files(ids, "width", "height").columns
            crops = np.column_stack([self.table.boxes(ids), *sides]).astype("<i8", order="C").view(np.uint8)
            keys[ids] = make_keys({"entry": "cropped"}, map(bytes, np.hstack([keys[ids], crops])))
        return keys


class Stage(NamedTuple):
    """A field after its stage has run. All ranks have the same."""

    field: SampleField
    keys: Keys
    missing: Places
    """The first place of each key that the cache lacked."""
    failures: dict[bytes, str]
    """Why a key was not stored."""
    seconds: float
    """Of the slowest rank, if the field keeps count."""


def run_stage(field: SampleField) -> Stage:
    """Stores the entries that the cache lacks. All ranks call this, and share the work."""
    session, keys = field.session, field.keys()
    missing, failures = session.missing(keys), {}
    if len(missing) and len(own := field.share(missing)):
        with (
            _unwinding_on_sigterm(),
            progress_bar(f"Encoding {field.slot}", len(own)) as advance,
            contextlib.closing(field.read(own)) as results,
        ):
            # A shard records one precision, so a field that changes it midway begins another.
            for precision, run in itertools.groupby(results, lambda _: field.precision):
                with session.writer(precision) as writer:
                    for place, result in run:
                        entry = result if isinstance(result, str) else session.to_stored(result)
                        if isinstance(entry, dict):
                            writer.add(keys[place].tobytes(), entry)
                        else:
                            failures[keys[place].tobytes().hex()] = entry or field.not_finite
                        advance(1)
                if "write" in field.seconds:
                    field.seconds["write"] += writer.waited_seconds
    parts, seconds = zip(*session.gather([failures, sum(field.seconds.values())]), strict=True)
    gathered = {bytes.fromhex(key): reason for part in parts for key, reason in part.items()}
    return Stage(field, keys, missing, gathered, max(seconds))


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Lets the writer keep what it holds, and then ends the process as the signal would have."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # A scheduler and a launcher may each send it.
            raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
