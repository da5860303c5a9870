import json

import pytest

import reelfeed as rf
from support.datasets import jsonl, make_tar, read, skipped, usable, write

SOURCE = {"type": "image", "path": "a.png"}
TARGET = {"type": "image", "path": "b.png", "role": "target"}
TEXT = {"type": "text", "text": "make it red"}
EDIT = ["a.png", "make it red", ">b.png"]


def samples(listing):
    """Each sample's messages: a path or a text, with > before a target and ~ before a marked reference."""
    records, found = listing.records.to_pylist(), {}
    for message in listing.messages.to_pylist():
        caption = records[message["primary"]]["captions"][0]
        shown = message["text"] or caption if message["row"] is None else records[message["row"]]["path"]
        mark = ">" if message["is_target"] else "~" if message["is_paired"] is False else ""
        found.setdefault(message["primary"], []).append(mark + shown)
    return list(found.values())


def read_lines(root, *rows, **options):
    write(root, ["a.png", "b.png", "c.mp4"])
    return read(write(root, {"edits.jsonl": jsonl(*rows)}) / "edits.jsonl", **options)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SOURCE, TEXT, TARGET]},
        {"messages": [{"image": "a.png"}, {"text": "make it red"}, {"Image": "B.PNG", "target": "TRUE"}]},
        {"messages": [SOURCE, {"type": "image", "path": "b.png", "has_loss": 1}], "caption": "make it red"},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image", "image": "a.png"}, TEXT]},
                {"role": "assistant", "content": [{"type": "image", "image": "b.png"}]},
            ]
        },
        {
            "inputs": json.dumps([{"type": "special_token"}, {"type": "image"}, TEXT, {"type": "image_gen"}]),
            "images": [{"image_path": "a.png"}, {"image_path": "b.png"}],
        },
        {"source_file_name": "a.png", "target_file_name": "b.png", "text": "make it red"},
        {"edited_image_file_name": "b.png", "original_image_file_name": "a.png", "prompt": "make it red"},
        {"file_name": "b.png", "conditioning_file_names": ["a.png"], "caption": "make it red"},
        {"media_path": "b.png", "reference_path": "a.png", "caption": "make it red"},
        {"source_path": "a.png", "target_path": "b.png", "caption": "make it red"},
        {"original_image": "a.png", "edited_image": "b.png", "caption": "make it red"},
        {"before_path": "a.png", "after_path": "b.png", "caption": "make it red"},
        {"input_image": "a.png", "edited_image": "b.png", "caption": "make it red"},
        {"image": "b.png", "conditioning_image": "['a.png']", "caption": "make it red"},
        {"image_path": "b.png", "control_path": "a.png", "caption": "make it red"},
    ],
)
def test_every_spelling_gives_the_same_sample(tmp_path, row):
    listing = read_lines(tmp_path, row)
    assert samples(listing) == [EDIT]
    assert not skipped(listing)
    is_loose = not {
        "reference_path",
        "target_path",
        "edited_image",
        "after_path",
        "conditioning_image",
    }.isdisjoint(row)
    assert ["`path_column`" in each for each in listing.warnings] == [True] * is_loose


def test_order_roles_and_tasks_are_kept(tmp_path):
    answer = {"role": "assistant", "content": "Done."}
    reference = {"type": "video", "path": "c.mp4", "role": "reference"}
    listing = read_lines(
        tmp_path,
        {"task": "RV2V$web", "messages": [TEXT, TARGET, reference, {"text": "slowly"}, answer]},
        {"messages": [SOURCE, TEXT, TARGET]},
        caption_prefix="zx",
    )
    assert samples(listing) == [
        ["zx make it red", ">b.png", "~c.mp4", "slowly", ">Done."],
        ["a.png", "zx make it red", ">b.png"],
    ]
    assert listing.records["captions"][0].as_py() == ["zx make it red slowly"]
    assert listing.messages["task"].to_pylist() == ["rv2v"] * 5 + [None] * 3


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [SOURCE, TEXT]}, "no target"),
        ({"messages": [{**SOURCE, "path": "gone.png"}, TARGET]}, "no file 'gone.png'"),
        (
            {"messages": [{"type": "image"}, {"type": "image_gen"}], "images": ["a.png"]},
            "counts do not match",
        ),
        ({"messages": [{"type": "image_gen"}], "images": ["a.png", "b.png"]}, "counts do not match"),
        ({"messages": [{"type": "audio"}, TARGET]}, "type 'audio'"),
        ({"messages": [{**SOURCE, "role": "traget"}, TARGET]}, "role 'traget'"),
        ({"messages": [{**SOURCE, "has_loss": "maybe"}, TARGET]}, "'maybe'"),
        ({"messages": [{"type": "text", "text": 5}, TARGET]}, "5 as 'text'"),
        ({"messages": [SOURCE] * 64 + [TARGET]}, "limit is 64"),
        ({"messages": "a.png"}, "not JSON"),
        ({"messages": []}, "no target"),
        ({"caption": "nothing else"}, "not a list"),
    ],
)
def test_a_bad_line_costs_only_its_sample(tmp_path, row, words):
    listing = read_lines(tmp_path, {"messages": [SOURCE, TEXT, TARGET]}, row)
    assert samples(listing) == [EDIT]
    [reason] = skipped(listing).values()
    assert "edits.jsonl, line 2" in reason and words in reason


