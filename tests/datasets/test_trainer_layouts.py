import json

import pytest

import reelfeed as rf
from reelfeed.errors import ReelfeedError
from support.catalogs import catalog_of, video
from support.datasets import jsonl, make_tar, read, skipped, usable, write


def test_kohya(tmp_path):
    files = {"10_ohwx man/a.jpg": "", "10_ohwx man/b.jpg": "", "10_ohwx man/b.txt": "first\nsecond"}
    files |= {"2_my_style/c.png": "", "2_my_style/c.caption": "own", "0_off/d.jpg": "", "misc/e.jpg": ""}
    listing = read(write(tmp_path, files))
    assert listing.layout == "kohya"
    assert usable(listing) == {
        "10_ohwx man/a.jpg": ["ohwx man"],
        "10_ohwx man/b.jpg": ["first"],
        "2_my_style/c.png": ["own"],
    }
    assert list(usable(listing, "repeats").values()) == [10, 10, 2]
    assert list(usable(listing, "has_caption").values()) == [False, True, True]
    assert set(skipped(listing)) == {"0_off/d.jpg", "misc/e.jpg"}


@pytest.mark.parametrize(("repeats", "expected"), [(7, [3, 2, 2]), (2, [1, 1])])
def test_kohya_shows_as_many_regularisation_images_as_others(tmp_path, repeats, expected):
    listing = read(
        write(tmp_path, [f"img/{repeats}_ohwx man/a.jpg", *(f"reg/1_man/{name}.jpg" for name in "xyz")])
    )
    assert list(usable(listing, "repeats").values()) == [repeats, *expected]


@pytest.mark.parametrize("names", [["2024_trip"], ["01_intro", "10_end"]])
def test_dates_and_chapters_are_not_repeats(tmp_path, names):
    listing = read(write(tmp_path, [f"{name}/a.jpg" for name in names]))
    assert (listing.layout, set(listing.records["repeats"].to_pylist())) == ("folder", {1})


MUSUBI = """
[general]
resolution = [960, 540]
caption_extension = ".txt"
enable_bucket = true
batch_size = 4

[[datasets]]
image_directory = 'stills\\'
num_repeats = 3
enable_bucket = false

[[datasets]]
video_jsonl_file = "lists/metadata.jsonl"
cache_directory = "cache"
target_frames = [1, 25, 45]
frame_extraction = "uniform"
frame_sample = 4
source_fps = 30.0
"""


def test_musubi(tmp_path):
    files = {
        "stills/a.jpg": "",
        "stills/a.txt": "one\ntwo",
        "stills/b.jpg": "",
        "stills/c.jpg": "",
        "stills/c.txt": "",
    }
    files |= {
        "stills/deep/d.jpg": "",
        "v.mp4": "",
        "frames/1.png": "",
        "frames/2.png": "",
        "dataset.toml": MUSUBI,
    }
    files["lists/metadata.jsonl"] = jsonl(
        {"video_path": "v.mp4", "caption": "v"}, {"video_path": "frames", "caption": "f"}
    )
    write(tmp_path, files)
    for data in (tmp_path, tmp_path / "dataset.toml"):
        listing = read(data)
        assert listing.layout == "musubi"
        assert usable(listing) == {
            "stills/a.jpg": ["one\ntwo"],
            "stills/c.jpg": [""],
            "v.mp4": ["v"],
            "frames": ["f"],
        }
        assert list(usable(listing, "repeats").values()) == [3, 3, 1, 1]
        assert list(usable(listing, "group").values()) == [0, 0, 1, 1]
        assert set(skipped(listing)) == {"stills/b.jpg", "stills/deep/d.jpg"}
        assert listing.warnings == ("dataset.toml: these keys are not honoured: cache_directory.",)
    assert listing.groups == (
        {"height": 540, "width": 960, "upscale": True, "batch_size": 4},
        {
            "resolution": (720,),
            "upscale": True,
            "clips": "even",
            "frames": (1, 25, 45),
            "every_length": True,
            "clips_per_video": 4,
            "batch_size": 4,
        },
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[datasets]]\nimage_directory = "C:\\Users\\me"', "line 2.*single quotes"),
        ('[[datasets]]\nimage_directory = "gone"', "image_directory is 'gone'"),
        ('[[datasets]]\nimage_directory = "."\nnum_repeats = "ten"', "num_repeats must be.*'ten'"),
        ('[[datasets]]\nvideo_directory = "."\nframe_extraction = "tail"', "one of head, chunk"),
        ("[[datasets]]\nresolution = 512", "exactly one of image_directory"),
        ("[[directory]]\nnum_repeats = 1", "has no path"),
        ("epochs = 3", "not the training's"),
    ],
)
def test_mistakes_in_toml(tmp_path, text, message):
    with pytest.raises(ReelfeedError, match=message):
        read(write(tmp_path, {"d.toml": text}) / "d.toml")


