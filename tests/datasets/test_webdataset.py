import json
import tarfile

import fsspec
import pytest

from reelfeed import storage
from support.datasets import make_tar, read, skipped, usable, write

MEMBERS = {
    "./0.jpg": b"zero",
    "./0.txt": b"from text",
    "./0.json": b'{"caption": "not this"}',
    "1.left.mp4": b"one" * 400,
    "1.json": b'{"caption": "from json"}',
    "1.cls": b"7",
    "x/grey_cat.png": b"two",
}
CAPTIONS = {
    "0.tar/0.jpg": ["from text"],
    "0.tar/1.left.mp4": ["from json"],
    "0.tar/x/grey_cat.png": ["grey cat"],
}


def test_members_are_read_in_place(tmp_path, monkeypatch):
    listing = read(write(tmp_path, {"0.tar": make_tar(MEMBERS), "0.parquet": "", "0_stats.json": "{}"}))
    assert (listing.layout, usable(listing), skipped(listing)) == ("webdataset", CAPTIONS, {})
    assert list(usable(listing, "label").values()) == [None, 7, None]
    assert [storage.read_bytes(each) for each in usable(listing, "location").values()] == [
        b"zero",
        b"one" * 400,
        b"two",
    ]

    with monkeypatch.context() as patch:
        patch.setattr(storage, "open_in_order", None)
        assert usable(read(tmp_path / "0.tar")) == CAPTIONS
    write(tmp_path, {"0.tar": make_tar({"new.jpg": b""})})
    assert list(usable(read(tmp_path))) == ["0.tar/new.jpg"]


def test_a_tar_behind_a_url(tmp_path):
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/0.tar", make_tar(MEMBERS))
    listing = read(f"memory://{tmp_path.name}")
    assert usable(listing) == CAPTIONS
    assert storage.read_bytes(listing.records["location"][0].as_py()) == b"zero"


def test_nothing_in_a_tar_reaches_outside(tmp_path):
    private = write(tmp_path, ["private.jpg"]) / "private.jpg"
    members = {"a.jpg": b"a", "../b.jpg": b"", "/c.jpg": b"", "._a.jpg": b"", "notes.npy": b""}
    members |= {
        "soft.jpg": (tarfile.SYMTYPE, str(private)),
        "hard.jpg": (tarfile.LNKTYPE, str(private)),
        "copy.jpg": (tarfile.LNKTYPE, "a.jpg"),
    }
    listing = read(write(tmp_path, {"0.tar": make_tar(members)}) / "0.tar")
    assert {path: storage.read_bytes(each) for path, each in usable(listing, "location").items()} == {
        "0.tar/a.jpg": b"a",
        "0.tar/copy.jpg": b"a",
    }
    assert len(skipped(listing)) == 6


@pytest.mark.parametrize("num_bytes", [3072, 3100, 4000])
def test_a_cut_tar_keeps_its_whole_members(tmp_path, num_bytes):
    listing = read(write(tmp_path, {"0.tar": make_tar(MEMBERS)[:num_bytes], "1.tar": b"not a tar"}))
    assert usable(listing) == {"0.tar/0.jpg": ["from text"]}
    assert "breaks off after 3 members" in skipped(listing)["0.tar"]
    assert "Not an uncompressed tar" in skipped(listing)["1.tar"]


def test_img2datasets_white_borders_earn_a_warning(tmp_path):
    details = json.dumps(
        {"caption": "x", "width": 256, "height": 256, "original_width": 640, "original_height": 480}
    )
    listing = read(write(tmp_path, {"0.tar": make_tar({"0.jpg": b"", "0.json": details.encode()})}))
    assert "white borders" in listing.warnings[0]


@pytest.mark.parametrize(
    ("member", "options"),
    [
        ({"0.text": b"a fox"}, {}),
        ({"0.caption.txt": b"a fox"}, {}),
        ({"0.jpg.txt": b"a fox"}, {}),
        ({"0.json": b'{"long_caption": "a fox"}'}, {}),
        ({"0.txt": b"a fox", "0.json": b'{"caption": "a fox"}'}, {}),
        ({"0.tags": b"a fox"}, {"caption_extension": "tags"}),
    ],
)
def test_spellings_of_a_caption(tmp_path, member, options):
    listing = read(write(tmp_path, {"0.tar": make_tar({"0.jpg": b"", **member})}), **options)
    assert (usable(listing), skipped(listing), listing.warnings) == ({"0.tar/0.jpg": ["a fox"]}, {}, ())


def test_dots_in_the_names_of_a_packed_folder_join_no_samples(tmp_path):
    members = dict.fromkeys(["v1.2.jpg", "v1.3.jpg", "a.jpg", "a.txt", "a.b.jpg", "a.b.txt"], b"x")
    assert len(usable(read(write(tmp_path, {"0.tar": make_tar(members)})))) == 4


@pytest.mark.parametrize(
    ("names", "captions"),
    [
        ("0.image.jpg 0.seg.png 0.txt", {"0.image.jpg": "0.txt"}),
        ("0.left.jpg 0.right.jpg 0.txt", {}),
        ("0.depth.png 0.mask.png 0.txt", {"0.depth.png": "0.txt"}),
        ("0.jpg 0.depth.png", {"0.jpg": "0"}),
        ("0.src.jpg 0.src.txt 0.target.jpg 0.target.txt 0.txt", {"0.target.jpg": "0.txt", "0.src.jpg": ""}),
    ],
)
def test_a_key_gives_at_most_one_sample(tmp_path, names, captions):
    listing = read(write(tmp_path, {"0.tar": make_tar({name: name.encode() for name in names.split()})}))
    assert usable(listing) == {f"0.tar/{name}": [caption] for name, caption in captions.items()}


def test_a_lone_source_is_skipped_if_another_tar_has_pairs(tmp_path):
    assert usable(read(write(tmp_path, {"0.tar": make_tar({"0.source.jpg": b"x"})})))
    listing = read(write(tmp_path, {"1.tar": make_tar({"1.source.jpg": b"x", "1.jpg": b"x"})}))
    assert "lacks a source or a target" in skipped(listing)["0.tar/0.source.jpg"]


def test_pictures_that_only_look_like_pairs_stay_samples_of_their_own(tmp_path):
    captioned = {"cat.jpg": b"x", "cat.txt": b"a", "cat.original.jpg": b"x", "cat.original.txt": b"b"}
    numbered = {f"img.{name}.jpg": b"x" for name in [*range(150), "ref"]}
    listing = read(write(tmp_path, {"0.tar": make_tar(captioned | numbered)}))
    assert len(usable(listing)) == 153
    assert listing.messages is None


def test_a_stray_picture_in_the_training_folder_shifts_no_split_alone(tmp_path):
    names = [f"{split}/{name}/a.jpg" for split in ("train", "val") for name in ("cat", "truck")]
    write(tmp_path, dict.fromkeys([*names, "train/preview.jpg"], b"x"))
    assert read(tmp_path, split="train").label_names == read(tmp_path, split="val").label_names
