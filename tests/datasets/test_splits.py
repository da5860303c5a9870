"""Splits, and labels that mean the same in each."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reelfeed.errors import SettingsError
from support.datasets import make_tar, read, skipped, usable, write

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
    assert [each.label_names for each in listings] == [("cat", "dog", "owl"), ("cat", "dog", "owl", "ant")]
    assert "this split alone" not in "".join(listings[1].warnings)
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
    assert ("`split='all'`" in "".join(listing.warnings)) == ("val_seen" in folders)


def test_folders_of_one_name_in_different_classes(tmp_path):
    listing = read(write(tmp_path, ["cats/web/1.jpg", "dogs/web/1.jpg", "birds/owl/1.jpg"]))
    assert listing.label_names == ("cats/web", "dogs/web", "owl")
    assert "different labels" in listing.warnings[0]
    assert usable(listing, "label") == {"birds/owl/1.jpg": 2, "cats/web/1.jpg": 0, "dogs/web/1.jpg": 1}


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001-566cc9b1.parquet", "data/validation-00000-of-00001-8c7c51af.parquet"),
        ("train_filtered.csv", "val_small.csv"),
        ("train_aug-0.tar", "val clean-0.tar"),
    ],
)
def test_a_files_name_is_taken_at_its_word(tmp_path, names):
    for name, media in zip(names, ("a.jpg", "b.jpg"), strict=True):
        if name.endswith(".parquet"):
            table = pa.table({"image": [{"bytes": b"x", "path": media}], "text": ["a"]})
            pq.write_table(table, write(tmp_path, [name]) / name)
        elif name.endswith(".tar"):
            write(tmp_path, {name: make_tar({media: b"x"})})
        else:
            write(tmp_path, {name: f"path,text\n{media},a", media: ""})
    listing = read(tmp_path)
    assert ([path[-5:] for path in usable(listing)], listing.warnings) == (["a.jpg"], ())


@pytest.mark.parametrize(
    ("folders", "names", "reading"),
    [
        ("photo/dog,photo/owl,sketch/dog,sketch/owl,toy/dog", ("dog", "owl"), "as one label"),
        ("steam train/web,test tubes/web", ("steam train/web", "test tubes/web"), "as different labels"),
        ("train2017/dog,val2017/dog", ("dog",), None),
    ],
)
def test_folders_of_one_name_say_how_they_are_read(tmp_path, folders, names, reading):
    listing = read(write(tmp_path, [f"{folder}/1.jpg" for folder in folders.split(",")]))
    assert listing.label_names == names
    assert [reading in each for each in listing.warnings] == ([True] if reading else [])


def test_other_splits_add_no_class_to_training(tmp_path):
    write(tmp_path, ["train/dog/a.jpg", "train/dog/a.txt", "train/yak/a.jpg", "test/1.jpg", "val/ant/a.jpg"])
    assert read(tmp_path, split="train").label_names == ("dog", "yak")
    assert read(tmp_path, split="val").label_names == ("dog", "yak", "ant")


@pytest.mark.parametrize(
    ("training", "other"),
    [
        ("trainlist01.txt", "testlist01.txt"),
        ("train_full.csv", "val.csv"),
        ("train/metadata.csv", "val/metadata.csv"),
    ],
)
def test_labels_numbered_without_the_training_split_get_a_warning(tmp_path, training, other):
    def warns(name, label="owl"):
        header = "" if name.endswith(".txt") else "path,label\n"
        write(tmp_path, {name: f"{header}a.jpg,{label}"})
        return "this split alone" in "".join(read(tmp_path / name).warnings)

    assert [warns(training), warns(other), warns(other, label=3)] == [False, True, False]


def test_a_validation_folder_with_all_the_classes_needs_no_warning(tmp_path):
    write(tmp_path, [f"{split}/{name}/a.jpg" for split in CLASSES for name in ("cat", "owl")])
    assert not read(tmp_path / "val").warnings
