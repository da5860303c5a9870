"""A stretch of zeros, which FFmpeg skips in silence, must not pass for a pause. Nor a pause for a loss."""

import functools

import av
import numpy as np
import pytest

import reelfeed as rf
from reelfeed.media import losses
from reelfeed.media.files import MediaFile
from support.media import frame_indices, make_frame
from support.sound import beep, beep_seconds, write_flash_and_beep
from support.streams import treat_videos_as_long

CODECS = {"mkv": "flac", "webm": "libopus", "ogv": "flac", "wmv": "mp2", "avi": "pcm_s16le"}
CODECS |= {"flv": "libmp3lame", "mxf": "pcm_s16le", "ts": "mp2", "mpg": "mp2"}
FRAMES = [make_frame(index) for index in range(75)]
SOUND = beep(0, 3, 48000, 300, 3) / 5 + beep(2.6, 3, 48000)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    @functools.cache
    def write(extension):
        path = tmp_path_factory.mktemp("healthy") / f"a.{extension}"
        options = {"page_duration": "200000"} if extension == "ogv" else None
        return write_flash_and_beep(
            path, codec=CODECS[extension], frames=FRAMES, sound=SOUND, container_options=options
        )

    return write


def places(path, kind):
    """The time and position of each packet that has both."""
    with av.open(str(path)) as container:
        packets = [each for each in container.demux(**{kind: 0}) if None not in (each.pos, each.pts)]
        return [(float(each.pts * each.time_base), each.pos) for each in packets if each.size]


def zeroed(source, folder, start, end):
    data = source.read_bytes()
    (path := folder / source.name).write_bytes(data[:start] + bytes(end - start) + data[end:])
    return path


