"""Sound is cut on the picture's timeline, whatever the container and the codec do to its times."""

import gc
import io
from fractions import Fraction

import av
import numpy as np
import pytest

import reelfeed as rf
from reelfeed.media import open_media, track
from reelfeed.media.files import MediaFile
from reelfeed.media.framing import has_lost_data
from reelfeed.media.transcode import write_proxy
from reelfeed.media.writing import write_video as write_sample
from support.media import write_image, write_video
from support.sound import (
    CONTAINERS,
    beep,
    beep_seconds,
    damage_sound,
    edit,
    flash_index,
    write_flash_and_beep,
)

RATE = 48000


def near(seconds):
    return pytest.approx(seconds, abs=0.003)


def chirp(seconds):
    """(2, S), in which every moment differs."""
    times = np.arange(round(seconds * RATE)) / RATE
    return 0.3 * np.sin(2 * np.pi * (np.array([[200], [700]]) + 150 * times) * times)


def plain_decode(path):
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("fltp")
        frames = (each for frame in container.decode(audio=0) for each in resampler.resample(frame))
        return np.concatenate([frame.to_ndarray() for frame in frames], axis=1)


def flash_seconds(path):
    with open_media(path) as media:
        timeline = media.timeline
    return float(timeline.time_of(flash_index(rf.read_frames(path, range(timeline.num_frames)))))


@pytest.mark.parametrize(("extension", "codec"), CONTAINERS)
def test_the_beep_comes_with_the_flash_from_any_start(extension, codec, tmp_path):
    path = write_flash_and_beep(tmp_path / f"a.{extension}", 2.4, 3, codec=codec)
    assert rf.probe(path).has_audio and flash_seconds(path) == 2.4
    whole = rf.read_audio(path)
    assert (whole.shape, whole.dtype, beep_seconds(whole)) == ((2, 48000), np.float32, near(2.4))
    for start in (0.3, 1.234, 2.39):
        assert beep_seconds(rf.read_audio(path, start, 2.5)) == near(2.4 - start)


@pytest.mark.parametrize(
    ("name", "codec", "picture_codec"),
    [
        ("a.avi", "pcm_s16le", "libx264"),
        ("a.avi", "pcm_s16le", "mpeg2video"),
        ("a.asf", "mp2", "libx264"),
        ("a.mpg", "mp2", "libx264"),
    ],
)
def test_frames_whose_times_are_guessed_or_missing(name, codec, picture_codec, tmp_path):
    path = write_flash_and_beep(tmp_path / name, 7.6, 8, codec=codec, picture_codec=picture_codec)
    assert flash_seconds(path) == near(7.6) == 7 + beep_seconds(rf.read_audio(path, 7))


@pytest.mark.parametrize("codec", ["libmp3lame", "aac", "mp2"])
def test_avi_keeps_the_encoders_delay_as_a_player_does(codec, tmp_path):
    path = write_flash_and_beep(tmp_path / "a.avi", codec=codec)
    with av.open(str(path)) as container:
        shown = next(frame.time for frame in container.decode(video=0) if frame.to_ndarray()[0, 0] > 127)
    played = beep_seconds(plain_decode(path), RATE) - shown
    assert 0.005 < abs(played) < 0.025
    assert beep_seconds(rf.read_audio(path)) - flash_seconds(path) == near(played)


@pytest.mark.parametrize("codec", ["aac", "libopus", "libmp3lame", "mp2", "flac", "pcm_s16le"])
def test_a_part_is_as_in_a_plain_decode_from_its_first_sample(codec, tmp_path):
    path = write_flash_and_beep(
        tmp_path / ("a.mov" if codec in ("mp2", "pcm_s16le") else "a.mp4"), codec=codec, sound=chirp(2)
    )
    plain = plain_decode(path)
    for start in (0, 12000, 60000):
        part = rf.read_audio(path, Fraction(start, RATE), 0.25, RATE)
        assert np.abs(part - plain[:, start : start + 12000]).max() < 2e-3


