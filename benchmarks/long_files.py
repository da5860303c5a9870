"""CPU time for a clip from a long video, beside one from a short video, through the loader.

    python benchmarks/long_files.py CORPUS

CORPUS comes from benchmarks/decode_corpus.py. One second of its footage at 340x256 is repeated by copying
packets, so that every file costs the same to decode. A clip is 8 frames from a random start, scaled to
224x224. It is small on purpose, since a larger one would hide the cost of opening the file.
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import av
from decode_corpus import write_video
from harness import interleave, print_machine, print_table

import reelfeed as rf

FPS, CLIPS = 30, 48
# name: extension, minutes, files
CASES = {
    "MP4, 1 minute": ("mp4", 1, 1),
    "MP4, 2 minutes": ("mp4", 2, 1),
    "MP4, 12 minutes": ("mp4", 12, 1),
    "MP4, 2 hours": ("mp4", 120, 1),
    "Matroska, 1 minute": ("mkv", 1, 1),
    "Matroska, 2 hours": ("mkv", 120, 1),
    f"MP4, 2 hours, each clip from another of {CLIPS} files": ("mp4", 120, CLIPS),
}
MODES = {"on a thread": 0, "in a decode process": 1}
MOST_RATIO, AIM_RATIO = 1.3, 1.05


def repeat(second: Path, path: Path, times: int) -> None:
    with av.open(str(second)) as reader, av.open(str(path), "w") as writer:
        source = reader.streams.video[0]
        stream, ticks = writer.add_stream_from_template(source), int(1 / source.time_base)
        packets = [packet for packet in reader.demux(source) if packet.size]
        for count in range(times):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts = packet.pts + count * ticks, packet.dts + count * ticks
                copy.duration, copy.time_base = packet.duration, source.time_base
                copy.is_keyframe, copy.stream = packet.is_keyframe, stream
                writer.mux(copy)


def make_data(second: Path, extension: str, minutes: int, num_files: int):
    """The files are links to one, each of which reelfeed takes for a video of its own."""
    original = second.with_name(f"{minutes}.{extension}")
    folder = second.with_name(f"{extension}-{minutes}-{num_files}")
    if not original.exists():
        repeat(second, original, 60 * minutes)
    folder.mkdir()
    for number in range(num_files):
        (folder / f"{number}.{extension}").symlink_to(original)
    plan = rf.plan(rf.scan(folder), height=224, width=224, frames=8, frame_step=1, clips="random")
    assert len(plan) == num_files
    return rf.mix([plan], samples_per_epoch=CLIPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    print_machine("av")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REELFEED_HOME"] = f"{folder}/home"
        second = Path(folder, "second.mp4")
        write_video(min((flags.corpus / "256p").glob("*.mp4")), second, 340, 256, FPS)
        data = {name: make_data(second, *case) for name, case in CASES.items()}
        loaders = {
            (name, mode): rf.Loader(data[name], batch_size=8, num_threads=1, decode_processes=processes)
            for name in CASES
            for mode, processes in MODES.items()
        }

        def cpu_seconds() -> float:
            """The loader counts what its decode processes spend on samples, which leaves out their start."""
            return sum(loader.stats()["cpu_seconds"] for loader in loaders.values())

        contenders = {key: functools.partial(list, loader) for key, loader in loaders.items()}
        seconds = interleave(contenders, flags.rounds, cpu_seconds)
    rows = []
    for name, (_, minutes, _) in CASES.items():
        ratios = [seconds[name, mode] / seconds["MP4, 1 minute", mode] for mode in MODES]
        verdict = "aim met" if max(ratios) <= AIM_RATIO else "met" if max(ratios) <= MOST_RATIO else "MISSED"
        cells = [
            f"{1000 * seconds[name, mode] / CLIPS:.1f} ({ratio:.2f}x)"
            for mode, ratio in zip(MODES, ratios, strict=True)
        ]
        rows.append([name, *cells, f"{MOST_RATIO}x, aim {AIM_RATIO}x: {verdict}" if minutes == 120 else ""])
    print_table(["File", *(f"CPU ms {mode}" for mode in MODES), "Target"], rows)


if __name__ == "__main__":
    main()
