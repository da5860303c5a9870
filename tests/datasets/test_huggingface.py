from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reelfeed import storage
from reelfeed.datasets.formats import huggingface
from reelfeed.errors import ReelfeedError
from support.datasets import jsonl, read, skipped, usable, write


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_metadata(tmp_path, ending):
    rows = [{"file_name": "x/a.jpg", "text": "a cat"}, {"file_name": "old_dog.mp4", "text": ""}]
    write(tmp_path, ["x/a.jpg", "old_dog.mp4", "unlisted.jpg"])
    if ending == "parquet":
        write_parquet(tmp_path / "metadata.parquet", rows)
    else:
        text = jsonl(*rows) if ending == "jsonl" else "file_name,text\nx/a.jpg,a cat\nold_dog.mp4,\n"
        write(tmp_path, {f"metadata.{ending}": text})
    listing = read(tmp_path)
    assert (listing.layout, usable(listing)) == (
        "huggingface",
        {"x/a.jpg": ["a cat"], "old_dog.mp4": ["old dog"]},
    )
    assert list(skipped(listing)) == ["unlisted.jpg"]


def test_split_folders(tmp_path):
    for split in ("train", "test"):
        write(
            tmp_path / split, {"a.jpg": "", "metadata.jsonl": jsonl({"file_name": "a.jpg", "prompt": split})}
        )
    listing = read(tmp_path)
    assert usable(listing) == {"train/a.jpg": ["train"]}
    assert list(skipped(listing)) == ["test"]
    assert usable(read(tmp_path, split="all")) == {"test/a.jpg": ["test"], "train/a.jpg": ["train"]}


def test_metadata_cannot_reach_outside_its_dataset(tmp_path):
    paths = [
        "../private.jpg",
        "x/../../private.jpg",
        "..\\private.jpg",
        f"{tmp_path}/private.jpg",
        "../data2/a.jpg",
        "memory://x/a.jpg",
    ]
    rows = [{"file_name": path, "text": "x"} for path in (*paths, "x/../a.jpg")]
    write(
        tmp_path,
        {"private.jpg": "", "data2/a.jpg": "", "data/a.jpg": "", "data/metadata.jsonl": jsonl(*rows)},
    )
    listing = read(tmp_path / "data")
    assert list(usable(listing)) == ["a.jpg"]
    assert [
        "outside the dataset" in reason for reason in listing.records["reason"].drop_null().to_pylist()
    ] == [True] * 6


def test_embedded_media_is_extracted_once_by_content(tmp_path, monkeypatch):
    one, two = f"{tmp_path}1".encode(), f"{tmp_path}2".encode()
    rows = [
        {"image": {"bytes": one, "path": "../../grey_cat.png"}, "image_path": "x/no.png", "text": None},
        {"image": {"bytes": two, "path": None}, "image_path": "x/old_dog.png", "text": None},
        {"image": {"bytes": one, "path": "again.png"}, "image_path": None, "text": "captioned"},
        {"image": {"bytes": None, "path": "../loose.png"}, "image_path": None, "text": "loose"},
        {"image": {"bytes": None, "path": "../../private.png"}, "image_path": None, "text": "x"},
        {"image": None, "image_path": None, "text": "x"},
    ]
    data = write(tmp_path / "set", {"loose.png": "", "data/train-00001.parquet": "cut short"})
    write_parquet(data / "data/train-00000.parquet", rows)
    write_parquet(data / "data/test-00000.parquet", rows[:1])
    before = sorted(tmp_path.rglob("*"))

    listing = read(data)
    assert list(usable(listing).values()) == [["grey cat"], ["old dog"], ["captioned"], ["loose"]]
    locations = list(usable(listing, "location").values())
    assert [storage.read_bytes(each) for each in locations[:2]] == [one, two]
    assert locations[0] == locations[2]
    assert Path(locations[0]).is_relative_to(storage.user_cache_dir())
    assert len(skipped(listing)) == 4
    assert sorted(tmp_path.rglob("*")) == before

    Path(locations[1]).unlink()
    assert storage.read_bytes(read(data).records["location"][1].as_py()) == two
    monkeypatch.setattr(huggingface, "_extract", None)
    assert read(data).records == listing.records


def test_a_hub_id_is_downloaded_and_confined_whatever_its_layout(tmp_path, monkeypatch):
    snapshot = tmp_path / "datasets--someone--clips" / "snapshots" / "abc"
    write(tmp_path, ["private.mp4"])
    write(
        snapshot, {"a.mp4": "", "videos.txt": f"a.mp4\n{tmp_path}/private.mp4\n", "prompts.txt": "one\ntwo\n"}
    )
    calls = []
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda *args, **kwargs: (calls.append((args, kwargs)), snapshot)[1],
    )
    listing = read("someone/clips")
    assert calls == [(("someone/clips",), {"repo_type": "dataset"})]
    assert usable(listing) == {"a.mp4": ["one"]}
    assert "outside" in skipped(listing)[f"{tmp_path}/private.mp4"]


def test_a_mistyped_path_and_a_missing_dataset(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("404 Not Found\nmore")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    monkeypatch.chdir(write(tmp_path, ["footage/a.mp4"]))
    with pytest.raises(ReelfeedError, match=r"'footage/typo'\. Check the path"):
        read("footage/typo")
    with pytest.raises(ReelfeedError, match=r"someone/typo.*\(404 Not Found\)"):
        read("someone/typo")