DIFFUSION_PIPE = """
resolutions = [512, [1280, 720]]
enable_ar_bucket = true
min_ar = 0.5
frame_buckets = [1, 33]

[[directory]]
path = "listed"
num_repeats = 5
caption_prefix = "TOK, "

[[directory]]
path = "plain"
mask_path = "holes"
default_mask_file = "all.png"
skip_empty_caption = false
resolutions = [256]
enable_ar_bucket = false
"""


def test_diffusion_pipe(tmp_path):
    captions = {"a.jpg": ["one", "two"], "x/t.jpg": ["packed"], "gone.jpg": ["x"]}
    files = {
        "listed/a.jpg": "",
        "listed/a.txt": "ignored",
        "listed/b.jpg": "",
        "listed/captions.json": json.dumps(captions),
    }
    files |= {"listed/s.tar": make_tar({"x/t.jpg": b"t"}), "listed/cache/wan/latents.png": ""}
    files |= {
        "plain/c.mp4": "",
        "plain/c.txt": "one\ntwo",
        "plain/d.jpg": "",
        "holes/c.png": "",
        "all.png": "",
    }
    listing = read(write(tmp_path, files | {"d.toml": DIFFUSION_PIPE}) / "d.toml")
    assert listing.layout == "diffusion-pipe"
    assert usable(listing) == {
        "listed/a.jpg": ["TOK, one", "TOK, two"],
        "listed/s.tar/x/t.jpg": ["TOK, packed"],
        "plain/c.mp4": ["one\ntwo"],
        "plain/d.jpg": [""],
    }
    assert list(usable(listing, "repeats").values()) == [10, 5, 1, 1]
    assert list(usable(listing, "mask_location").values()) == [
        None,
        None,
        f"{tmp_path}/holes/c.png",
        f"{tmp_path}/all.png",
    ]
    assert set(skipped(listing)) == {"listed/a.txt", "listed/b.jpg", "gone.jpg"}
    assert listing.groups == (
        {"upscale": True, "resolution": (512, 960), "frames": (1, 33)},
        {"upscale": True, "height": 256, "width": 256, "frames": (1, 33)},
    )
    assert listing.warnings == ("d.toml: these keys are not honoured: min_ar.",)
    assert usable(read(tmp_path / "listed")) == {"a.jpg": ["one", "two"], "s.tar/x/t.jpg": ["packed"]}


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ("one\r\ntwo\r\nthree", ["one", "two", "three"]),
        ("\none\n\ntwo\nthree\n\n", ["one", "two", "three"]),
        ("one\n\nthree\n", ["one", "b", "three"]),
    ],
)
def test_paired_lists(tmp_path, prompts, expected):
    write(
        write(tmp_path, ["v/a.mp4", "v/b.mp4", "v/c.mp4"]),
        {"videos.txt": "v/a.mp4\nv\\b.mp4\nv/c.mp4\n", "prompt.txt": prompts},
    )
    for data in (tmp_path, tmp_path / "videos.txt"):
        listing = read(data)
        assert (listing.layout, skipped(listing)) == ("finetrainers", {})
        assert [captions[0] for captions in usable(listing).values()] == expected


def test_paired_lists_of_unequal_length_are_refused(tmp_path):
    write(tmp_path, {"a.mp4": "", "b.mp4": "", "videos.txt": "a.mp4\nb.mp4\n", "prompts.txt": "one\n"})
    with pytest.raises(ReelfeedError, match=r"videos\.txt lists 2 files, but prompts\.txt has 1"):
        read(tmp_path)


def test_nemo(tmp_path):
    files = dict.fromkeys(
        ["x/a.mp4", "y/a.mp4", "z/own.mp4", "z/bad.mp4", "z/no_caption.mp4", "w/p_sample1.jpg"], ""
    )
    files |= {f"{name}/meta.json": json.dumps([{"file_name": "a.mp4", "caption": name}]) for name in "xy"}
    files |= {"z/own.json": '{"Caption": "sidecar"}', "z/bad.json": '{\n"caption": }'}
    files["w/p_internvl.json"] = jsonl(
        {"file_name": "p_sample1.jpg", "internvl": "long"}, {"file_name": "gone.jpg"}
    )
    listing = read(write(tmp_path, files))
    assert listing.layout == "nemo"
    assert usable(listing) == {
        "w/p_sample1.jpg": ["long"],
        "x/a.mp4": ["x"],
        "y/a.mp4": ["y"],
        "z/no_caption.mp4": ["no caption"],
        "z/own.mp4": ["sidecar"],
    }
    assert set(skipped(listing)) == {"z/bad.mp4", "w/gone.jpg"}
    assert "z/bad.json, line 2" in skipped(listing)["z/bad.mp4"]


def test_json_sidecars_make_a_layout_only_with_captions(tmp_path):
    write(tmp_path, {"a.jpg": "", "a.json": '{"iso": 100, "long": "a cat"}'})
    assert read(tmp_path).layout == "folder"
    assert usable(read(tmp_path, caption_column="long")) == {"a.jpg": ["a cat"]}


