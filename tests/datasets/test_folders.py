import os
import threading
import unicodedata

import fsspec
import pytest

from reelfeed import storage
from reelfeed.datasets import RECORD_SCHEMA
from reelfeed.errors import ReelfeedError, SettingsError, StorageError
from support.datasets import read, skipped, usable, write


def test_sidecars_stems_and_prefix(tmp_path):
    write(
        tmp_path,
        {"a.b.jpg": "", "a.b.txt": " a cat\r\nasleep\r\n", "x/red_car.MP4": "", "e.png": "", "e.txt": "\n"},
    )
    listing = read(tmp_path, caption_prefix="ohwx,")
    assert (listing.layout, listing.records.schema) == ("folder", RECORD_SCHEMA)
    assert usable(listing) == {
        "a.b.jpg": ["ohwx, a cat\nasleep"],
        "e.png": ["ohwx, e"],
        "x/red_car.MP4": ["ohwx, red car"],
    }
    assert usable(listing, "has_caption") == {"a.b.jpg": True, "e.png": False, "x/red_car.MP4": False}
    assert not skipped(listing)


@pytest.mark.parametrize(("lines", "captions"), [("first", ["one"]), ("variants", ["one", "two"])])
def test_meanings_of_several_lines(tmp_path, lines, captions):
    write(tmp_path, {"a.jpg": "", "a.txt": "\none\n\n two \n"})
    assert usable(read(tmp_path, caption_lines=lines)) == {"a.jpg": captions}


