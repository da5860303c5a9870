import os
import shutil

import pytest

import reelfeed as rf
from reelfeed.catalog import probing, scanning
from reelfeed.datasets import probes
from support import faults
from support.footage import write_folder
from support.media import write_image, write_video


def reasons(catalog):
    return {file["path"]: file["reason"] for file in catalog.skipped.to_pylist()}


@pytest.fixture
def probed(monkeypatch):
    """The names of the files that were really probed."""
    names = []

    def spy(locations, settings):
        names.extend(map(os.path.basename, locations))
        return probing.probe_files(locations, settings)

    monkeypatch.setattr(scanning, "probe_files", spy)
    return names


def test_bad_files_are_listed_while_the_rest_goes_on(tmp_path):
    write_folder(tmp_path, 1, 1)
    whole = write_video(tmp_path / "cut.mp4", 40).read_bytes()
    (tmp_path / "cut.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "gone.png").symlink_to(tmp_path / "nowhere.png")
    before = sorted(tmp_path.iterdir())

    catalog = rf.scan(tmp_path)

    assert reasons(catalog).keys() == {"cut.mp4", "empty.mp4", "page.jpg", "gone.png"}
    assert "empty" in reasons(catalog)["empty.mp4"]
    usable = [row for row in catalog.table.to_pylist() if row["reason"] is None]
    assert [(row["kind"], row["num_frames"], row["width"]) for row in usable] == [
        ("image", 1, 48),
        ("video", 12, 48),
    ]
    assert sorted(tmp_path.iterdir()) == before


def test_no_usable_file_is_an_error_that_names_the_files(tmp_path):
    with pytest.raises(rf.ReelfeedError):
        rf.scan(tmp_path)
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(rf.ReelfeedError, match=r"empty\.mp4: .*empty"):
        rf.scan(tmp_path)


def test_only_new_and_changed_files_are_probed_again(tmp_path, probed):
    write_folder(tmp_path, 1, 1)
    bitmap = write_image(tmp_path / "same_size.bmp")
    first = rf.scan(tmp_path).table
    probed.clear()
    assert rf.scan(tmp_path).table.equals(first)
    assert probed == []

    times = os.stat(bitmap)
    write_image(bitmap, tint=1)
    os.utime(bitmap, ns=(times.st_atime_ns, times.st_mtime_ns))
    write_image(tmp_path / "z.png")
    second = rf.scan(tmp_path).table
    assert probed == ["same_size.bmp", "z.png"]
    assert second["content_hash"][1] != first["content_hash"][1]


def test_a_scan_needs_no_memory_of_earlier_ones(tmp_path, monkeypatch, caplog):
    data = write_folder(tmp_path / "data", 0, 1)
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "home"))
    expected = rf.scan(data).table
    [part] = (tmp_path / "home").rglob("*.memo")
    part.write_bytes(b"damaged")
    assert rf.scan(data).table.equals(expected)
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "home").write_text("a file, where a folder should be")
    assert rf.scan(data).table.equals(expected)
    assert "REELFEED_HOME" in caplog.text


def test_verify_finds_damage_and_later_scans_remember_it(tmp_path):
    write_folder(tmp_path, 1, 0)
    path = write_video(tmp_path / "damaged.mp4", 60, 128, 96)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 600] = bytes(range(200)) * 3
    path.write_bytes(data)
    assert reasons(rf.scan(tmp_path)) == {}
    assert reasons(rf.scan(tmp_path, verify=True)).keys() == {"damaged.mp4"}
    assert reasons(rf.scan(tmp_path)).keys() == {"damaged.mp4"}


def test_a_decoder_that_hangs_or_crashes_costs_one_file(tmp_path, monkeypatch):
    for name in ("crash", "fine", "hang", "later"):
        write_image(tmp_path / f"{name}.png")
    monkeypatch.setattr(probes, "measure_all", faults.measure_all)
    found = reasons(rf.scan(tmp_path, time_limit_seconds=6))
    assert found.keys() == {"crash.png", "hang.png"}
    assert "crashed" in found["crash.png"]
    assert "`time_limit_seconds`" in found["hang.png"]
