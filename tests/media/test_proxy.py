import json
import os
from fractions import Fraction

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.errors import StorageError
from reelfeed.media import open_media, transcode
from reelfeed.media.transcode import write_proxy
from support.datasets import read
from support.media import frame_indices, psnr, write_image, write_video


def proxy(capsys, *arguments):
    assert main(["proxy", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"num_frames": 30, "fps": Fraction(30000, 1001)}),
        ("a.mkv", {"num_frames": 30, "fps": 30}),
        ("a.webm", {"num_frames": 1, "codec": "libvpx-vp9"}),
        ("a.avi", {"num_frames": 30, "fps": Fraction(25, 2), "codec": "mpeg4"}),
        ("uneven.mp4", {"times": [5, 6, 7, 20, 21, 23, 40, 41, 42, 43, 50]}),
        ("uneven.mkv", {"times": [5, 6, 7, 20, 21, 23, 40, 41, 42, 43, 50]}),
        ("interlaced.ts", {"num_frames": 9, "options": {"flags": "+ildct"}}),
    ],
)
def test_a_proxy_has_the_same_frames_at_the_same_times(tmp_path, name, options):
    source, target = (
        str(write_video(tmp_path / name, width=128, height=96, **options)),
        str(tmp_path / "out" / name),
    )
    assert write_proxy(source, target, 48, 4, 20)
    with open_media(source) as original, open_media(target) as copy:
        count = original.timeline.num_frames
        assert (copy.info.width, copy.info.height, copy.info.num_frames) == (64, 48, count)
        assert list(map(copy.timeline.time_of, range(count + 1))) == list(
            map(original.timeline.time_of, range(count + 1))
        )
        assert copy.timeline.keyframes.tolist() == list(range(0, count, 4))
    assert frame_indices(rf.read_frames(target, range(count))) == list(range(count))
    assert psnr(rf.read_frames(target, range(count)), rf.read_frames(source, range(count), 48, 64)) > 30


def test_a_proxy_is_upright_and_never_larger(tmp_path):
    source = write_video(tmp_path / "a.mov", 3, configure=lambda stream: stream.set_display_rotation(90))
    write_proxy(str(source), str(tmp_path / "b.mov"), 360, 16, 10)
    assert psnr(rf.read_image(tmp_path / "b.mov"), rf.read_image(source)) > 33