def test_which_sidecar_belongs_to_which_file(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    files = {
        "a.jpg": "",
        "a.png": "",
        "a.txt": "both",
        "b.jpg": "",
        "b.png": "",
        "b.png.txt": "own",
        "b.txt": "shared",
    }
    files |= {
        "C.JPG": "",
        "c.TXT": "case",
        f"{decomposed}.jpg": "",
        "café.txt": decomposed,
        "d.jpg": "",
        "d.caption": "kohya",
    }
    assert usable(read(write(tmp_path, files))) == {
        "a.jpg": ["both"],
        "a.png": ["both"],
        "b.jpg": ["shared"],
        "b.png": ["own"],
        "C.JPG": ["case"],
        f"{decomposed}.jpg": ["café"],
        "d.jpg": ["kohya"],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_encodings(tmp_path, encoding):
    write(tmp_path, {"a.jpg": "", "a.txt": "crème 猫\r\n".encode(encoding)})
    assert usable(read(tmp_path)) == {"a.jpg": ["crème 猫"]}


def test_what_an_editor_adds_unseen_is_removed(tmp_path):
    write(tmp_path, {"a.jpg": "", "a.txt": "a\u00a0cat \t\r\n\ufeffasleep"})
    assert usable(read(tmp_path)) == {"a.jpg": ["a cat\nasleep"]}


def test_legacy_text_costs_one_file_and_names_the_remedy(tmp_path):
    write(
        tmp_path,
        {
            "a.jpg": "",
            "a.txt": b"fine\nit\x92s",
            "b.jpg": "",
            "b.txt": "b",
            "c.jpg": "",
            "c.txt": "c".encode("utf-16le"),
        },
    )
    listing = read(tmp_path)
    assert usable(listing) == {"b.jpg": ["b"]}
    assert "a.txt, line 2: byte 0x92" in skipped(listing)["a.jpg"]
    assert all("`encoding`" in reason for reason in skipped(listing).values())
    assert usable(read(tmp_path, encoding="windows-1252"))["a.jpg"] == ["fine\nit\u2019s"]
    with pytest.raises(SettingsError, match="klingon"):
        read(tmp_path, encoding="klingon")


def test_every_other_file_has_a_reason(tmp_path):
    others = ["._a.jpg", ".DS_Store", "Thumbs.db", "orphan.txt", "notes.pdf", "README", "more.zip"]
    write(
        tmp_path, ["a.jpg", "a.txt", *others, "__MACOSX/x/._a.jpg", "old/reelfeed-cache.json", "old/x/p.png"]
    )
    listing = read(tmp_path)
    assert list(usable(listing)) == ["a.jpg"]
    assert set(skipped(listing)) == {*others, "__MACOSX", "old"}


def test_a_name_that_is_not_utf8_is_listed(tmp_path):
    write(tmp_path, ["a.jpg", os.fsdecode(b"caf\xe9.jpg")])
    (reason,) = skipped(read(tmp_path)).values()
    assert "Rename" in reason


def test_links_are_followed_once(tmp_path):
    data = write(tmp_path / "data", {"real/a.jpg": "", "b.jpg": ""})
    write(tmp_path / "elsewhere", {"c.jpg": "", "c.txt": "far"})
    (data / "alias").symlink_to(data / "real")
    (data / "real" / "loop").symlink_to(data)
    (data / "far").symlink_to(tmp_path / "elsewhere")
    (data / "b.txt").symlink_to(tmp_path / "gone")
    listing = read(data)
    assert usable(listing) == {"far/c.jpg": ["far"], "real/a.jpg": ["a"]}
    assert set(skipped(listing)) == {"alias", "real/loop", "b.jpg"}
    assert "b.txt cannot be opened" in skipped(listing)["b.jpg"]


def test_subfolders_give_labels(tmp_path):
    listing = read(write(tmp_path, ["dog/1.jpg", "cat/1.jpg", "top.jpg"]))
    assert (listing.layout, listing.label_names) == ("folder", ("cat", "dog"))
    assert usable(listing, "label") == {"top.jpg": None, "cat/1.jpg": 0, "dog/1.jpg": 1}


def test_numbered_images_are_a_video_only_on_request(tmp_path):
    write(
        tmp_path, {"run/clip/001.jpg": "", "run/clip/002.jpg": "", "run/clip.txt": "a run", "run/me.jpg": ""}
    )
    assert len(usable(read(tmp_path))) == 3
    listing = read(tmp_path, frame_folders=True)
    assert usable(listing) == {"run/me.jpg": ["me"], "run/clip": ["a run"]}
    assert not skipped(listing)
    assert usable(read(tmp_path / "run" / "clip", frame_folders=True)) == {"clip": ["a run"]}


def test_one_file_as_the_dataset(tmp_path):
    write(tmp_path, {"a.mp4": "", "a.txt": "alone", "b.mp4": ""})
    listing = read(tmp_path / "a.mp4")
    assert (usable(listing), skipped(listing)) == ({"a.mp4": ["alone"]}, {})


@pytest.mark.parametrize("name", ["a.tar.gz", "a.xlsx", "missing"])
def test_what_is_no_dataset(tmp_path, name):
    write(tmp_path, ["a.tar.gz", "a.xlsx"])
    with pytest.raises(ReelfeedError, match=name):
        read(tmp_path / name)


def test_an_option_that_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="`path_column` has no meaning"):
        read(write(tmp_path, ["a.jpg"]), path_column="file")


def test_masks_pair_by_path_and_are_not_samples(tmp_path):
    write(
        tmp_path,
        ["images/x/a.jpg", "images/y/a.jpg", "images/b.mp4", "masks/x/a.png", "masks/B.png", "masks/z.png"],
    )
    listing = read(tmp_path)
    assert usable(listing, "mask_location") == {
        "images/b.mp4": f"{tmp_path}/masks/B.png",
        "images/x/a.jpg": f"{tmp_path}/masks/x/a.png",
        "images/y/a.jpg": None,
    }
    assert list(skipped(listing)) == ["masks/z.png"]
    assert any("no mask" in warning for warning in listing.warnings)
    named = read(tmp_path / "images", masks=tmp_path / "masks")
    assert usable(named, "mask_location")["x/a.jpg"] == f"{tmp_path}/masks/x/a.png"


def test_a_class_called_masks_is_a_class(tmp_path):
    assert read(write(tmp_path, ["hats/1.jpg", "masks/1.jpg"])).label_names == ("hats", "masks")


def test_remote_sidecars_are_read_side_by_side(tmp_path, monkeypatch):
    root = f"memory://{tmp_path.name}"
    for name in "abcd":
        fsspec.filesystem("memory").pipe(
            {f"{root}/x/{name}.jpg": b"", f"{root}/x/{name}.txt": name.upper().encode()}
        )
    together, read_bytes = threading.Barrier(4, timeout=30), storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda location: (together.wait(), read_bytes(location))[1])
    assert usable(read(root)) == {f"x/{name}.jpg": [name.upper()] for name in "abcd"}


def test_a_failing_store_is_no_fault_of_one_file(tmp_path, monkeypatch):
    def fail(location):
        raise StorageError("down")

    monkeypatch.setattr(storage, "read_bytes", fail)
    with pytest.raises(StorageError):
        read(write(tmp_path, ["a.jpg", "a.txt"]))