def test_a_seek_into_an_ogg_page_mistimes_nothing(tmp_path):
    path = write_flash_and_beep(tmp_path / "a.ogv", seconds=6, codec="flac", sound=(sound := chirp(6)))
    for start in range(RATE, 5 * RATE, RATE // 8):
        part = rf.read_audio(path, Fraction(start, RATE), 0.1, RATE)
        assert np.abs(part - sound[:, start : start + 4800]).max() < 1e-3


def test_one_stray_timestamp_leaves_no_hole(tmp_path):
    path = write_flash_and_beep(tmp_path / "a.mkv", codec="mp2", sound=chirp(2))
    with av.open(str(path)) as original, av.open(str(stray := tmp_path / "b.mkv"), "w") as copy:
        streams = [copy.add_stream_from_template(stream) for stream in original.streams]
        packets = [packet for packet in original.demux() if packet.size]
        late, following = [packet for packet in packets if packet.stream.type == "audio"][30:32]
        late.pts = late.dts = following.pts
        for packet in packets:
            packet.stream = streams[packet.stream.index]
            copy.mux(packet)
    assert np.array_equal(rf.read_audio(stray, 0.6, 0.4), rf.read_audio(path, 0.6, 0.4))


@pytest.mark.parametrize(("source", "rate"), [(8000, 16000), (44100, 16000), (96000, 22050), (22050, 48000)])
def test_any_rate_gives_the_same_tone_and_parts_join_up(source, rate, tmp_path):
    tone = beep(0, 2, source, 440, 2)
    path = write_flash_and_beep(tmp_path / "a.mov", codec="pcm_s16le", sample_rate=source, sound=tone)
    joined = np.concatenate([rf.read_audio(path, start, 0.4, rate) for start in (0.6, 1, 1.4)], axis=1)
    assert np.abs(joined - beep(-0.6, 1.2, rate, 440, 2)).max() < 2e-3


def test_what_the_new_rate_cannot_hold_is_filtered_out(tmp_path):
    path = write_flash_and_beep(tmp_path / "a.mkv", codec="flac", sound=beep(0, 2, RATE, 11000, 2))
    assert np.abs(rf.read_audio(path, 0.5, 1)).max() < 1e-3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
@pytest.mark.parametrize(
    "options",
    [
        {"sound_start_seconds": 0.7},
        {"picture_start_seconds": 0.6},
        {"times": [*range(5), *range(20, 50)]},
    ],
    ids=["late sound", "late picture", "held frame"],
)
def test_streams_need_not_start_together_or_run_evenly(name, options, tmp_path):
    path = write_flash_and_beep(tmp_path / name, 1.2, **options)
    assert flash_seconds(path) == near(1.2)
    for start in (0, 1):
        assert beep_seconds(rf.read_audio(path, start)) == near(1.2 - start)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_gap_is_silent_and_shifts_nothing(name, tmp_path):
    sound = beep(0, 3, RATE, 300, 3) / 5 + beep(2.4, 3, RATE)
    path = write_flash_and_beep(tmp_path / name, seconds=3, sound=sound, gap=(0.5, 2))
    whole = rf.read_audio(path)
    assert not whole[:, 10000:30000].any() and whole[:, :6000].std() > 0.05
    assert beep_seconds(whole) == near(2.4) and beep_seconds(rf.read_audio(path, 1.5)) == near(0.9)


@pytest.mark.parametrize(
    "parts", [[(0.41, 2.4)], [(0.005, 2.9)], [(0, 0.48), (1.44, 1.44)], [(0, 0.31), (0.7, 0.33), (1.57, 1.4)]]
)
def test_edits_that_cut_inside_frames_and_packets(parts, tmp_path):
    path = edit(write_flash_and_beep(tmp_path / "a.mp4", 2.4, 3), *parts)
    flash = flash_seconds(path)
    assert beep_seconds(rf.read_audio(path)) == near(flash)
    assert beep_seconds(rf.read_audio(path, flash - 0.1)) == near(0.1)


def test_an_edit_list_cuts_both_streams(tmp_path):
    path = write_flash_and_beep(tmp_path / "a.mp4", 1.2, picture_start_seconds=-0.4, sound_start_seconds=-0.4)
    assert flash_seconds(path) == near(0.8) == beep_seconds(rf.read_audio(path))


@pytest.mark.parametrize(("extension", "codec"), [("ts", "aac"), ("mpg", "mp2")])
def test_joined_recordings_keep_their_own_sound(extension, codec, tmp_path):
    parts = [write_flash_and_beep(tmp_path / f"{at}.{extension}", at, codec=codec) for at in (0.4, 1.2, 0.8)]
    (path := tmp_path / f"joined.{extension}").write_bytes(b"".join(part.read_bytes() for part in parts))
    whole = rf.read_audio(path)
    assert whole.shape == (2, 96000)
    for start, at in ((0, 0.4), (2, 1.2), (4, 0.8)):
        assert beep_seconds(whole[:, start * 16000 :]) == near(at) == beep_seconds(rf.read_audio(path, start))
    assert beep_seconds(rf.read_audio(path, 1.5, 2)) == near(1.7)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", None), ("a.mkv", None), ("a.mp4", {"movflags": "frag_keyframe+delay_moov"})],
)
@pytest.mark.parametrize("is_long", [False, True])
def test_frames_and_sound_take_turns_on_one_open_file(name, options, is_long, tmp_path, monkeypatch):
    if is_long:  # Its index is then kept, and its frames are read past the demuxer.
        monkeypatch.setattr(track, "_REMEMBER_FROM_FRAMES", 1)
        monkeypatch.setattr(track, "_REMEMBER_FROM_BYTES", 1)
    path = write_flash_and_beep(tmp_path / name, 2.4, 3, container_options=options)
    rf.probe(path)
    frames, out = np.empty((3, 3, 48, 64), np.uint8), np.empty((2, 48000), np.float32)
    with open_media(path) as media:
        for start in (2, 0, 1):
            media.read([rf.media.FrameRequest([59, 60, 61], frames)])
            assert media.read_sound(Fraction(start), out, 16000)
            assert (flash_index(frames), beep_seconds(out)) == (1, near(2.4 - start))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_the_default_track_is_read(name, tmp_path):
    tracks = [
        (beep(0.5, 2, RATE), 0),
        (beep(1, 2, RATE), av.stream.Disposition.default.value),
        (beep(1.5, 2, RATE), 0),
    ]
    assert beep_seconds(rf.read_audio(write_flash_and_beep(tmp_path / name, tracks=tracks))) == near(1)


