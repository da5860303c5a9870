"""Splits, and labels that mean the same in each."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reelfeed.errors import SettingsError
from support.datasets import read, skipped, usable, write

CLASSES = {"train": ["cat", "dog", "owl"], "val": ["ant", "owl"]}


def lines(names, mark=","):
    return "".join(f"{name}.jpg{mark}{name}\n" for name in names)


@pytest.mark.parametrize("form", ["metadata", "tables", "one table", "list", "parquet", "folders"])
def test_a_class_has_one_number_in_every_split(tmp_path, form):
    for split, names in CLASSES.items():
        loose, table = {f"{name}.jpg": "" for name in names}, "file_name,label\n" + lines(names)
        if form == "metadata":
            write(tmp_path / split, {**loose, "metadata.csv": table})
        elif form == "parquet":
            images = [{"bytes": b"x", "path": path} for path in loose]
            pq.write_table(pa.table({"image": images, "label": names}), tmp_path / f"{split}-0.parquet")
        elif form == "folders":
            write(tmp_path / split, [f"{name}/{name}.{end}" for name in names for end in ("jpg", "txt")])
        else:
            write(tmp_path, {**loose, f"k_{split}.csv": lines(names, " ") if form == "list" else table})
    is_one_file = form in ("one table", "list")
    listings = [
        read(tmp_path / f"k_{each}.csv") if is_one_file else read(tmp_path, split=each) for each in CLASSES
    ]
    assert listings[0].label_names == listings[1].label_names
    for listing, names in zip(listings, CLASSES.values(), strict=True):
        assert [listing.label_names[label] for label in usable(listing, "label").values()] == names
    if form == "folders":
        assert "this split alone" in read(tmp_path / "val").warnings[0]


def test_a_split_column(tmp_path):
    table = (
        "path,caption,Split\na.jpg,a,Train2017\nb.jpg,b,validation\nc.jpg,c,test\nd.jpg,d,\ne.jpg,e,extra\n"
    )
    write(write(tmp_path, [f"{name}.jpg" for name in "abcde"]), {"all.csv": table})

    def names(**options):
        listing = read(tmp_path, **options)
        assert not listing.warnings
        return "".join(path[0] for path in usable(listing))

    assert [names(split=each) for each in (None, "val", "extra", "all")] == ["ad", "b", "e", "abcde"]
    assert names(where="split == 'test'") == "c"
    assert "`split='test'`" in skipped(read(tmp_path))["c.jpg"]
    with pytest.raises(SettingsError, match="extra, test, train, val, all"):
        names(split="other")


def test_a_split_column_does_not_undo_the_choice_of_a_file(tmp_path):
    write(tmp_path, {f"{name}/a.jpg": "" for name in CLASSES})
    write(tmp_path, {f"{name}/metadata.csv": "file_name,text,split\na.jpg,a,train" for name in CLASSES})
    assert list(usable(read(tmp_path, split="val"))) == ["val/a.jpg"]


@pytest.mark.parametrize(
    ("folders", "num_read"),
    [
        (["steam train", "test tubes"], 2),
        (["steam_train", "test_tubes"], 2),
        (["train", "test tubes"], 2),
        (["train", "val_seen"], 1),
        (["my train", "my test"], 1),
        (["train set", "test"], 1),
        (["steam train/train", "steam train/test"], 1),
    ],
)
def test_a_word_in_a_name_need_not_be_a_split(tmp_path, folders, num_read):
    for folder in folders:
        write(tmp_path / folder, {"a.jpg": "", "metadata.csv": "file_name,text\na.jpg,a"})
    listing = read(tmp_path)
    assert len(usable(listing)) == num_read
    assert ("`split`" in "".join(listing.warnings)) == (num_read == 2)


def test_folders_of_one_name_in_different_classes(tmp_path):
    listing = read(write(tmp_path, ["cats/web/1.jpg", "dogs/web/1.jpg", "birds/owl/1.jpg"]))
    assert listing.label_names == ("cats/web", "dogs/web", "owl")
    assert usable(listing, "label") == {"birds/owl/1.jpg": 2, "cats/web/1.jpg": 0, "dogs/web/1.jpg": 1}