def test_columns_of_a_hugging_face_folder(tmp_path):
    table = "ref_file_name,input_file_name,output_file_name,text,task\n"
    table += "r.png,a.png,b.png,one,\n,,c.png,two,\n,,d.png,three,t2i\n,e.png,,four,\n"
    write(tmp_path, [f"{name}.png" for name in "rabcde"])
    listing = read(write(tmp_path, {"metadata.csv": table}))
    assert samples(listing) == [["~r.png", "a.png", "one", ">b.png"], ["three", ">d.png"]]
    assert "source is missing" in skipped(listing)["c.png"]
    assert "belongs to is skipped" in skipped(listing)["e.png"]
    assert "line 5: the sample has no target" in skipped(listing)["metadata.csv"]


def test_a_column_of_unknown_use_needs_the_target_named(tmp_path):
    row = {"file_name": "b.png", "depth_file_name": "a.png", "text": "make it red"}
    plain = read_lines(tmp_path, row)
    assert plain.messages is None and "'depth_file_name' is not read" in plain.warnings[0]
    assert samples(read_lines(tmp_path, row, path_column="file_name")) == [EDIT]


@pytest.mark.parametrize(
    "column",
    [
        {"source_video": "c.mp4"},
        {"depth_path": "a.png"},
        {"output_path": "a.png"},
        {"original_image": "a.png"},
        {"ref_path": "b.pt"},
    ],
)
def test_other_columns_of_paths_are_named(tmp_path, column):
    listing = read_lines(tmp_path, {"path": "b.png", "text": "red", **column})
    [warning], [key] = listing.warnings, column
    assert listing.messages is None and key in warning


def test_a_row_with_an_empty_loose_column_stays_a_plain_sample(tmp_path):
    rows = {"path": "a.png", "text": "plain"}, {"path": "b.png", "text": "red", "control_image": "a.png"}
    listing = read_lines(tmp_path, *rows)
    assert samples(listing) == [["plain", ">a.png"], ["a.png", "red", ">b.png"]]
    [warning] = listing.warnings
    assert "'path' from 'control_image'" in warning and "`path_column`" in warning
    assert read_lines(tmp_path, *rows, path_column="path").messages is None


def test_the_trigger_goes_once_into_a_sample_of_several_texts(tmp_path):
    rows = [{"messages": [TEXT, SOURCE, {"text": text}, TARGET]} for text in ("slowly", "as [trigger]")]
    assert samples(read_lines(tmp_path, *rows, trigger="zx")) == [
        ["zx make it red", "a.png", "slowly", ">b.png"],
        ["make it red", "a.png", "as zx", ">b.png"],
    ]


def test_the_media_of_one_tar_key_are_one_sample(tmp_path):
    members = dict.fromkeys(["0.source.jpg", "0.ref.png", "0.target.jpg", "0.mask.png", "0.depth.png"], b"x")
    members |= dict.fromkeys(["1.control.jpg", "1.jpg", "2.source.jpg", "3.jpg", "3.mp4"], b"x")
    members |= {f"{key}.txt": b"snow" for key in range(4)}
    listing = read(write(tmp_path, {"t.tar": make_tar(members)}))
    assert samples(listing) == [
        ["t.tar/0.source.jpg", "~t.tar/0.ref.png", "snow", ">t.tar/0.target.jpg"],
        ["t.tar/1.control.jpg", "snow", ">t.tar/1.jpg"],
        ["snow", ">t.tar/3.mp4"],
    ]
    assert usable(listing, "mask_location")["t.tar/0.target.jpg"].startswith("bytes://")
    assert set(skipped(listing)) == {"t.tar/0.depth.png", "t.tar/2.source.jpg", "t.tar/3.jpg"}
    assert listing.warnings == ("Tar members with these endings are not read: .depth.png, .jpg.",)


def test_controls_pair_by_exact_stem(tmp_path):
    targets = ["a1.png", "a10.png", "b.jpg", "c.png", "c_0.png", "lone.png", "twice.png"]
    controls = ["a1.png", "a10_0.png", "a10_10.png", "a10_2.png", "B.png", "b_0001.mp4", "c_0.png", "c_1.png"]
    controls += ["a100.png", "twice.jpg", "twice.webp"]
    write(tmp_path, [*targets, *(f"control/{name}" for name in controls)])
    listing = read(tmp_path, control=tmp_path / "control")

    paired = {
        sample[-1]: [path.removeprefix("control/") for path in sample[:-2]] for sample in samples(listing)
    }
    assert paired == {
        ">a1.png": ["a1.png"],
        ">a10.png": ["a10_0.png", "a10_2.png", "a10_10.png"],
        ">b.jpg": ["B.png", "b_0001.mp4"],
        ">c.png": ["c_1.png"],
        ">c_0.png": ["c_0.png"],
    }
    reasons = skipped(listing)
    assert "source is missing" in reasons["lone.png"] and "both fit" in reasons["twice.png"]
    assert "fits no target" in reasons["control/a100.png"]
    assert "skip a number" in listing.warnings[0]
    assert len(usable(listing)) + len(reasons) == len(targets) + len(controls)


