"""The fields of a sample: all that a cache stores for it, and that a batch then holds.

A field is a subclass of `SampleField` with an entry in `FIELDS`, at the end of this module. Everything else
follows from that: `plan` counts it in the cache's expected size, `encode` runs a stage that stores what the
cache lacks of it and lists it in the manifest, and a `Loader` finds it there and puts it into batches.

CONTRIBUTING.md shows how to add one. `plan` imports this module, so torch is imported only where it is used.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.cache import Stored
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.catalog.probing import read_any_copy
from reelfeed.devices import release_memory
from reelfeed.encoding import worker
from reelfeed.encoding.audio import AudioLatents
from reelfeed.encoding.latents import Latents
from reelfeed.encoding.long_captions import libraries_quiet
from reelfeed.encoding.stage import Places, Results, SampleField, Session
from reelfeed.errors import MediaError, ReelfeedError
from reelfeed.media.geometry import cover_within
from reelfeed.planning import Plan
from reelfeed.workers import SupervisedPool, map_ahead, usable_cores

if TYPE_CHECKING:
    from reelfeed.families.runtime.encoders import TextEncoder

_TEXT_BATCH_SIZE = 32
_TEXTS_SORTED = 4 * _TEXT_BATCH_SIZE
_CHARACTERS_PER_TOKEN = 4


class Texts(SampleField):
    """What the text encoders make of each caption. One more entry, the last, is the empty caption's."""

    slot = "texts"
    per = "caption"

    def __init__(self, session: Session, plan: Plan) -> None:
        super().__init__(session, plan)
        captions = pc.list_flatten(plan.column("captions")).cast(pa.large_string())
        used = pc.unique(captions)
        self.num_distinct, self._batch_size = len(used), _TEXT_BATCH_SIZE
        self._texts = pc.unique(pa.concat_arrays([used, pa.array([""], used.type)]))
        self._text_ids: Places = np.append(
            pc.index_in(captions, self._texts), [self._texts.index("").as_py()]
        )

    @classmethod
    def applies_to(cls, plan: Plan) -> bool:
        return bool(plan.spec and plan.spec.text_shapes)

    @classmethod
    def count_values(cls, plan: Plan) -> int:
        """A caption's tokens are estimated from its length."""
        assert plan.spec is not None
        lengths = [pc.binary_length(pc.unique(pc.list_flatten(some))) for some in plan.used_captions()]
        tokens = pa.chunked_array(lengths).to_numpy() // _CHARACTERS_PER_TOKEN + 2
        num_values = 0
        for name, shape in plan.spec.text_shapes.items():
            padding = plan.spec.text_padding.get(name)
            rows = int(np.minimum(tokens, padding.length or tokens).sum()) if padding else len(tokens)
            num_values += rows * abs(math.prod(shape))
        return num_values

    def keys(self) -> Keys:
        model, dtype = self.session.model, self.session.settings.cache_dtype
        shared = {"entry": "text", "encoder": model.text_identity(), "dtype": dtype}
        return make_keys(shared, (text.as_py().encode() for text in self._texts)).take(self._text_ids, axis=0)

    def read(self, places: Places) -> Results:
        """Encodes in the family's own precision, and then in float32 whatever came out non-finite."""
        import torch

        for dtype in (None, torch.float32):
            encoder = self.session.model.text_encoder(self.session.device, dtype)
            self.precision, non_finite = encoder.dtype, []
            for place, entry in zip(places.tolist(), self._encode(encoder, places), strict=True):
                if entry is None:
                    non_finite.append(place)
                else:
                    yield place, entry
            del encoder
            release_memory(self.session.device)
            if not non_finite:
                return
            places = np.array(non_finite, np.intp)
        raise ReelfeedError(
            f"The caption {self._texts[self._text_ids[places[0]]].as_py()[:200]!r} encodes to values that "
            f"are not finite in {self.session.settings.cache_dtype}. Use `cache_dtype='bfloat16'`, or check "
            "the text encoder's weights."
        )

    def _encode(self, encoder: "TextEncoder", places: Places) -> Iterator[dict[str, Stored] | None]:
        """A few batches at a time are sorted by length, so that each holds little padding."""
        for start in range(0, len(places), _TEXTS_SORTED):
            texts = self._texts.take(self._text_ids[places[start : start + _TEXTS_SORTED]])
            order = np.argsort(-pc.binary_length(texts).to_numpy(), kind="stable")
            entries = list(self._encode_batches(encoder, texts.take(order)))
            yield from (entries[place] for place in np.argsort(order))

    def _encode_batches(self, encoder: "TextEncoder", texts: pa.Array) -> Iterator[dict[str, Stored] | None]:
        import torch

        done = 0
        while done < len(texts):
            try:
                with libraries_quiet():
                    encoded = encoder(texts.slice(done, self._batch_size).to_pylist())
            except torch.OutOfMemoryError as error:
                if self._batch_size == 1:
                    raise ReelfeedError(
                        f"The text encoder ran out of memory on {self.session.device} with one caption. "
                        "Free the device, or use `device='cpu'`."
                    ) from error
                self._batch_size //= 2
                continue
            yield from map(self.session.to_stored, encoded)
            done += len(encoded)