@pytest.mark.parametrize(
    ("options", "captions"),
    [
        ({"trigger": "zq"}, ["a zq sits", "zq, asleep", "zq a zqx"]),
        ({"caption_prefix": "zq,"}, ["a zq sits", "zq, zq, asleep", "zq, a zqx"]),
        ({"trigger": "zq", "caption_prefix": "art:"}, ["art: a zq sits", "art: zq, asleep", "zq art: a zqx"]),
        ({"trigger": r"\1 (é"}, [r"a \1 (é sits", r"\1 (é zq, asleep", r"\1 (é a zqx"]),
        ({}, ["a [trigger] sits", "zq, asleep", "a zqx"]),
    ],
)
def test_the_trigger_word(tmp_path, options, captions):
    texts = {"img/5_a/a": "a [trigger] sits", "img/5_a/b": "zq, asleep", "img/5_a/c": "a zqx"}
    texts |= {"reg/1_b/r": "[trigger], a man"}
    write(tmp_path, {name + end: text for name, text in texts.items() for end in (".jpg", ".txt")})
    listing = read(tmp_path, **options)
    assert list(usable(listing).values()) == [[each] for each in (*captions, "a man")]
    assert ("`trigger`" in "".join(listing.warnings)) == (not options)


def test_masks_beside_their_media(tmp_path):
    write(tmp_path, ["fox.jpg", "Fox-masklabel.PNG", "fox-condlabel.png", "lone-masklabel.png"])
    assert not read(tmp_path).warnings
    write(tmp_path, ["owl.jpg", "owl_mask.png", "gas_mask.jpg", "ski.jpg", "ski_mask.jpg"])
    listing = read(write(tmp_path, {"ski_mask.txt": "a ski mask"}))
    assert usable(listing, "mask_location") == {
        "fox.jpg": f"{tmp_path}/Fox-masklabel.PNG",
        **dict.fromkeys(["owl.jpg", "owl_mask.png", "gas_mask.jpg", "ski.jpg", "ski_mask.jpg"]),
    }
    assert set(skipped(listing)) == {"fox-condlabel.png", "lone-masklabel.png"}
    [warning] = listing.warnings
    assert "pictures: owl_mask.png. " in warning and "`masks`" in warning


def test_the_folder_of_masks_wins_over_a_mask_beside_the_picture(tmp_path):
    listing = read(write(tmp_path, ["a.jpg", "a-masklabel.png", "masks/a.png", "b.jpg", "b-masklabel.png"]))
    assert usable(listing, "mask_location") == {
        "a.jpg": f"{tmp_path}/masks/a.png",
        "b.jpg": f"{tmp_path}/b-masklabel.png",
    }
    assert "no mask" not in "".join(listing.warnings)


def test_masks_do_not_count_in_the_balance_of_regularisation_images(tmp_path):
    names = ["img/2_a/a", "reg/1_b/r", "reg/1_b/s", "reg/1_b/t"]
    listing = read(write(tmp_path, [name + end for name in names for end in (".jpg", "-masklabel.png")]))
    assert usable(listing, "repeats") == {"img/2_a/a.jpg": 2, "reg/1_b/r.jpg": 1, "reg/1_b/s.jpg": 1}


def test_the_trigger_is_not_found_inside_a_word(tmp_path):
    write(tmp_path, {"a.jpg": "", "a.txt": "a café", "b.jpg": "", "b.txt": "一个caf男人"})
    assert usable(read(tmp_path, trigger="caf")) == {"a.jpg": ["caf a café"], "b.jpg": ["一个caf男人"]}


def test_numbered_classes_with_a_gap_get_a_warning(tmp_path):
    [warning] = read(write(tmp_path, ["1_cat/a.jpg", "2_dog/a.jpg", "10_bird/a.jpg"])).warnings
    assert "`layout='folder'`" in warning


def test_a_table_need_not_name_onetrainers_masks(tmp_path):
    files = {"fox.jpg": "", "fox-masklabel.png": "", "metadata.csv": "file_name,text\nfox.jpg,a fox"}
    listing = read(write(tmp_path, files))
    assert usable(listing, "mask_location") == {"fox.jpg": f"{tmp_path}/fox-masklabel.png"}
    assert not skipped(listing)
