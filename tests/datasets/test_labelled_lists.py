import numpy as np
import pytest

from reelfeed.errors import ReelfeedError, SettingsError
from support.datasets import read, skipped, usable, write

MEDIA = ["run 2/take 1.mp4", "b.mp4", "frames 7/0001.jpg", "frames 7/0002.jpg"]


@pytest.mark.parametrize("gap", [" ", "::", "\t", ",", " :: ", "  "])
def test_path_label_lists(tmp_path, gap):
    lines = [f"run 2/take 1.mp4{gap}3", "", f"{tmp_path}/b.mp4{gap}0", f"frames 7{gap}12", f"gone.mp4{gap}1"]
    listing = read(write(write(tmp_path, MEDIA), {"train.csv": "\r\n".join(lines)}) / "train.csv")
    assert listing.layout == "label-list"
    assert usable(listing, "label") == {"run 2/take 1.mp4": 3, "b.mp4": 0, "frames 7": 12}
    assert "train.csv, line 5" in skipped(listing)["gone.mp4"]


def test_captions_after_two_colons_are_not_split_on_spaces(tmp_path):
    write(write(tmp_path, MEDIA), {"t.csv": "b.mp4::a red fox\nrun 2/take 1.mp4::a grey dog\n"})
    assert usable(read(tmp_path / "t.csv")) == {"b.mp4": ["a red fox"], "run 2/take 1.mp4": ["a grey dog"]}


def test_named_labels_and_bare_paths(tmp_path):
    write(
        write(tmp_path, MEDIA),
        {"names.txt": "b.mp4 walk\nrun 2/take 1.mp4 run\n", "bare.txt": "b.mp4\nrun 2/take 1.mp4\n"},
    )
    listing = read(tmp_path / "names.txt")
    assert (usable(listing, "label"), listing.label_names) == (
        {"b.mp4": 1, "run 2/take 1.mp4": 0},
        ("run", "walk"),
    )
    assert usable(read(tmp_path / "bare.txt"), "label") == {"b.mp4": None, "run 2/take 1.mp4": None}


def test_one_mistyped_label_does_not_renumber_the_rest(tmp_path):
    write(write(tmp_path, ["a.mp4", "b.mp4", "c.mp4"]), {"t.csv": "a.mp4 7\nb.mp4 1O\nc.mp4 30\n"})
    listing = read(tmp_path / "t.csv")
    assert usable(listing, "label") == {"a.mp4": 7, "c.mp4": 30}
    assert "line 2: the label '1O'" in skipped(listing)["b.mp4"]


def test_paths_may_start_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"data/a.mp4": "", "lists/t.csv": "data/a.mp4 1\n"}))
    assert usable(read("lists/t.csv"), "location") == {f"{tmp_path}/data/a.mp4": f"{tmp_path}/data/a.mp4"}


@pytest.mark.parametrize("dtype", [str, bytes])
def test_npy_lists(tmp_path, dtype):
    np.save(write(tmp_path, MEDIA) / "t.npy", np.array(["b.mp4", "run 2/take 1.mp4"], dtype))
    assert usable(read(tmp_path / "t.npy"), "label") == {"b.mp4": 0, "run 2/take 1.mp4": 0}


@pytest.mark.parametrize(
    "array", [np.array(["b.mp4"], object), np.arange(3), np.array([["a", "1"], ["b", "2"]])]
)
def test_pickles_and_other_arrays_are_refused(tmp_path, array):
    np.save(tmp_path / "t.npy", array)
    with pytest.raises(ReelfeedError, match="dtype=str"):
        read(tmp_path / "t.npy")


@pytest.fixture
def imagenet(tmp_path):
    files = ["train/n02/n02_1.JPEG", "train/n02/n02_2.JPEG", "train/n01/n01_1.JPEG", "val/n02/v_1.JPEG"]
    return write(tmp_path / "imagenet", files)


