"""A file of sound alone, such as a WAV. Having no picture, it is timed from its own first sample."""

import contextlib
import math
from fractions import Fraction

import av
import numpy as np
from av.stream import Disposition

from reelfeed.media.base import Samples, paste
from reelfeed.media.container import open_sound_container
from reelfeed.media.files import MediaFile
from reelfeed.media.packets import demux
from reelfeed.media.sound import choose_sound, decode_sound


def read_sound_file(
    file: MediaFile, start: Fraction, num_samples: int | None, sample_rate: int
) -> Samples | None:
    """None if it is no such file. It is demuxed from its start, as MP3 and AAC have no exact index."""
    try:
        container = open_sound_container(file)
    except av.FFmpegError:
        return None
    with container:
        stream = choose_sound(container)
        if stream is None or any(
            not each.disposition & Disposition.attached_pic for each in container.streams.video
        ):
            return None
        zero = (stream.start_time or 0) * float(stream.time_base or 0) + float(start)
        span = (0, math.inf if num_samples is None else num_samples)
        with contextlib.closing(demux(container, stream)) as packets:
            pieces = list(decode_sound(stream, packets, zero, span, sample_rate))
    if num_samples is None:
        num_samples = max((position + samples.shape[1] for position, samples in pieces), default=0)
    out = np.empty((2, num_samples), np.float32)
    paste(pieces, out)
    return out