@pytest.mark.parametrize(
    ("layout", "codec", "left", "right"),
    [
        ("mono", "flac", [1], [1]),
        ("stereo", "flac", [1, 0], [0, 1]),
        ("5.1", "flac", [1, 0, 0.707, 0, 0.707, 0], [0, 1, 0.707, 0, 0, 0.707]),
        ("5.1(side)", "pcm_s16le", [1, 0, 0.707, 0, 0.707, 0], [0, 1, 0.707, 0, 0, 0.707]),
        ("7.1", "pcm_s16le", [1, 0, 0.707, 0, 0.707, 0, 0.707, 0], [0, 1, 0.707, 0, 0, 0.707, 0, 0.707]),
    ],
)
def test_channels_are_mixed_to_stereo(layout, codec, left, right, tmp_path):
    sound = np.random.default_rng(0).uniform(-0.9, 0.9, (len(left), 4800))
    path = write_flash_and_beep(tmp_path / "a.mkv", 0, 0.2, codec=codec, layout=layout, sound=sound)
    expected = np.array([left, right]) / sum(left) @ sound
    assert np.abs(rf.read_audio(path, 0, 0.1, RATE) - expected).max() < 1e-3


def test_no_sound_is_silence(tmp_path):
    video, still = write_video(tmp_path / "a.mp4", 25), write_image(tmp_path / "a.png")
    assert not rf.probe(video).has_audio and not rf.probe(still).has_audio
    assert np.array_equal(rf.read_audio(video), np.zeros((2, 16000)))
    assert np.array_equal(rf.read_audio(still, duration_seconds=0.5), np.zeros((2, 8000)))
    assert rf.read_audio(still).shape == (2, 0)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "aac"), ("a.mkv", "flac"), ("a.mkv", "libmp3lame"), ("a.mkv", "ac3")]
)
def test_damage_fails_where_it_lies_and_nowhere_else(name, codec, tmp_path):
    path = damage_sound(write_flash_and_beep(tmp_path / name, codec=codec, sound=chirp(2)), 1)
    with pytest.raises(rf.MediaError, match="its sound does not decode"):
        rf.read_audio(path, 0.9, 0.5)
    assert rf.read_audio(path, 0, 0.8).std() > 0.1 and rf.read_audio(path, 1.3).std() > 0.1


