"""What reading a clip's sound adds to reading its frames.

    python benchmarks/sound.py CORPUS --sound film.mp4

CORPUS comes from benchmarks/decode_corpus.py. Its videos get the sound of a file of your own, repeated, as
stereo AAC at 48 kHz. Each is then read through the loader on one thread: without that track, with the track
but no `audio_rate`, and with 16 kHz sound. The time in `read_sound` is also taken alone, as it is less than
the noise of the others.
"""

import argparse
import functools
import itertools
import tempfile
import time
from pathlib import Path
from unittest import mock

import av
import numpy as np
from harness import Figures, Target, interleave, print_findings, print_machine

import reelfeed as rf
from reelfeed.loading.pixels import decode
from reelfeed.media.writing import SoundWriter

SOURCE_RATE, RATE = 48000, 16000
WORKLOADS = {
    "Long, from 1080p": ("1080p", 2, {"height": 480, "width": 832, "frames": 81, "fps": 16}),
    "Short, from 340x256": (
        "256p",
        12,
        {"height": 256, "width": 256, "frames": 16, "frame_step": 4, "clips": "random"},
    ),
}
NO_TRACK, UNASKED, ASKED = "no_track", "not_asked_for", "with_sound"


def add_sound(source, target, sound):
    """Copies the picture as it is."""
    target.parent.mkdir(exist_ok=True)
    with av.open(str(source)) as original, av.open(str(target), "w") as copy:
        stream, writer = (
            copy.add_stream_from_template(original.streams.video[0]),
            SoundWriter(copy, SOURCE_RATE),
        )
        for packet in itertools.takewhile(lambda packet: packet.size, original.demux(video=0)):
            end = int((packet.pts + packet.duration) * packet.time_base * SOURCE_RATE)
            writer.add(sound.take(np.arange(writer.num_written, end), axis=1, mode="wrap"))
            packet.stream = stream
            copy.mux(packet)
        writer.finish()


def read(data):
    for batch in rf.Loader(data, num_threads=1):
        assert "audio" not in batch or batch["has_audio"].all()


def seconds_in_sound(data):
    """The CPU time that one pass spends in `read_sound`, and its share of the rest."""
    spent, original = [], decode.read_sound

    def timed(*arguments):
        start = time.thread_time()
        result = original(*arguments)
        spent.append(time.thread_time() - start)
        return result

    start = time.process_time()
    with mock.patch.object(decode, "read_sound", timed):
        read(data)
    return sum(spent), sum(spent) / (time.process_time() - start - sum(spent))


def measure(corpus, sound, scratch, rounds):
    rows = []
    for title, (name, num_clips, options) in WORKLOADS.items():
        for path in (corpus / name).glob("*.mp4"):
            add_sound(path, scratch / name / path.name, sound)
        silent, loud = rf.scan(corpus / name), rf.scan(scratch / name)
        plans = {
            NO_TRACK: rf.plan(silent, upscale=True, **options),
            UNASKED: rf.plan(loud, upscale=True, **options),
            ASKED: rf.plan(loud, upscale=True, audio_rate=RATE, **options),
        }
        data = {key: rf.mix([plan], samples_per_epoch=num_clips) for key, plan in plans.items()}
        read(data[ASKED])  # Imports are not part of the figure.
        runs = {key: functools.partial(read, each) for key, each in data.items()}
        seconds = interleave(runs, rounds, time.process_time)
        alone, share = seconds_in_sound(data[ASKED])
        rows.append(
            {"clip": title}
            | {key: 1000 * value / num_clips for key, value in seconds.items()}
            | {"sound_alone": 1000 * alone / num_clips, "its_percent": 100 * share}
        )
        if name == "1080p":
            ratio = seconds[ASKED] / seconds[UNASKED]
            yield Target(f"{title}: with sound over without", ratio, "1.1", ratio <= 1.1)
    yield Figures("CPU milliseconds for each clip", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--sound", type=Path, required=True, help="a file with real speech or music")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    sound = rf.read_audio(flags.sound, sample_rate=SOURCE_RATE)
    if not sound.any():
        parser.error(f"{flags.sound} is silent.")
    print_machine("av", "torch")
    with tempfile.TemporaryDirectory() as scratch:
        print_findings(measure(flags.corpus, sound, Path(scratch), flags.rounds))


if __name__ == "__main__":
    main()
