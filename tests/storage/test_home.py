"""The user's cache folder holds only what can be made again, so its state never changes a result."""

import logging
import tarfile
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.media import track
from support.footage import MODEL, plan_of
from support.media import frame_indices, write_image, write_video


@pytest.fixture
def results(tmp_path, monkeypatch):
    """A function that uses all that is kept in that folder."""
    monkeypatch.setattr(track, "_REMEMBER_FROM_BYTES", 0)
    video, picture = write_video(tmp_path / "videos/a.mkv", 6), write_image(tmp_path / "a.bmp")
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        tar.add(picture, "a.bmp")
    rows = [{"image": {"bytes": picture.read_bytes(), "path": "a.bmp"}, "text": "a picture"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    return lambda: (
        frame_indices(rf.read_frames(video, [4, 1])),
        [plan_of(tmp_path / name).fingerprint for name in ("shard.tar", "rows.parquet")],
        rf.families.load(MODEL).latent_identity(),
        main(["proxy", str(video.parent), "--output", str(tmp_path / "small")]),
    )


def test_what_is_damaged_is_made_again(tmp_path, monkeypatch, results):
    monkeypatch.setenv("REELFEED_HOME", str(home := tmp_path / "home"))
    expected = results()
    assert {"archives", "extracted", "packets", "probes", "tiny"} <= {path.name for path in home.iterdir()}
    files = [path for path in home.rglob("*") if path.is_file() and path.stat().st_size]
    for has_memos in (True, False):  # A sound memo must not vouch for a damaged file.
        for path in files:
            if has_memos or path.suffix not in (".memo", ".digest"):
                data = path.read_bytes()
                path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        assert results() == expected


def test_a_home_that_cannot_be_written_brings_one_warning(tmp_path, monkeypatch, results, caplog):
    expected = results()
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "a.bmp/home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert results() == expected
    [warning] = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert "Set REELFEED_HOME" in warning
