import os
import shutil

import pytest

import reelfeed as rf
from reelfeed import storage


def test_a_byte_range_reads_and_hashes_like_a_file_of_its_own(tmp_path):
    member = os.urandom(300_000)
    (tmp_path / "archive").write_bytes(b"header" + member + b"trailer")
    (tmp_path / "member").write_bytes(member)
    inside, alone = (
        storage.range_location(str(tmp_path / "archive"), 6, len(member)),
        str(tmp_path / "member"),
    )
    with storage.open_file(inside) as file:
        assert file.seek(-10, os.SEEK_END) == len(member) - 10
        assert file.read() == member[-10:]
        file.seek(5)
        assert file.read() == member[5:]
    assert storage.content_hash(inside, storage.file_version(inside)) == storage.content_hash(
        alone, storage.file_version(alone)
    )


def test_a_folder_of_frames_changes_with_any_frame_but_not_with_its_name(tmp_path):
    def identity(name):
        stamp = storage.file_version(str(tmp_path / name))
        return stamp, storage.content_hash(str(tmp_path / name), stamp)

    (tmp_path / "a").mkdir()
    for number in range(3):
        (tmp_path / f"a/{number}.png").write_text(f"frame {number}")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    stamp, content = identity("a")
    assert identity("b")[1] == content
    (tmp_path / "a/1.png").write_text("another frame")
    assert identity("a")[0] != stamp
    assert identity("a")[1] != content


def test_an_output_is_refused_inside_the_data_also_through_a_link(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "data")
    storage.refuse_inside(str(tmp_path / "data2"), str(tmp_path / "data"), "cache")
    for output, data in ((tmp_path / "link/cache", tmp_path / "data"), ("s3://bucket/a/b", "s3://bucket/a/")):
        with pytest.raises(rf.ReelfeedError, match="inside the data folder"):
            storage.refuse_inside(str(output), str(data), "cache")


def test_an_unknown_protocol_names_the_remedy():
    with pytest.raises(rf.ReelfeedError, match="Install the fsspec backend"):
        rf.Cache("nosuchstore://bucket/cache")