@pytest.mark.parametrize("extension", CODECS)
def test_lost_frames_fail_the_probe_and_every_read_from_there_on(extension, healthy, tmp_path):
    positions = [position for _, position in places(healthy(extension), "video")]
    start, end = (positions[len(positions) * percent // 100] for percent in (55, 70))
    path = zeroed(healthy(extension), tmp_path, start - 16, end)
    for read in (rf.probe, lambda path: rf.read_clip(path, 4, 5, 1.4), lambda path: rf.read_audio(path, 1.4)):
        with pytest.raises(rf.MediaError, match="a part of it is lost"):
            read(path)
    assert frame_indices(rf.read_frames(path, range(20))) == list(range(20))
    assert np.array_equal(rf.read_audio(path, 0, 0.5), rf.read_audio(healthy(extension), 0, 0.5))


@pytest.mark.parametrize("extension", ["mkv", "ogv", "wmv", "avi", "flv"])
@pytest.mark.parametrize("packet", [0, -1])
def test_a_loss_at_either_end_is_no_shorter_video(extension, packet, healthy, tmp_path):
    position = places(healthy(extension), "video")[packet][1]
    with pytest.raises(rf.MediaError, match="damaged"):
        rf.probe(zeroed(healthy(extension), tmp_path, position - 8, position + 140))


def test_a_kept_index_remembers_the_loss_and_a_scan_lists_the_file(healthy, tmp_path, monkeypatch):
    position = places(healthy("webm"), "video")[40][1]
    path = zeroed(healthy("webm"), tmp_path, position - 256, position + 256)
    treat_videos_as_long(monkeypatch)
    for _ in range(2):
        with pytest.raises(rf.MediaError, match="a part of it is lost"):
            rf.read_clip(path, 8, 8, 1)
        monkeypatch.setattr(losses, "find_break", None)
    monkeypatch.undo()
    (tmp_path / "good.webm").write_bytes(healthy("webm").read_bytes())
    [skipped] = rf.scan(tmp_path).skipped.to_pylist()
    assert skipped["path"] == path.name and "a part of it is lost" in skipped["reason"]


@pytest.mark.parametrize(("extension", "header_bytes"), [("avi", 8), ("flv", 0), ("mxf", 0), ("ogv", 0)])
@pytest.mark.parametrize("seconds", [0.1, 1.5])
def test_lost_sound_beside_whole_frames_is_no_pause(extension, header_bytes, seconds, healthy, tmp_path):
    position = next(position for time, position in places(healthy(extension), "audio") if time >= seconds)
    path = zeroed(healthy(extension), tmp_path, position - header_bytes, position + 32)
    assert rf.probe(path).num_frames == 75
    with pytest.raises(rf.MediaError, match="a part of its sound is lost"):
        rf.read_audio(path, seconds - 0.1, 0.5)
    if seconds < 1:
        assert beep_seconds(rf.read_audio(path, 2.5)) == pytest.approx(0.1, abs=0.003)


def test_a_hole_in_an_avi_index_shifts_no_sound(healthy, tmp_path):
    index = healthy("avi").read_bytes().rindex(b"idx1") + 8
    path = zeroed(healthy("avi"), tmp_path, index + 512, index + 1024)
    assert np.array_equal(rf.read_audio(path, 2.5), rf.read_audio(healthy("avi"), 2.5))


@pytest.mark.parametrize("extension", [each for each in CODECS if each != "mxf"])
def test_pauses_and_appended_bytes_are_no_loss(extension, tmp_path):
    times = [*range(3, 10), 12, 15, *range(30, 40)]
    path = write_flash_and_beep(
        tmp_path / f"a.{extension}",
        codec=CODECS[extension],
        frames=FRAMES[: len(times)],
        times=times,
        sound=SOUND[:, :96000],
        gap=(0.5, 0.9),
        container_options={"reserve_index_space": "2000"} if extension == "mkv" else None,
    )
    assert rf.read_audio(path).any()
    path.write_bytes(path.read_bytes() + b"appended" * 50)
    assert frame_indices(rf.read_frames(path, range(rf.probe(path).num_frames))) == list(range(len(times)))


def test_an_avi_whose_sound_is_one_chunk_before_the_picture(tmp_path):
    samples = (SOUND * 32767).astype(np.int16)
    with av.open(str(path := tmp_path / "a.avi"), "w") as container:
        sound = container.add_stream("pcm_s16le", 48000, layout="mono")
        picture = container.add_stream("mpeg4", 25, width=64, height=48)
        frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux(sound.encode(frame))
        for pixels in FRAMES:
            container.mux(picture.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
    assert rf.read_audio(path, 2, 1, sample_rate=48000)[0] == pytest.approx(SOUND[0, 96000:], abs=1e-4)


def test_a_loss_in_the_second_part_of_an_avi(healthy, tmp_path):
    """Files of more than a gigabyte have several parts, and the header gives the size of the first."""
    positions = [position - 8 for _, position in places(healthy("avi"), "video")]
    data = healthy("avi").read_bytes()
    first, rest = (
        data[8 : positions[30]],
        b"AVIXLIST\0\0\0\0movi" + data[positions[30] : data.rindex(b"idx1")],
    )
    path = tmp_path / "a.avi"
    path.write_bytes(b"".join(b"RIFF" + len(part).to_bytes(4, "little") + part for part in (first, rest)))
    assert rf.probe(path).num_frames == 75
    with pytest.raises(rf.MediaError, match="a part of it is lost"):
        rf.probe(zeroed(path, tmp_path, positions[50], positions[55]))


def test_a_long_hole_in_a_broadcast_leaves_its_start_readable(healthy, tmp_path):
    data, positions = healthy("ts").read_bytes(), [each for _, each in places(healthy("ts"), "video")]
    (path := tmp_path / "a.ts").write_bytes(data[: positions[50]] + bytes(188 * 1000) + data[positions[55] :])
    with pytest.raises(rf.MediaError, match="a part of it is lost"):
        rf.probe(path)
    assert frame_indices(rf.read_frames(path, range(20))) == list(range(20))


def test_packets_before_the_first_keyframe_do_not_count_as_intact_frames(healthy, tmp_path):
    data, positions = healthy("ts").read_bytes(), [each for _, each in places(healthy("ts"), "video")]
    start, end = positions[61], positions[70]
    path = tmp_path / "a.ts"
    path.write_bytes(data[: positions[0]] + data[positions[1] : start] + bytes(end - start) + data[end:])
    with pytest.raises(rf.MediaError, match=r"a part of it is lost, somewhere after 1\.9 s"):
        rf.probe(path)


def test_a_broadcast_whose_download_stopped_between_two_frames(healthy, tmp_path):
    (path := tmp_path / "a.ts").write_bytes(healthy("ts").read_bytes() + bytes(2**17))
    with pytest.raises(rf.MediaError, match="zeros stand where its last frames should be"):
        rf.probe(path)


def test_a_broadcast_whose_download_stopped_within_one_of_its_last_frames(healthy, tmp_path):
    source = healthy("ts")
    for _, position in places(source, "video")[-12:-6]:
        with pytest.raises(rf.MediaError, match="truncated"):
            rf.probe(zeroed(source, tmp_path, position + 185, source.stat().st_size))


def test_padded_broadcasts_may_be_joined(healthy, tmp_path):
    (path := tmp_path / "a.ts").write_bytes(2 * (healthy("ts").read_bytes() + bytes(188 * 10)))
    assert frame_indices(rf.read_frames(path, range(rf.probe(path).num_frames))) == 2 * list(range(75))
    assert beep_seconds(rf.read_audio(path, 5.5)) == pytest.approx(0.1, abs=0.003)


@pytest.mark.parametrize("extension", ["mkv", "avi"])
def test_padding_after_a_longer_sound_is_no_truncation(extension, tmp_path):
    path = tmp_path / f"a.{extension}"
    write_flash_and_beep(path, codec=CODECS[extension], frames=FRAMES[:25], sound=SOUND)
    path.write_bytes(path.read_bytes() + bytes(4096))
    assert rf.probe(path).num_frames == 25


def test_a_walk_through_a_whole_file_takes_few_reads(healthy, monkeypatch):
    file, reads = MediaFile("a.mkv", healthy("mkv").read_bytes()), []
    monkeypatch.setattr(file, "read", lambda size, read=file.read: reads.append(size) or read(size))
    assert losses.find_break(file, "matroska", 0, file.size_bytes) is None
    assert len(reads) < 10 and sum(reads) >= file.size_bytes


@pytest.mark.parametrize("extension", CODECS)
def test_an_even_video_is_not_read_twice(extension, healthy, monkeypatch):
    stretches = []
    monkeypatch.setattr(losses, "find_break", lambda file, name, start, end: stretches.append(end - start))
    assert rf.probe(healthy(extension)).num_frames == 75
    assert sum(stretches) < healthy(extension).stat().st_size / 4
