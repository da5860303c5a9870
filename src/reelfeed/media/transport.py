"""The little of MPEG-TS's framing that FFmpeg does not reliably pass on: each stream counts its cells."""

import numpy as np

from reelfeed.media.files import MediaFile

_CELL_BYTES = 188
_SYNC, _HAS_PAYLOAD, _FILLER_ID = 0x47, 0x10, 0x1FFF
_CELLS_BEFORE = 5000  # Enough to hold a cell of each of the other streams.
_MOST_BYTES = 2**24


def has_lost_cells(file: MediaFile, stream_id: int, start: int, end: int) -> bool:
    """Whether this stream's count skips between two of its packets' positions, and no other stream's does.

    They all skip where recordings were joined.
    """
    for prefix in (0, 4):  # Blu-ray and AVCHD put a time before each cell.
        size = prefix + _CELL_BYTES
        num_before = min(start // size, _CELLS_BEFORE)
        data = file.read_at(
            start - num_before * size, (num_before + 1) * size + min(end - start, _MOST_BYTES)
        )
        heads = np.frombuffer(data, np.uint8, len(data) // size * size).reshape(-1, size)[
            :, prefix : prefix + 4
        ]
        if np.all(heads[:, 0] == _SYNC):
            ids = np.where(
                heads[:, 3] & _HAS_PAYLOAD, (heads[:, 1] & 0x1F) * np.int64(256) + heads[:, 2], _FILLER_ID
            )
            skipping = set()
            for own in set(ids.tolist()) - {_FILLER_ID}:
                (cells,) = (ids == own).nonzero()
                if np.any((np.diff(heads[cells, 3]) % 16 > 1) & (cells[1:] > num_before)):
                    skipping.add(own)
            return skipping == {stream_id}
    return False
