"""Generated videos with a flash and a beep at a known time, and finding both again."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from support.media import _CODEC_OPTIONS

CONTAINERS = [
    *(("mp4", codec) for codec in ("aac", "libopus", "libmp3lame", "flac")),
    *(("mov", codec) for codec in ("aac", "pcm_s24le")),
    *(("mkv", codec) for codec in ("aac", "libopus", "libmp3lame", "mp2", "flac", "pcm_s16le", "ac3")),
    ("webm", "libopus"),
    *(("ts", codec) for codec in ("aac", "mp2", "libmp3lame")),
    ("m2ts", "ac3"),
    ("mpg", "mp2"),
    ("vob", "ac3"),
    ("avi", "pcm_s16le"),
    ("flv", "aac"),
    ("wmv", "mp2"),
    ("ogv", "libopus"),
    ("ogv", "flac"),
    ("mxf", "pcm_s16le"),
    ("3gp", "aac"),
]
"""Extensions, each with a codec of sound whose delay that container can record."""

_PICTURE_CODECS = {"webm": "libvpx", "ogv": "libvpx", "avi": "mpeg4", "wmv": "wmv2"}
_PICTURE_CODECS |= dict.fromkeys(("mpg", "vob", "mxf"), "mpeg2video")
_PACKET_SAMPLES = 1024


def beep(at_seconds, seconds, sample_rate, hertz=1000, length_seconds=0.1):
    """(1, S): silence, but for a tone at half of full scale."""
    times = np.arange(round(seconds * sample_rate)) / sample_rate - at_seconds
    return (0.5 * np.sin(2 * np.pi * hertz * times) * (times >= 0) * (times < length_seconds))[None]


def write_flash_and_beep(
    path,
    at_seconds=1.0,
    seconds=2.0,
    fps=25,
    width=64,
    height=48,
    *,
    codec="aac",
    picture_codec=None,
    sample_rate=48000,
    layout="stereo",
    hertz=1000,
    beep_length_seconds=0.1,
    sound=None,
    frames=None,
    times=None,
    sound_start_seconds=0,
    picture_start_seconds=0,
    gap=None,
    tracks=None,
    container_options=None,
):
    """Writes a black video with one white frame, and a beep that starts with it. `codec=None` has no sound.

    The flash is the frame nearest to `at_seconds` after the first. The two starts are on the file's clock.
    `gap` is a start and an end on that clock, between which there are no packets of sound. `sound` (C, S) and
    `frames` replace what is generated, and `times` gives each frame's time in units of 1 / fps. `tracks` is
    a list of a sound and a disposition for each of several tracks.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rate = Fraction(fps).limit_denominator(1001)
    flash = round(at_seconds * rate)
    times = times or range(round(seconds * rate) if frames is None else len(frames))
    if frames is None:
        frames = [np.full((height, width, 3), 255 * (time == flash), np.uint8) for time in times]
    if sound is None:
        lead = picture_start_seconds - sound_start_seconds
        sound = beep(float(flash / rate) + lead, seconds + lead, sample_rate, hertz, beep_length_seconds)

    with av.open(str(path), "w", container_options=container_options) as container:
        name = picture_codec or _PICTURE_CODECS.get(path.suffix[1:], "libx264")
        picture = container.add_stream(name, rate, options=dict(_CODEC_OPTIONS.get(name, {})))
        encoder = picture.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.gop_size, encoder.thread_count = 12, 1
        if name == "mpeg2video":
            encoder.max_b_frames = 2
        sounds = []
        for samples, disposition in (tracks or [(sound, None)]) if codec else []:
            stream = container.add_stream(codec, sample_rate, layout=layout)
            stream.codec_context.thread_count = 1
            if codec == "aac":
                stream.codec_context.options = {"aac_coder": "fast"}
            if disposition is not None:
                stream.disposition = disposition
            sounds.append((stream, samples))
        container.start_encoding()

        packets = []
        for time, pixels in zip(times, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", threads=1)
            frame.pts, frame.time_base = time + round(picture_start_seconds * rate), 1 / rate
            packets += picture.encode(frame)
        packets += picture.encode()
        for stream, samples in sounds:
            own = _encode_sound(stream, samples, round(sound_start_seconds * sample_rate))
            packets += [each for each in own if not (gap and gap[0] <= each.pts * each.time_base < gap[1])]
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def _encode_sound(stream, samples, first_sample):
    encoder = stream.codec_context
    samples = np.broadcast_to(samples, (encoder.layout.nb_channels, samples.shape[1]))
    packets = []
    for start in range(0, samples.shape[1], _PACKET_SAMPLES):
        part = np.ascontiguousarray(samples[:, start : start + _PACKET_SAMPLES], np.float32)
        frame = av.AudioFrame.from_ndarray(part, "fltp", encoder.layout.name)
        frame.sample_rate, frame.time_base = encoder.sample_rate, Fraction(1, encoder.sample_rate)
        frame.pts = first_sample + start
        packets += stream.encode(frame)
    return [packet for packet in packets + stream.encode() if packet.size]


def flash_index(frames):
    """The first white frame of (T, 3, H, W), or None."""
    is_white = np.asarray(frames).reshape(len(frames), -1).mean(axis=1) > 127
    return int(is_white.argmax()) if is_white.any() else None


def beep_seconds(audio, sample_rate=16000):
    """When the beep starts in (2, S), or None."""
    is_loud = np.abs(np.asarray(audio)).max(axis=0) > 0.2
    return int(is_loud.argmax()) / sample_rate if is_loud.any() else None


def damage_sound(path, seconds):
    """Overwrites the first packet of sound from this time on."""
    with av.open(str(path)) as container:
        packet = next(
            bytes(each) for each in container.demux(audio=0) if each.pts * each.time_base >= seconds
        )
    path.write_bytes(path.read_bytes().replace(packet, b"\x55" * len(packet)))
    return path


def edit(path, *parts):
    """Gives both tracks of a generated MP4 an edit list that plays these starts and lengths, in seconds."""
    with av.open(str(path)) as container:
        scales = [stream.time_base.denominator for stream in container.streams]
    data, at = bytearray(path.read_bytes()), 0
    [movie_scale] = struct.unpack_from(">I", data, data.index(b"mvhd") + 16)
    for scale in scales:
        at = data.index(b"elst", at + 4)
        [delay] = struct.unpack_from(">i", data, at + 16)
        rows = [(round(movie_scale * length), delay + round(start * scale), 65536) for start, length in parts]
        data[at + 8 : at + 24] = struct.pack(f">{1 + 3 * len(rows)}I", len(rows), *sum(rows, ()))
        for name in (b"elst", b"edts", b"trak", b"moov"):
            box = data.rindex(name, 0, at + 4) - 4
            data[box : box + 4] = (int.from_bytes(data[box : box + 4]) + 12 * (len(rows) - 1)).to_bytes(4)
    path.write_bytes(data)
    return path