def test_a_target_that_is_left_out_hands_its_control_to_no_other(tmp_path):
    write(tmp_path, [f"{folder}/{name}.png" for folder in ("data", "control") for name in ("a", "a_0")])
    write(tmp_path, {"edits.csv": "path,keep\na_0.png,no"})
    listing = read(tmp_path / "data", control=tmp_path / "control", edits=tmp_path / "edits.csv")
    assert [sample[:-2] for sample in samples(listing)] == [[f"{tmp_path}/control/a.png"]]
    assert "it belongs to is skipped" in skipped(listing)[f"{tmp_path}/control/a_0.png"]


def test_a_folder_that_is_left_out_whole_takes_no_control_from_a_target(tmp_path):
    write(tmp_path, ["data/x/a.png", "data/depth/a_0.png", "control/a_0.png", "control/a_1.png"])
    write(tmp_path, {"subset.txt": "x/a.png"})
    listing = read(tmp_path / "data", control=tmp_path / "control", subset_file=tmp_path / "subset.txt")
    assert [sample[:-2] for sample in samples(listing)] == [[f"{tmp_path}/control/a_{n}.png" for n in "01"]]


def test_controls_follow_subfolders_and_refuse_to_guess(tmp_path):
    write(tmp_path, ["data/x/a.png", "data/y/a.png", "data/x/b.png", "data/y/b.png", "data/x/c.png"])
    write(tmp_path, ["control/x/a.png", "control/y/a.png", "control/b.png", "control/c.png"])
    listing = read(tmp_path / "data", control=tmp_path / "control")
    assert [(sample[0].partition("control/")[2], sample[-1]) for sample in samples(listing)] == [
        ("x/a.png", ">x/a.png"),
        ("c.png", ">x/c.png"),
        ("y/a.png", ">y/a.png"),
    ]
    assert "in doubt" in skipped(listing)["y/b.png"]


@pytest.mark.parametrize(("control", "words"), [("nowhere", "no folder"), (".", "holds the targets too")])
def test_a_wrong_control_folder_is_refused(tmp_path, control, words):
    with pytest.raises(rf.ReelfeedError, match=words):
        read(write(tmp_path, ["a.png"]), control=tmp_path / control)


@pytest.mark.parametrize(
    ("config", "mark"),
    [
        ("[[datasets]]\nimage_directory='t'\ncontrol_directory='c'\n[[datasets]]\nimage_directory='p'", ""),
        (
            "[[datasets]]\nimage_directory='t'\ncontrol_directory='c'\ncontrol_resolution=[64, 64]\n"
            "[[datasets]]\nimage_directory='p'",
            "~",
        ),
        ("[[directory]]\npath='t'\ncontrol_path='c'\n[[directory]]\npath='p'", ""),
    ],
)
def test_control_keys_of_other_trainers(tmp_path, config, mark):
    files = {"t/a.png": "", "t/a.txt": "edit", "c/a.png": "", "p/b.png": "", "p/b.txt": "plain"}
    listing = read(write(tmp_path, {**files, "data.toml": config}) / "data.toml")
    assert samples(listing) == [[f"{mark}c/a.png", "edit", ">t/a.png"], ["plain", ">p/b.png"]]


def test_musubi_lines_with_numbered_controls_and_targets(tmp_path):
    keys = {"control_path_10": "c", "control_path_2": "b", "image_path_0": "x", "image_path_1": "y"}
    row = {key: f"{name}.png" for key, name in keys.items()} | {"caption": "edit"}
    write(tmp_path, [f"{name}.png" for name in "bcxy"])
    write(tmp_path, {"list.jsonl": jsonl(row), "data.toml": "[[datasets]]\nimage_jsonl_file='list.jsonl'"})
    assert samples(read(tmp_path / "data.toml")) == [["b.png", "c.png", "edit", ">x.png", ">y.png"]]


def test_an_edit_is_never_taken_for_a_plain_sample_in_silence(tmp_path):
    rows = [{"input_image": "a.png", "edited_file_name": "b.png"}, {"edited_file_name": "c.png"}]
    assert len(samples(read_lines(tmp_path, *(row | {"text": "blue"} for row in rows)))) == 1
    listing = read_lines(tmp_path, {"image": "a.png", "edited_image": "b.png", "text": "red"})
    assert "rename the first column to 'source_file_name'" in " ".join(listing.warnings)
    assert len(samples(read_lines(tmp_path, {"source_file_name": "a.png", "edited_image": "b.png"}))) == 1