def test_lost_packets_of_a_broadcast_are_a_failure(tmp_path):
    path = write_flash_and_beep(tmp_path / "a.ts", sound=chirp(2))
    cells = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, 188)
    of_sound = np.flatnonzero((cells[:, 1] & 0x1F == 1) & (cells[:, 2] == 1))
    path.write_bytes(np.delete(cells, of_sound[len(of_sound) // 2 :][:21], axis=0).tobytes())
    with pytest.raises(rf.MediaError, match="sound"):
        rf.read_audio(path)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mkv", "pcm_s16le"), ("a.webm", "libopus"), ("a.ts", "libmp3lame"), ("a.ogv", "libopus")],
)
def test_what_the_demuxer_skips_over_is_a_failure(name, codec, tmp_path, monkeypatch):
    path = write_flash_and_beep(tmp_path / name, seconds=6, width=32, height=32, codec=codec, sound=chirp(6))
    data = np.frombuffer(bytearray(path.read_bytes()), np.uint8)
    data[len(data) * 6 // 10 : len(data) * 7 // 10] = 0
    path.write_bytes(data)
    with pytest.raises(rf.MediaError, match="a part of it is lost"):
        rf.read_audio(path)
    assert rf.read_audio(path, 0, 1).std() > 0.1

    # Frames are lost there too, which would hide whether the sound's own check works.
    monkeypatch.setattr("reelfeed.media.decoder.count_intact_frames", lambda *_: None)
    with pytest.raises(rf.MediaError, match="a part of its sound is lost"):
        rf.read_audio(path)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libmp3lame"), ("a.mpg", "mp2"), ("a.ogv", "libopus")])
def test_sound_that_was_cut_off_is_a_failure_unlike_one_that_ends_early(name, codec, tmp_path):
    path = write_flash_and_beep(tmp_path / name, seconds=3, codec=codec, sound=chirp(2), gap=(0.5, 0.7))
    assert not rf.read_audio(path, 2.1).any() and rf.read_audio(path).any()

    write_flash_and_beep(path, seconds=3, codec=codec, sound=chirp(3))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 97 // 100 | 1])
    with pytest.raises(rf.MediaError, match="the end of its sound is lost"):
        rf.read_audio(path)
    assert rf.read_audio(path, 0, 0.5).std() > 0.1


def test_a_pause_between_joined_recordings_is_no_loss(tmp_path):
    parts = [
        write_flash_and_beep(tmp_path / f"{at}.ts", picture_start_seconds=at, sound_start_seconds=at)
        for at in (1, 4)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert beep_seconds(rf.read_audio(path, 1.5)) == near(2.5)


def test_a_matroska_size_that_looks_like_a_header_is_no_loss():
    block = b"\xa3\x20\xa1\x81" + b"\x01" * 0xA181  # Its size ends as a block of one byte would begin.
    file = MediaFile("a.mkv", bytes(16) + 2 * block)
    assert not has_lost_data(file, "matroska,webm", 1, 20, 20 + len(block))


def test_an_unknown_codec_is_a_failure(tmp_path):
    path = write_flash_and_beep(tmp_path / "a.mkv", codec="flac")
    path.write_bytes(path.read_bytes().replace(b"A_FLAC", b"A_WHAT"))
    assert rf.probe(path).has_audio
    with pytest.raises(rf.MediaError, match="no decoder for its sound"):
        rf.read_audio(path)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.m4a", "aac")]
)
def test_a_file_of_sound_alone_is_timed_from_its_start(name, codec, tmp_path):
    with av.open(str(path := tmp_path / name), "w") as container:
        stream = container.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(beep(1, 2, RATE).astype(np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux(stream.encode(frame) + stream.encode())
    whole = rf.read_audio(path)
    assert (whole.shape[1], beep_seconds(whole)) == (pytest.approx(32000, abs=400), near(1))
    assert beep_seconds(rf.read_audio(path, 0.8, 0.5)) == near(0.2)


def test_bad_requests_are_refused(tmp_path):
    path = write_flash_and_beep(tmp_path / "a.mp4")
    for name, value in (
        ("sample_rate", 16),
        ("sample_rate", 44.1),
        ("start_seconds", -1),
        ("duration_seconds", np.nan),
    ):
        with pytest.raises(rf.SettingsError, match=name):
            rf.read_audio(path, **{name: value})
    with pytest.raises(rf.SettingsError, match="exceed the limit"):
        rf.read_audio(path, duration_seconds=1e9)
    with pytest.raises(rf.MediaError, match="It ends at 2 s"):
        rf.read_audio(path, 2)
    (text := tmp_path / "a.txt").write_text("neither picture nor sound")
    with pytest.raises(rf.MediaError, match="known format"):
        rf.read_audio(text)


def test_no_resampler_waits_for_the_cycle_collector(tmp_path):
    path = write_flash_and_beep(tmp_path / "a.mp4")
    gc.collect()
    gc.disable()
    try:
        rf.read_audio(path)
        assert not any(isinstance(each, av.filter.Graph) for each in gc.get_objects())
    finally:
        gc.enable()


@pytest.mark.parametrize("rate", [24000, 20000])
def test_a_sample_is_written_with_its_sound(rate, tmp_path):
    frames = np.zeros((24, 32, 32, 3), np.uint8)
    frames[12] = 255
    write_sample(file := io.BytesIO(), frames, 24, np.tile(beep(0.5, 1, rate), (2, 1)), rate)
    (path := tmp_path / "a.mp4").write_bytes(file.getvalue())
    assert (
        flash_seconds(path) == near(0.5) == beep_seconds(plain_decode(path), 24000 if rate == 24000 else RATE)
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"layout": "5.1", "sample_rate": 44100}),
        ("a.ts", {"picture_start_seconds": 0.6, "gap": (0.8, 1.4)}),
        ("a.mkv", {"sound_start_seconds": 0.7, "codec": "libopus", "times": [*range(5), *range(20, 50)]}),
    ],
)
def test_a_proxy_keeps_sound_when_asked(name, options, tmp_path):
    source, target = str(write_flash_and_beep(tmp_path / name, 1.2, **options)), str(tmp_path / "out" / name)
    assert write_proxy(source, target, 32, 8, 20) and not rf.probe(target).has_audio
    assert write_proxy(source, target, 32, 8, 20, True) and not write_proxy(source, target, 32, 8, 20, True)
    assert flash_seconds(target) == near(1.2) == beep_seconds(plain_decode(target), RATE)
