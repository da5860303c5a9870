"""The field of sound: what a model with sound makes of each clip's, or of silence where it has none."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelfeed import media
from reelfeed.cache import Stored
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.catalog.probing import read_any_copy
from reelfeed.devices import release_memory
from reelfeed.encoding import worker
from reelfeed.encoding.decoding import default_workers
from reelfeed.encoding.stage import Places, Results, SampleField, Session
from reelfeed.errors import MediaError
from reelfeed.families.sharing import audio_identity
from reelfeed.media.scanned import slow_seconds
from reelfeed.planning import Plan
from reelfeed.tables import in_pieces
from reelfeed.workers import SupervisedPool, map_ahead

_CLIPS_PER_CALL = 16

_Heard = tuple[NDArray[np.float32], bool] | str
"""A clip's waveform (2, S) and whether it has sound, or else why it failed."""


def frame_rates(plan: Plan, sample_ids: ArrayLike) -> NDArray[np.float64]:
    """Of clips in a model's plan. A still has the model's own, as a clip's first frame would."""
    assert plan.spec is not None
    ids = np.asarray(sample_ids, np.int64)
    return np.where(plan.buckets[plan.bucket_ids[ids], 0] > 1, plan.sounds(ids).fps, plan.spec.fps or 0)


class AudioLatents(SampleField):
    """`audio_latents` (L, C), `has_audio`, and the `fps` that ties them to the picture."""

    sees_picture = False
    slot = "audio"
    not_finite = "The latents of its sound are not finite. Check the audio VAE's weights and `cache_dtype`."
    precision = "float32"

    def __init__(self, session: Session, plan: Plan) -> None:
        super().__init__(session, plan)
        assert plan.spec and plan.spec.audio
        self._audio, pieces = plan.spec.audio, list(in_pieces(np.arange(len(plan))))
        self._fps = np.concatenate([frame_rates(plan, some) for some in pieces])
        self._is_audible = np.concatenate([plan.sounds(some).is_audible for some in pieces])

    @classmethod
    def applies_to(cls, plan: Plan) -> bool:
        return bool(plan.spec and plan.spec.audio)

    @classmethod
    def count_values(cls, plan: Plan) -> int:
        """Silence is stored once for each length."""
        assert plan.spec and plan.spec.audio
        audio, all_sounds = plan.spec.audio, map(plan.sounds, in_pieces(np.arange(len(plan))))
        num_samples = sum(int(sounds.num_samples[sounds.is_audible].sum()) for sounds in all_sounds)
        return int(num_samples / audio.sample_rate * audio.latents_per_second * audio.latent_channels)

    def columns(self) -> dict[str, NDArray[Any]]:
        return {"is_audible": self._is_audible}

    def keys(self) -> Keys:
        table, shared = self.table, {"entry": "audio", "encoder": audio_identity(self.session.model)}
        lengths = np.column_stack([table.buckets[table.bucket_ids, 0], self._fps.view(np.int64)]).astype(
            "<i8"
        )
        silence = shared | {"entry": "silence", "dtype": self.session.settings.cache_dtype}
        keys = make_keys(silence, map(bytes, lengths))
        if self._is_audible.any():
            versions = [media.DECODE_VERSION, media.SOUND_VERSION]
            cut = {"versions": versions, "clock": dataclasses.astuple(table.clock), "rule": table.sound_rule}
            heard = self.file_keys(shared | cut, lengths, self._times(slice(None)))
            keys[self._is_audible] = heard[self._is_audible]
        return keys

    def read(self, places: Places) -> Results:
        import torch

        device = self.session.device
        encode = self.session.model.audio_encoder(device)
        for place, heard in self._listen(places):
            if isinstance(heard, str):
                yield place, heard
                continue
            # Each by itself, so that its latents do not depend on its neighbours.
            length = int(self._audio.count_latents(self._frames(place), self._fps[place]))
            latents = encode(torch.from_numpy(heard[0])[None].to(device), length)[0].cpu()
            fps = Stored.of_array(np.array(self._fps[place], np.float32))  # `cache_dtype` would round it.
            yield place, {"audio_latents": latents, "fps": fps, "has_audio": torch.tensor(heard[1])}
        del encode
        release_memory(device)

    def _listen(self, places: Places) -> Iterator[tuple[int, _Heard]]:
        for place in places[~self._is_audible[places]].tolist():
            yield place, (self._silence(place), False)
        if not len(audible := places[self._is_audible[places]]):
            return
        by_file = np.split(audible, np.flatnonzero(np.diff(self.table.clips.row[audible])) + 1)
        groups = (
            some[start : start + _CLIPS_PER_CALL]
            for some in by_file
            for start in range(0, len(some), _CLIPS_PER_CALL)
        )
        num_workers = self.session.settings.decode_workers or default_workers()
        with SupervisedPool(num_workers, self.table.catalog.settings.time_limit_seconds) as pool:
            for heard in map_ahead(
                functools.partial(self._decode, pool), groups, num_workers, 2 * num_workers
            ):
                yield from heard

    def _decode(self, pool: SupervisedPool, places: Places) -> list[tuple[int, _Heard]]:
        """Clips of one file."""
        table, row = self.table, int(self.table.clips.row[places[0]])
        file = table.catalog.chunks.take([row], "stamp", "content_hash", "size_bytes").to_pylist()[0]
        waveforms, results = [self._silence(place) for place in places], list[bool | str]()

        def read(location: str) -> None:
            results[:] = pool.call(
                worker.read_sounds,
                location,
                file["stamp"],
                file["content_hash"].hex(),
                list(table.sound_rule),
                dataclasses.astuple(table.clock),
                self._times(places).tolist(),
                outputs=[each.view(np.uint8) for each in waveforms],
                extra_seconds=slow_seconds(file["size_bytes"]),
            )

        try:
            read_any_copy(table.catalog.chunks, row, read)
        except MediaError as error:
            return [(place, error.reason) for place in places.tolist()]
        return [
            (place, result if isinstance(result, str) else (waveform, result))
            for place, waveform, result in zip(places.tolist(), waveforms, results, strict=True)
        ]

    def _times(self, places: Places | slice) -> NDArray[np.int64]:
        """(n, 4), as `read_sound` takes them. The end of the file counts only if it cuts the clip short."""
        clips = self.table.clips
        start, step, count, end = (
            np.asarray(each[places])
            for each in (clips.start_ticks, clips.step_ticks, clips.valid_frames, clips.end_ticks)
        )
        return np.stack([start, step, count, np.minimum(end, start + count * step)], axis=1)

    def _frames(self, place: int) -> int:
        return int(self.table.buckets[self.table.bucket_ids[place], 0])

    def _silence(self, place: int) -> NDArray[np.float32]:
        return np.zeros(
            (2, round(self._frames(place) * self._audio.sample_rate / self._fps[place])), np.float32
        )