class Masks(SampleField):
    """Each sample's `loss_mask`, (1, 1, H, W) at the size of its latents: all ones if its file has none."""

    slot = "masks"
    on_grid = ("loss_mask",)

    @classmethod
    def applies_to(cls, plan: Plan) -> bool:
        files = plan.catalog.chunks
        masks = files.walk(plan.clips.row, "mask_location") if files.count("mask_location") else ()
        return any(some[0].null_count < len(some) for some in masks)

    @classmethod
    def count_values(cls, plan: Plan) -> int:
        assert plan.spec is not None
        cells = (plan.buckets[:, 1:] // plan.spec.space_ratio).prod(1)
        return int(cells[plan.bucket_ids[pc.is_valid(plan.column("mask_location")).to_numpy()]].sum())

    def keys(self) -> Keys:
        shared = {"entry": "mask", "decode_version": media.DECODE_VERSION}
        shared |= {"keeps_dtypes": True} if self.session.keeps_dtypes else {}
        return self.file_keys(shared, self._sizes(self.table.bucket_ids), column="mask_hash")

    def read(self, places: Places) -> Results:
        import torch

        def decode(place: int) -> NDArray[np.uint8] | str:
            location, content_hash = (
                self.table.files(place, "mask_location", "mask_hash").to_pylist()[0].values()
            )
            mask = np.full((1, 3, *self._sizes(self.table.bucket_ids[place])), 255, np.uint8)

            def read_mask(location: str) -> None:
                pool.call(
                    worker.read_mask,
                    location,
                    content_hash.hex(),
                    self._cropped_shares(place),
                    outputs=[mask],
                )

            try:
                if location is not None:
                    read_any_copy(
                        self.table.catalog.chunks, self.table.clips.row[place], read_mask, is_mask=True
                    )
            except MediaError as error:
                return f"Its mask {error.path} is unusable. {error.reason}"
            return mask

        with SupervisedPool(usable_cores(), self.table.catalog.settings.time_limit_seconds) as pool:
            masks = map_ahead(decode, places, pool.capacity, 4 * pool.capacity)
            for place, mask in zip(places.tolist(), masks, strict=True):
                yield (
                    place,
                    mask if isinstance(mask, str) else {"loss_mask": torch.from_numpy(mask[:, :1]) / 255},
                )

    def _cropped_shares(self, place: int) -> list[float] | None:
        """Where borders are cropped: the box that a clip shows, in shares of its file's sides."""
        table = self.table
        if not (table.is_cropped and table.has_borders(place)):
            return None
        box = cover_within(table.boxes(place)[0].tolist(), *table.buckets[table.bucket_ids[place], :0:-1])
        sides = list(table.files(place, "width", "height").to_pylist()[0].values())
        return list(np.divide(box, sides * 2).tolist())

    def _sizes(self, bucket_ids: NDArray[np.int32]) -> NDArray[np.int64]:
        return self.table.buckets[bucket_ids, 1:] // (
            self.session.spec.space_ratio if self.session.spec else 1
        )


# Stages run in this order. Texts come first, as they are quick and a fault in one stops the run.
FIELDS: list[type[SampleField]] = [Texts, Latents, Masks, AudioLatents]


def fields_of(plan: Plan) -> list[type[SampleField]]:
    return [field for field in FIELDS if field.applies_to(plan)]