def test_broken_json_captions_do_not_pass_in_silence(tmp_path):
    listing = read(write(tmp_path, {"a.jpg": "", "a.json": '{"caption": "a cat",}'}))
    assert "a.json, line 1: not valid JSON" in listing.warnings[0]
    with pytest.raises(ReelfeedError, match=r"captions\.json, line 1.*`layout='folder'`"):
        read(write(tmp_path, {"captions.json": '// mine\n{"a.jpg": ["a cat"]}'}))


@pytest.mark.parametrize(
    ("keys", "clips"),
    [
        ('frame_extraction = "head"', {(5, 0), (17, 0)}),
        ('frame_extraction = "chunk"', {(5, 0), (5, 5), (5, 10), (5, 15), (17, 0)}),
        ('frame_extraction = "slide"\nframe_stride = 8', {(5, 0), (5, 8), (5, 16), (17, 0)}),
        (
            'frame_extraction = "uniform"\nframe_sample = 3',
            {(5, 0), (5, 9), (5, 18), (17, 0), (17, 3), (17, 6)},
        ),
        ('frame_extraction = "full"', {(21, 0)}),
    ],
)
def test_a_plan_cuts_as_musubi_does(tmp_path, keys, clips):
    toml = f'[[datasets]]\nvideo_directory = "."\nresolution = [64, 48]\ntarget_frames = [5, 18, 41]\n{keys}'
    (group,) = read(write(tmp_path, {"d.toml": toml})).groups
    plan = rf.plan(catalog_of(video(23, 16), groups=(group,)), "wan2.1-t2v")
    starts = [round(16 * sample["start_seconds"]) for sample in plan.describe(range(len(plan)))]
    assert set(zip(plan.clips.frames.tolist(), starts, strict=True)) == clips
    assert plan.buckets[0, 1:].tolist() == [48, 64]


@pytest.mark.parametrize(
    ("data", "files", "warning"),
    [
        (
            "t.csv",
            {"t.csv": "video,caption,start_frame,end_frame\na.mp4,x,0,20"},
            "'start_frame', 'end_frame'",
        ),
        ("t.csv", {"t.csv": "video,caption,start,duration\na.mp4,x,0,0.5"}, "'duration' are not read"),
        (".", {"videos.txt": "a.mp4\na.mp4\na.mp4", "prompts.txt": "one\n\nthree\nmore"}, "blank lines"),
        (".", {"dataset/img/10_ohwx man/x.jpg": b""}, "`layout='kohya'`"),
        (
            "d.toml",
            {"d.toml": "resolutions = [512]\n[[directory]]\npath = '.'\nnum_repeats = 0.5", "a.txt": "x"},
            "0.5 counts as 1",
        ),
    ],
)
def test_what_may_have_been_meant_otherwise_gets_a_warning(tmp_path, data, files, warning):
    listing = read(write(tmp_path, {"a.mp4": b"", **files}) / data)
    assert warning in " ".join(listing.warnings)
    assert "a.mp4" in usable(listing)


SD_SCRIPTS = """
[general]
caption_extension = '.txt'
color_aug = true
[[datasets]]
resolution = 512
enable_bucket = true
num_repeats = 2
  [[datasets.subsets]]
  image_dir = '10_fox'
  class_tokens = 'a fox'
  [[datasets.subsets]]
  image_dir = 'others'
  class_tokens = 'an animal'
  is_reg = true
  num_repeats = 1
[[datasets]]
  [[datasets.subsets]]
  image_dir = 'tuned'
  metadata_file = 'meta.json'
  caption_suffix = 'at night'
"""


def test_sd_scripts(tmp_path):
    write(tmp_path, ["10_fox/a.jpg", "10_fox/b.jpg", "others/r.jpg", "tuned/c.png", "tuned/d.png"])
    described = {
        "c": {"caption": "an owl", "tags": "bird, brown"},
        f"{tmp_path}/tuned/d.png": {"tags": "hen"},
    }
    write(tmp_path, {"10_fox/a.txt": "asleep", "d.toml": SD_SCRIPTS, "meta.json": json.dumps(described)})
    for data in (tmp_path, tmp_path / "d.toml"):
        listing = read(data, trigger="zq")
        assert (listing.layout, skipped(listing)) == ("sd-scripts", {})
        assert list(usable(listing).values()) == [
            ["zq asleep"],
            ["zq a fox"],
            ["an animal"],
            ["zq an owl, bird, brown at night"],
            ["zq hen at night"],
        ]
        assert list(usable(listing, "repeats").values()) == [2, 2, 4, 1, 1]
        assert listing.groups == ({"resolution": (512,), "upscale": True}, {})
        assert listing.warnings == ("d.toml: these keys are not honoured: color_aug.",)
