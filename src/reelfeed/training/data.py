"""From DATA to samples, and from a checkpoint back to the very samples that it was trained on."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import reelfeed as rf
from reelfeed import storage
from reelfeed.api.encode import warn_of_long_captions
from reelfeed.api.outlook import BaseDataset, find_twin, is_cache
from reelfeed.api.plan import warn_of_stills
from reelfeed.api.saved import is_saved_plan, open_as_data
from reelfeed.editing.checks import require_trainable
from reelfeed.encoding.settings import CACHE
from reelfeed.errors import DamagedError, ReelfeedError, SettingsError, StorageError
from reelfeed.families import Model
from reelfeed.families.sharing import has_vae_of, other_release
from reelfeed.settings import warn_of_no_effect
from reelfeed.tables import parquet_bytes, read_parquet
from reelfeed.training.options import Options
from reelfeed.training.shapes import SYNTHETIC_PREFIX, synthetic_shapes
from reelfeed.workers import Ranks

DataRef = dict[str, Any]
"""`source` is DATA and `fingerprint` its samples', or its plan's. With a cache, it also has
`cache`, `manifest` and, from version 2, `manifest_fingerprint`."""

_MUST_MATCH = (
    "latent_channels",
    "space_ratio",
    "frames",
    "patch",
    "text_shapes",
    "condition_shapes",
    "audio",
)
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSource:
    """Its calls are collective."""

    data: str
    cache: str | None
    default_cache: Path
    output: Path
    model: Model
    options: Options
    on_plan: Callable[[rf.Plan], None]

    def protect_data(self) -> None:
        if not self._is_synthetic:
            storage.refuse_inside(str(self.output), self.data, "output")

    def find(self, earlier: Mapping[str, Any]) -> tuple[BaseDataset, DataRef]:
        """The data as it is now: a plan, if it is footage. Its cache is by default the `earlier` one."""
        ref: DataRef = {"source": self._source}
        if self._is_synthetic or is_cache(self._source):
            if self.options.train.from_pixels or self.cache:
                unusable = "from_pixels" if self.options.train.from_pixels else "cache"
                raise SettingsError(
                    f"{self.data} is encoded already, so `{unusable}` cannot apply. Leave it out."
                )
            dataset = self._synthetic() if self._is_synthetic else self._narrowed(self._open_cache(self.data))
        else:
            with self._blaming_other_data(earlier):
                dataset = plan = self._plan()
            self.on_plan(plan)
            if self.options.train.from_pixels:
                warn_of_no_effect(["cache"] * bool(self.cache), CACHE.otherwise)
            else:
                was_data = earlier.get("cache") == earlier.get("source")  # DATA is never written to.
                location = self.cache or (None if was_data else earlier.get("cache")) or self.default_cache
                ref["cache"] = storage.absolute(location)
        if not isinstance(dataset, rf.Plan):
            warn_of_stills(dataset, self.model)
        require_trainable(dataset, self.model)
        return dataset, ref | {"fingerprint": dataset.fingerprint}

    def encode(self, dataset: BaseDataset, ref: DataRef) -> tuple[BaseDataset, DataRef]:
        """Encodes what the cache lacks of what `find` gave, and refers to the result."""
        if isinstance(dataset, rf.Cache):
            self._compare_vaes(dataset)
        elif isinstance(dataset, rf.Plan) and self.options.train.from_pixels:
            warn_of_long_captions(self.model, dataset, Ranks.join(distributed=True))
            if dataset.location is None:  # A saved plan gains no files.
                paths = parquet_bytes(dataset.catalog.table.select(["path"]))
                storage.write_bytes(self._paths_file(dataset.fingerprint), [paths])
        elif isinstance(dataset, rf.Plan):
            encoded = rf.encode(dataset, ref["cache"], distributed=True, **self.options.encode.given)
            if "manifest" in ref:
                dataset = self._repaired(encoded, ref, is_same_plan=dataset.fingerprint == ref["fingerprint"])
            else:
                dataset = self._cache(encoded.location, encoded.name)
        if isinstance(dataset, rf.Cache):
            # The default cache moves with its run.
            is_default = dataset.location == str(self.default_cache)
            ref = ref | {"cache": None if is_default else dataset.location, "manifest": dataset.name}
            ref["manifest_fingerprint"] = (dataset.parent or dataset).fingerprint
        return dataset, ref

    def _repaired(self, encoded: rf.Cache, ref: DataRef, is_same_plan: bool) -> rf.Cache:
        """The run's own samples, now that DATA has been encoded again."""
        with contextlib.suppress(DamagedError):
            if not (cache := self._own_cache(encoded.location, ref)).needs_repair:
                return cache
        if is_same_plan:
            return self._cache(encoded.location, encoded.name)
        raise DamagedError(
            f"The cache {encoded.location} cannot be repaired for this run, because files of {self.data} "
            "have changed since it began. Restore them, or add `new_data=True` to go on with the data as it "
            "is now."
        )

    def _own_cache(self, location: str, ref: DataRef) -> rf.Cache:
        """The run's manifest, or if that is damaged or dropped, another with the same samples."""
        try:
            return self._cache(location, ref["manifest"])
        except (DamagedError, SettingsError):
            if not (twin := find_twin(location, ref.get("manifest_fingerprint") or ref["fingerprint"])):
                raise
        ref["manifest"] = twin
        return self._cache(location, twin)

    def reopen(self, ref: Mapping[str, Any]) -> tuple[BaseDataset, DataRef]:
        """The samples of a checkpoint. DATA is read only if they need it, or if it is another than before.

        If their cache is damaged, this gives the plan from which `encode` repairs it.
        """
        ref = {**ref}
        if "manifest" in ref:
            return self._reopen_cache(ref), ref
        dataset: BaseDataset
        if self._is_synthetic:
            dataset = self._synthetic()
        elif self.options.train.from_pixels:
            with self._blaming_other_data(ref):
                dataset = self._plan(ref["fingerprint"])
        else:
            raise self._other_data(ref)
        if dataset.fingerprint != ref["fingerprint"]:
            raise self._other_data(ref)
        return dataset, ref

    def _reopen_cache(self, ref: DataRef) -> rf.Cache | rf.Plan:
        if self.cache:
            ref["cache"] = storage.absolute(self.cache)
        if self._source != ref["source"]:  # Moved, or another dataset by mistake?
            if self._is_synthetic:
                raise self._other_data(ref)
            if is_cache(self._source):
                ref["cache"] = self._source
            elif self._is_there:
                with self._blaming_other_data(ref):
                    fingerprint = self._plan().fingerprint
                if fingerprint != ref["fingerprint"]:
                    raise self._other_data(ref)
        location = ref["cache"] or str(self.default_cache)

        def can_encode() -> bool:
            return self._source != location and not is_cache(self._source) and self._is_there

        try:
            cache = self._own_cache(location, ref)
        except ReelfeedError as error:
            if not (isinstance(error, DamagedError) and can_encode()):
                raise ReelfeedError(
                    f"This run cannot resume without its manifest {ref['manifest']}. {error} If the cache "
                    "has moved, name it with `cache`. To go on with the data as it is now, add "
                    "`new_data=True`."
                ) from error
            cache = None
        if cache is None or (cache.needs_repair and can_encode()):
            _log.info("The cache %s is damaged, so that part is encoded again.", location)
            ref["cache"] = location
            return self._plan()
        _log.info(
            "The samples are those of manifest %s. `new_data=True` takes up changes to the data.", cache.name
        )
        return self._narrowed(cache) if is_cache(self._source) else cache

    def _narrowed(self, cache: rf.Cache) -> rf.Cache:
        return cache.narrowed(self.options.scan.where, self.options.scan.exclude)

    @property
    def _is_synthetic(self) -> bool:
        return self.data.startswith(SYNTHETIC_PREFIX)

    @property
    def _is_there(self) -> bool:
        """Only a scan can tell which tars of a pattern are."""
        return storage.is_pattern(self.data) or storage.exists(self._source)

    @property
    def _source(self) -> str:
        return self.data if self._is_synthetic else storage.absolute(self.data)

    def _plan(self, fingerprint: str | None = None) -> rf.Plan:
        """With the `fingerprint` of an earlier plan, files that were added since are left out."""
        if is_saved_plan(self.data):
            saved = open_as_data(self.data, self.model, self.options.scan.given | self.options.plan.given)
            storage.refuse_inside(str(self.output), saved.catalog.data, "output")
            return saved
        catalog = rf.scan(self.data, distributed=True, **self.options.scan.given)
        if fingerprint:
            # The fingerprint is what counts. This list only helps to reach it, so it may be lost.
            with contextlib.suppress(OSError, ValueError, KeyError, pa.ArrowException):
                paths = read_parquet(self._paths_file(fingerprint))["path"]
                if len(known := catalog.table.filter(pc.is_in(catalog.table["path"], paths))):
                    catalog = dataclasses.replace(catalog, table=known)
        plan = rf.plan(catalog, self.model.name, distributed=True, **self.options.plan.given)
        plan.model = self.model  # Its encoders then come from the same commit as the denoiser.
        return plan

    def _synthetic(self) -> BaseDataset:
        count, plan_options = self.options.train.synthetic_samples, self.options.plan.given
        return rf.synthetic.latents(
            synthetic_shapes(self.data, count, plan_options, self.model.spec), self.model.name
        )

    def _cache(self, location: str | Path, name: str | None = None) -> rf.Cache:
        launch = self.options.launch
        return rf.Cache(
            location,
            name,
            # For a local cache, the checks before the run have warned of it.
            local_copy=launch.local_copy if storage.is_remote(str(location)) else None,
            local_copy_bytes=launch.local_copy_bytes,
            checksums=launch.checksums,
        )

    def _open_cache(self, location: str) -> rf.Cache:
        ranks, name = Ranks.join(distributed=True), None
        if self.options.train.partial:  # One rank looks, as a part may finish at any moment.
            found = "" if ranks.rank else rf.Cache(location, partial=True, checksums=False).name
            name = ranks.from_first(found.encode()).decode()
        cache = self._cache(location, name)
        if cache.spec is None:
            raise SettingsError(
                f"The cache {location} holds the outputs of your encoder {cache.provenance['encoder']!r}, "
                f"which only a `Loader` reads. To train {self.model.name}, encode the data for that model."
            )
        for name in _MUST_MATCH:
            stored, needed = getattr(cache.spec, name), getattr(self.model.spec, name)
            if stored != needed:
                raise SettingsError(
                    f"The cache {location} was encoded for {cache.spec.family} with {name} {stored}, and "
                    f"{self.model.name} needs {needed}. Encode the data for this model."
                )
        if releases := other_release(self.model, cache.provenance):
            raise SettingsError(
                f"The cache {location} was encoded for {releases[0]}, and {self.model.name} is "
                f"{releases[1]}. Encode the data for this model."
            )
        return cache

    def _compare_vaes(self, cache: rf.Cache) -> None:
        """Only a warning: one VAE saved in two precisions has two identities."""
        stored_vae = (
            None if self.model.name.startswith("random:") else cache.provenance.get("latent_identity")
        )
        if stored_vae and not has_vae_of(self.model, cache.provenance):
            _log.warning(
                "Warning: %s was encoded by %s, whose VAE is not that of %s. Unless the two give the same "
                "latents, encode the data for this model.",
                cache.location,
                cache.provenance["model"],
                self.model.name,
            )

    def _paths_file(self, fingerprint: str) -> str:
        """Without a manifest, this list of files is what tells those added later apart."""
        return str(self.output / "plans" / f"{fingerprint}.parquet")

    @contextlib.contextmanager
    def _blaming_other_data(self, ref: Mapping[str, Any]) -> Iterator[None]:
        """Options that the run remembers may not suit other DATA, and the user has not typed them."""
        try:
            yield
        except ReelfeedError as error:
            if ref.get("source", self._source) == self._source or isinstance(error, StorageError):
                raise
            if not self._is_there:
                raise
            if not self.options.launch.new_data:
                raise self._other_data({**ref}) from error
            if not (kept := self.options.scan.given | self.options.plan.given):
                raise
            listing = ", ".join(f"`{name}={value!r}`" for name, value in kept.items())
            raise SettingsError(
                f"{self.data} differs from the run's data, {ref['source']}, but is read with the run's "
                f"options: {listing}. Give others, or take back a filter or a column with an empty text.",
                *str(error).split("\n"),
            ) from error

    def _other_data(self, ref: DataRef) -> SettingsError:
        return SettingsError(
            f"This run cannot resume: {self.data} gives other samples than it was trained on, from "
            f"{ref['source']}. Give it those, add `new_data=True` to go on with these, or choose another "
            "output folder."
        )
