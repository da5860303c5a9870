"""The fields of a cache that a user's own function fills: its outputs, and the samples' labels."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from reelfeed.cache import Stored
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.cache.tensorfile import DTYPES
from reelfeed.encoding.audio import AudioLatents
from reelfeed.encoding.fields import FIELDS, Texts
from reelfeed.encoding.latents import Entry, Latents, Runner
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.encoding.stage import OwnEncoder, Places, Results, SampleField, Session
from reelfeed.errors import SettingsError
from reelfeed.planning import Plan
from reelfeed.scheduling import VISIT_KEYS

if TYPE_CHECKING:
    from torch import Tensor

_OPTIONS = ("device", "cache_dtype", "decode_workers")
_BATCH_KEYS = VISIT_KEYS | {"label", "loss_mask", "frame_mask"}
_RETURN = "It must return a dict of tensors with one row for each clip, such as {'features': tensor}."


def checked_encoder(function: Any, identity: Any, settings: EncodeSettings) -> OwnEncoder:
    if not callable(function):
        raise SettingsError(
            f"`identity` names an `encoder`, which must be a function of pixels, not {function!r}."
        )
    if not (isinstance(identity, str) and identity.strip() and identity.isprintable()):
        raise SettingsError(
            f"`encoder` needs an `identity`, a line of text such as 'dinov2-small@1', not {identity!r}. "
            "Results are reused under that name, so change it whenever the function or its weights change."
        )
    defaults = EncodeSettings()
    for name, value in settings.given.items():
        if name not in _OPTIONS and value != getattr(defaults, name):
            raise SettingsError(
                f"`{name}` is for a model's encoders, not for your own `encoder`. Leave it out."
            )
    return OwnEncoder(function, identity)


def own_fields_of(plan: Plan) -> list[type[SampleField]]:
    fields: list[type[SampleField]] = [Outputs, Labels]
    fields += [field for field in FIELDS if field not in (Texts, Latents, AudioLatents)]
    return [field for field in fields if field.applies_to(plan)]


class Outputs(Latents):
    """What the function gives for each distinct clip. It lies in the slot of the latents."""

    on_grid = ()
    not_finite = (
        "Your `encoder` gives it values that are not finite, or too large for `cache_dtype`. Check both."
    )

    def identify(self) -> dict[str, Any]:
        session = self.session
        return {"entry": "outputs", "encoder": session.encoder.name, "keeps_dtypes": session.keeps_dtypes}

    def load_runner(self) -> Runner:
        return _OwnRunner(self.session, _BATCH_KEYS.union(self._plan.column_types))


class Labels(SampleField):
    """Each sample's `label`, as a plan's batches have it. Changing one encodes no clip again."""

    slot = "labels"

    @classmethod
    def applies_to(cls, plan: Plan) -> bool:
        return bool(plan.catalog.chunks.count("label"))

    def keys(self) -> Keys:
        self._labels = self.table.column("label").fill_null(-1).to_numpy().astype("<i8")
        distinct, places = np.unique(self._labels, return_inverse=True)
        return make_keys({"entry": "label"}, (label.tobytes() for label in distinct))[places]

    def read(self, places: Places) -> Results:
        for place in places.tolist():
            yield place, {"label": Stored.of_array(np.asarray(self._labels[place]))}


class _OwnRunner(Runner):
    name, dtype = "Your `encoder`", "unknown"

    def __init__(self, session: Session, taken: Container[str]) -> None:
        super().__init__(session)
        self._taken = taken
        assert isinstance(session.encoder, OwnEncoder)
        self._function = session.encoder.function
        self._shapes: dict[tuple[int, ...], dict[str, tuple[int, ...]]] = {}  # of a row, by the clip's shape

    def encode(self, clips: Sequence[Tensor], source_sizes: Tensor) -> list[Entry | None]:
        return self._encode_fitting(self, clips, source_sizes)

    def shrink(self) -> bool:
        return False

    def __call__(self, pixels: Tensor, source_sizes: Tensor) -> dict[str, Tensor]:
        import torch

        num_clips, *clip_shape = pixels.shape
        with torch.no_grad():
            outputs = self._function(pixels)
        if not isinstance(outputs, Mapping) or not outputs:
            kind = "an empty dict" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
            raise SettingsError(f"Your `encoder` returned {kind}. {_RETURN}")
        for name, value in outputs.items():
            _check_output(name, value, num_clips, self._taken)
        self._check_alike(
            tuple(clip_shape), {name: tuple(value.shape[1:]) for name, value in outputs.items()}
        )
        # Copied, since the function may use its memory again before the shard is written.
        return {name: value.detach().to("cpu", copy=True) for name, value in outputs.items()}

    def _check_alike(self, clip_shape: tuple[int, ...], shapes: dict[str, tuple[int, ...]]) -> None:
        """Any clips of one shape may meet in a batch, and all batches have the same keys."""
        earlier, first = self._shapes.setdefault(clip_shape, shapes), next(iter(self._shapes.values()))
        if shapes.keys() != first.keys():
            raise SettingsError(
                f"Your `encoder` returned {sorted(first)} for some clips and {sorted(shapes)} for others. It "
                "must always return the same names."
            )
        for name, shape in shapes.items():
            if shape != earlier[name]:
                raise SettingsError(
                    f"Your `encoder` gave {name!r} rows of shape {earlier[name]} and of shape {shape} for "
                    f"clips of shape {clip_shape}, so they could not share a batch. Pad them to one shape."
                )


def _check_output(name: object, value: object, num_clips: int, taken: Container[str]) -> None:
    import torch

    if not (isinstance(name, str) and name and name.isprintable()):
        raise SettingsError(f"Your `encoder` returned the name {name!r}, which is no line of text. {_RETURN}")
    if name in taken:
        raise SettingsError(
            f"Your `encoder` returned {name!r}, which is a key that the loader itself puts into batches. "
            "Give it another name."
        )
    if not isinstance(value, torch.Tensor):
        raise SettingsError(f"Your `encoder` returned a {type(value).__name__} as {name!r}. {_RETURN}")
    if not value.is_nested and value.shape[:1] != (num_clips,):
        raise SettingsError(
            f"Your `encoder` returned {name!r} with shape {tuple(value.shape)} for a batch of {num_clips}. "
            f"{_RETURN}"
        )
    if (
        value.is_nested
        or value.layout != torch.strided
        or str(value.dtype).removeprefix("torch.") not in DTYPES
    ):
        raise SettingsError(
            f"Your `encoder` returned {name!r} as a {value.type()}, which a cache cannot hold. Convert it "
            f"to a dense tensor of one of these types: {', '.join(DTYPES)}."
        )