def test_imagenet_splits_share_their_labels(imagenet):
    train, val = read(imagenet), read(imagenet, split="validation")
    assert (train.layout, train.label_names) == ("imagenet", ("n01", "n02"))
    assert list(usable(train, "label").values()) == [0, 1, 1]
    assert list(skipped(train)) == ["val"]
    assert usable(val, "label") == {"val/n02/v_1.JPEG": 1}
    assert len(usable(read(imagenet, split="all"))) == 4
    with pytest.raises(SettingsError, match="train, val, all"):
        read(imagenet, split="test")


def test_imagenet_subset(imagenet, tmp_path):
    write(tmp_path, {"1percent.txt": "n02_2.JPEG\n\nn09_9.JPEG\n"})
    listing = read(imagenet, subset_file=tmp_path / "1percent.txt")
    assert usable(listing, "label") == {"train/n02/n02_2.JPEG": 1}
    assert "line 3" in skipped(listing)["n09_9.JPEG"]


def test_captions_keep_a_tree_with_splits_a_folder(imagenet):
    write(imagenet, {"train/n01/n01_1.txt": "a tench"})
    listing = read(imagenet)
    assert (listing.layout, len(usable(listing))) == ("folder", 4)
    assert "`split`" in listing.warnings[0]
    assert list(usable(read(imagenet, split="val"))) == ["val/n02/v_1.JPEG"]


def test_mini_imagenet(tmp_path):
    lists = {"train.csv": "filename,label\nb.jpg,n02\na.jpg,n01\n", "test.csv": "filename,label\nc.jpg,n07\n"}
    write(write(tmp_path, ["images/a.jpg", "images/b.jpg", "images/c.jpg"]), lists)
    listing = read(tmp_path)
    assert (listing.layout, usable(listing, "label")) == (
        "mini-imagenet",
        {"images/b.jpg": 1, "images/a.jpg": 0},
    )
    assert set(skipped(listing)) == {"test.csv", "images/c.jpg"}
    assert usable(read(tmp_path, split="test"), "label") == {"images/c.jpg": 2}


def test_mini_imagenet_as_class_folders(tmp_path):
    listing = read(write(tmp_path, ["n02/a.jpg", "n01/b.jpg"]), layout="mini-imagenet")
    assert usable(listing, "label") == {"n01/b.jpg": 0, "n02/a.jpg": 1}


def test_a_count_of_frames_before_the_label(tmp_path):
    write(write(tmp_path, [*MEDIA, "41/1.jpg"]), {"t.txt": "frames 7 2 3\n41 1 0\ngone 9 1"})
    listing = read(tmp_path / "t.txt")
    assert (usable(listing, "label"), listing.warnings) == ({"frames 7": 3, "41": 0}, ())
    assert "frames 7" in read(write(tmp_path, {"t.txt": "frames 7 5 3"}) / "t.txt").warnings[0]


def test_kinetics_clips_that_are_cut_already_are_used_whole(tmp_path):
    rows = "label,youtube_id,time_start,time_end,split\nrow,-A_b,30,40,val\nski,Cd,0,10,val\nski,Ef,5,15,val"
    write(
        write(tmp_path, ["row/-A_b_000030_000040.mp4", "ski/Cd_000000_000010.mp4", "Ef.mp4"]),
        {"val.csv": rows},
    )
    for data in (tmp_path, tmp_path / "val.csv"):
        assert usable(read(data), "end_seconds") == {
            "row/-A_b_000030_000040.mp4": None,
            "ski/Cd_000000_000010.mp4": None,
            "Ef.mp4": 15,
        }


def test_kinetics_lists_in_a_folder_of_their_own(tmp_path):
    rows = "label,youtube_id,time_start,time_end\nrow,a,30,40"
    write(tmp_path, {"annotations/train.csv": rows, "train/a_000030_000040.mp4": ""})
    assert usable(read(tmp_path), "end_seconds") == {"train/a_000030_000040.mp4": None}