def test_a_full_disk_leaves_no_half_written_proxy(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    source = write_video(tmp_path / "a.mp4")
    monkeypatch.setattr(transcode.os, "fsync", fail)
    with pytest.raises(StorageError, match="No space"):
        write_proxy(str(source), str(tmp_path / "out" / "a.mp4"), 32, 16, 20)
    assert os.listdir(tmp_path / "out") == []


def test_a_folder_is_mirrored_once(tmp_path, capsys):
    data, output = tmp_path / "data", tmp_path / "small"
    for name in ("cats/a.mp4", "cats/b.mkv", "c.MOV"):
        write_video(data / name, 6)
        (data / name).with_suffix(".txt").write_text(f"caption of {name}")
    write_image(data / "d.jpg")
    (data / "broken.mp4").write_bytes(b"not a video")
    before = snapshot(data)

    result = proxy(capsys, data, "--output", output, "--short-side", 24)
    assert (result["videos_written"], result["other_files"]) == (3, 4)
    assert [file["path"] for file in result["failed"]] == ["broken.mp4"]
    assert snapshot(data) == before and set(snapshot(output)) == set(before) - {"broken.mp4"}
    assert rf.probe(output / "cats/b.mkv").height == 24
    assert (output / "c.txt").read_text() == "caption of c.MOV"

    written = snapshot(output)
    write_video(data / "c.MOV", 9)
    (data / "cats/a.txt").write_text("edited")
    (output / "c.MOV.partial").write_bytes(b"left by a run that was killed")
    result = proxy(capsys, data, "--output", output, "--short-side", 24)
    assert (result["videos_written"], result["videos_reused"]) == (1, 2)
    assert {name for name, time in snapshot(output).items() if time != written.get(name)} == {
        "c.MOV",
        "cats/a.txt",
    }
    assert write_proxy(str(data / "c.MOV"), str(output / "c.MOV"), 32, 16, 20)


@pytest.mark.parametrize("dataset", ["", "train.csv"])
def test_no_stale_copy_stays_in_silence(tmp_path, capsys, dataset):
    data, output = tmp_path / "data", tmp_path / "small"
    names = ["cut.mp4", "kept.mp4", "pipe.mp4", "renamed.mp4"]
    for name in names:
        write_video(data / name, 3)
    (data / "train.csv").write_text("".join(f"{name} 0\n" for name in names))
    (data / "kept.txt").write_text("a caption that is withdrawn")
    assert proxy(capsys, data / dataset, "--output", output)["leftovers"] == []

    os.truncate(data / "cut.mp4", 500)
    (data / "renamed.mp4").rename(data / "new.mp4")
    (data / "kept.txt").unlink()
    (data / "pipe.mp4").unlink()
    os.mkfifo(data / "pipe.mp4")
    result = proxy(capsys, data / dataset, "--output", output)
    failed = [file["path"] for file in result["failed"]]
    assert failed == ["cut.mp4", "pipe.mp4", "renamed.mp4"][: 3 if dataset else 2]
    assert result["leftovers"] == ["kept.txt", "renamed.mp4"][: 1 if dataset else 2]
    assert not set(failed) & set(snapshot(output))
    assert main(["proxy", str(data / dataset), "--output", str(output)]) == 0
    assert "kept.txt: It is in the output, but has no original" in capsys.readouterr().out


def test_copies_stay_while_their_originals_are_only_away(tmp_path, capsys):
    write_video(tmp_path / "data/here.mp4", 3)
    (tmp_path / "data/linked.mp4").symlink_to(write_video(tmp_path / "disk/a.mp4", 3))
    proxy(capsys, tmp_path / "data", "--output", tmp_path / "small")
    (tmp_path / "disk").rename(tmp_path / "unplugged")
    [failed] = proxy(capsys, tmp_path / "data", "--output", tmp_path / "small")["failed"]
    assert "earlier copy is kept" in failed["reason"]
    assert rf.probe(tmp_path / "small/linked.mp4").num_frames == 3


def test_pipes_and_devices_are_listed(tmp_path, capsys):
    write_video(tmp_path / "data/a.mp4", 3)
    for name in ("a.txt", "b.jpg"):
        os.mkfifo(tmp_path / "data" / name)
    for name in ("c.mp4", "d.bin"):
        (tmp_path / "data" / name).symlink_to("/dev/zero")
    failed = proxy(capsys, tmp_path / "data", "--output", tmp_path / "small")["failed"]
    assert [file["path"] for file in failed if "pipe or a device" in file["reason"]] == [
        "a.txt",
        "b.jpg",
        "c.mp4",
        "d.bin",
    ]


def test_a_list_of_absolute_paths_comes_to_name_the_copies(tmp_path, capsys):
    paths = [write_video(tmp_path / "videos" / name, 3) for name in ("a b.mp4", "c.mp4")]
    write_video(tmp_path / "videos" / "unlisted.mp4", 3)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/train.csv").write_text(
        "".join(f"{path} {label}\n" for label, path in enumerate(paths))
    )
    result = proxy(capsys, tmp_path / "lists/train.csv", "--output", tmp_path / "small")
    records = read(result["dataset"]).records
    assert records["location"].to_pylist() == [str(tmp_path / "small/videos" / path.name) for path in paths]
    assert records["label"].to_pylist() == [0, 1]
    assert len(snapshot(tmp_path / "small")) == 3


def test_nothing_is_written_into_the_data(tmp_path, capsys):
    data = tmp_path / "set" / "set"
    write_video(data / "set" / "a.mp4", 2)
    (data / "train.csv").write_text("set/a.mp4 0\n")
    (tmp_path / "link").symlink_to(data)
    before = snapshot(tmp_path / "set")
    for source in (data, data / "train.csv"):
        for output in (data, data / "small", tmp_path / "link" / "small", data.parent):
            assert main(["proxy", str(source), "--output", str(output)]) == 1
            assert "inside the data folder" in capsys.readouterr().err
    assert snapshot(tmp_path / "set") == before
    assert np.asarray(rf.read_image(data / "set" / "a.mp4")).shape == (3, 48, 64)
