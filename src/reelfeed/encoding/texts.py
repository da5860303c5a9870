"""The text stage: every distinct caption, once."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.cache import Stored
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.devices import release_memory
from reelfeed.encoding.session import Session
from reelfeed.errors import ReelfeedError
from reelfeed.progress import progress_bar

if TYPE_CHECKING:
    from reelfeed.families.runtime.encoders import TextEncoder

_BATCH_SIZE = 32


def encode_texts(session: Session, captions: pa.ChunkedArray) -> tuple[Keys, Keys]:
    """Stores these captions and the empty one. Returns each caption's key, and the empty caption's."""
    captions = captions.cast(pa.large_string())
    used = pc.unique(captions)
    texts = pc.unique(pa.concat_arrays([used, pa.array([""], used.type)]))
    shared = {
        "entry": "text",
        "encoder": session.model.text_identity(),
        "dtype": session.settings.cache_dtype,
    }
    keys = make_keys(shared, (text.as_py().encode() for text in texts))

    missing = session.missing(keys)
    session.report.texts_encoded = int((missing < len(used)).sum())
    session.report.texts_reused = len(used) - session.report.texts_encoded
    # Longest first: a batch then holds little padding, and a lack of memory shows at once.
    by_length = missing[np.argsort(-pc.binary_length(texts).to_numpy()[missing], kind="stable")]
    own = by_length[session.ranks.rank :: session.ranks.world_size]
    if len(own):
        _store(session, texts, keys, own)
    return keys[pc.index_in(captions, texts).to_numpy()], keys[[texts.index("").as_py()]]


def _store(session: Session, texts: pa.Array, keys: Keys, places: NDArray[np.intp]) -> None:
    """Encodes in the family's own precision, and then in float32 whatever came out non-finite."""
    import torch

    for dtype in (None, torch.float32):
        encoder = session.model.text_encoder(session.device, dtype)
        non_finite = []
        with session.writer(encoder.dtype) as writer, progress_bar("Encoding text", len(places)) as advance:
            for place, entry in zip(places, _encode(session, encoder, texts.take(places)), strict=True):
                if entry is None:
                    non_finite.append(place)
                else:
                    writer.add(keys[place].tobytes(), entry)
                advance(1)
        del encoder
        release_memory(session.device)
        places = np.array(non_finite, np.intp)
        if not non_finite:
            return
    raise ReelfeedError(
        f"The caption {texts[places[0]].as_py()[:200]!r} encodes to values that are not finite in "
        f"{session.settings.cache_dtype}. Use --cache-dtype bfloat16, or check the text encoder's weights."
    )


def _encode(session: Session, encoder: "TextEncoder", texts: pa.Array) -> Iterator[dict[str, Stored] | None]:
    import torch

    batch_size, done = _BATCH_SIZE, 0
    while done < len(texts):
        try:
            encoded = encoder(texts.slice(done, batch_size).to_pylist())
        except torch.OutOfMemoryError as error:
            if batch_size == 1:
                raise ReelfeedError(
                    f"The text encoder ran out of memory on {session.device} with one caption. "
                    "Free the device, or use --device cpu."
                ) from error
            batch_size //= 2
            continue
        yield from map(session.to_stored, encoded)
        done += len(encoded)
