"""V-JEPA 2's signatures and layouts, as its loops, transforms and collator rely on them."""

import inspect
import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import reelfeed as rf
from reelfeed.compat.vjepa2 import init_data, init_data_miniimagenet
from support.media import frame_indices, make_frame, psnr, write_image, write_video
from support.streams import plain_decode

SIGNATURE = """batch_size transform=None shared_transform=None data='ImageNet' collator=None pin_mem=True
num_workers=8 world_size=1 rank=0 root_path=None image_folder=None training=True drop_last=True
subset_file=None clip_len=None dataset_fpcs=None frame_sample_rate=None duration=None fps=None num_clips=1
random_clip_sampling=True allow_clip_overlap=False filter_short_videos=False filter_long_videos=1000000000
datasets_weights=None persistent_workers=False deterministic=True log_dir=None"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Video n has the label n. `a.csv` lists 0 to 4, and `b.csv` lists 5 to 8, which are upright."""
    folder = tmp_path_factory.mktemp("vjepa2")
    for number in range(9):
        write_video(folder / f"{number}.mp4", 20, *((64, 48) if number < 5 else (34, 60)), tint=number)
    for name, numbers in (("a", range(5)), ("b", range(5, 9))):
        (folder / f"{name}.csv").write_text("".join(f"{folder}/{n}.mp4 {n}\n" for n in numbers))
    return folder


def videos(folder, lists="ab", **options):
    defaults = {"batch_size": 3, "num_workers": 0, "frame_sample_rate": 2, "collator": list}
    lengths = {} if "clip_len" in options else {"dataset_fpcs": [4, 2][: len(lists)]}
    paths = {"data": "VideoDataset", "root_path": [str(folder / f"{name}.csv") for name in lists]}
    return init_data(**defaults | lengths | paths | options)


def draw(clip=None):
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def with_draws(items):
    return [(clips, label, np.array(indices).tolist()) for clips, label, indices in items], draw()


def labels(loader):
    return [item[1] for batch in loader for item in batch]


def test_the_signatures():
    parameters = inspect.signature(init_data).parameters.values()
    assert [str(each.replace(annotation=each.empty)) for each in parameters] == SIGNATURE.split()
    assert list(inspect.signature(init_data_miniimagenet).parameters)[:2] == [
        "batch_size",
        "path_miniimagenet",
    ]


def test_items_hold_whole_frames_and_a_batch_mixes_lengths(folder):
    loader, _ = videos(folder, num_clips=2)
    batches = list(loader)
    assert list(map(len, batches)) == [3] * len(loader) == [3, 3, 3]
    assert any({len(indices[0]) for _, _, indices in batch} == {2, 4} for batch in batches)
    assert sorted(labels(batches)) == list(range(9))
    for clips, label, indices in (item for batch in batches for item in batch):
        plain = plain_decode(folder / f"{label}.mp4").transpose(0, 2, 3, 1)
        assert (type(clips), type(indices), len(clips)) == (list, list, 2)
        for clip, numbers in zip(clips, indices, strict=True):
            assert (clip.dtype, clip.flags.c_contiguous, numbers.dtype) == (np.uint8, True, np.int64)
            assert frame_indices(clip.transpose(0, 3, 1, 2)) == numbers.tolist()
            assert psnr(clip, plain[numbers]) > 33


def test_the_layout_of_an_evaluation(folder):
    """Clips, then views, and every video once."""

    def views(clip):
        return [torch.tensor(clip[:, :8, left : left + 8]).permute(3, 0, 1, 2) for left in (0, 8, 16)]

    options = {"clip_len": 4, "num_clips": 2, "drop_last": False, "collator": None, "batch_size": 4}
    batches = list(
        videos(folder, transform=views, shared_transform=lambda video: video[..., :2], **options)[0]
    )
    assert sorted(torch.cat([batch[1] for batch in batches]).tolist()) == list(range(9))
    clips, targets, indices = batches[0]
    assert [[view.shape for view in clip] for clip in clips] == [[(len(targets), 2, 4, 8, 8)] * 3] * 2
    assert [each.shape for each in indices] == [(len(targets), 4)] * 2


def test_frame_numbers_are_the_originals(tmp_path):
    cases = json.loads((Path(__file__).parents[1] / "golden/vjepa_clips.json").read_text())["cases"]
    cases = [
        case for case in cases if (case["video_frames"], case["video_fps"]) == (100, 30) and "clips" in case
    ]
    assert len(cases) > 2
    write_video(tmp_path / "0.mp4", 100, 16, 16, fps=30)
    (tmp_path / "a.csv").write_text("0.mp4 0\n")
    for case in cases:
        [[(_, _, indices)]], _ = videos(
            tmp_path,
            "a",
            batch_size=1,
            random_clip_sampling=False,
            clip_len=case["frames_per_clip"],
            frame_sample_rate=case.get("frame_step"),
            **{name: case.get(name) for name in ("fps", "duration", "num_clips", "allow_clip_overlap")},
        )
        assert np.array(indices).tolist() == case["clips"]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_global_draws_repeat_with_any_workers_and_leave_the_loops_own_alone(folder, is_persistent):
    options = {"transform": draw, "collator": with_draws}
    children = set(psutil.Process().children())
    loader, _ = videos(folder, num_workers=2, persistent_workers=is_persistent, **options)
    expected = list(loader)
    assert len(set(psutil.Process().children()) - children) == 2 * is_persistent
    loader.close()
    assert len({number for items, _ in expected for clips, _, _ in items for number in clips[0]}) == 27

    def own_draws(batches):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [(batch, draw()) for batch in batches]

    assert own_draws(videos(folder, **options)[0]) == own_draws(expected)


def test_a_loop_like_the_originals_resumes_after_any_step_and_never_repeats_a_draw(folder):
    def run(first_step, state=None, steps_per_epoch=7):
        loader, sampler = videos(folder, transform=draw, collator=with_draws, datasets_weights=[1, 2])
        if state:
            loader.load_state_dict(json.loads(state))
        sampler.set_epoch(first_step // steps_per_epoch)
        batches = iter(loader)
        for step in range(first_step, 11):
            if (batch := next(batches, None)) is None:
                sampler.set_epoch(step // steps_per_epoch)
                batch = next(batches := iter(loader))
            yield batch, json.dumps(loader.state_dict())

    whole = list(run(0))
    order = [[label for _, label, _ in items] for (items, _), _ in whole]
    assert order[:3] == order[3:6] != order[8:]
    assert sum(label < 5 for batch in order[:3] for label in batch) == 3
    assert len({clips[0][0] for (items, _), _ in whole for clips, _, _ in items}) == 33
    for step in (2, 3, 4, 6, 8, 9):
        assert list(run(step, whole[step - 1][1])) == whole[step:]


@pytest.mark.parametrize(("drop_last", "num_seen"), [(True, 8), (False, 9)])
def test_ranks_get_equally_many_batches_of_real_samples(folder, drop_last, num_seen):
    loaders = [
        videos(folder, batch_size=2, rank=rank, world_size=2, drop_last=drop_last)[0] for rank in (0, 1)
    ]
    first, second = map(list, loaders)
    assert len(first) == len(second) == len(loaders[0])
    assert len(set(labels(first + second))) == num_seen
    assert len(labels(first + second)) == num_seen + sum(loader.stats()["repeats"] for loader in loaders)


def test_a_state_goes_on_with_more_ranks_and_every_rank_gets_new_samples(folder):
    loader, _ = videos(folder, batch_size=1)
    seen = labels(itertools.islice(loader, 3))
    for rank in range(3):
        resumed, sampler = videos(folder, batch_size=1, rank=rank, world_size=3)
        with pytest.raises(rf.SettingsError, match="allow_changes"):
            resumed.load_state_dict(loader.state_dict())
        resumed.load_state_dict(loader.state_dict(), allow_changes=True)
        sampler.set_epoch(5)
        seen += labels(resumed)
    assert sorted(seen) == list(range(9))


def test_an_error_in_the_transform_is_no_end_of_the_data(folder):
    batches = iter(videos(folder, transform=lambda clip: 1 / 0)[0])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_bad_files_are_named_and_never_shown(folder, tmp_path, caplog):
    for number in range(4):
        shutil.copy(folder / f"{number}.mp4", tmp_path)
    write_video(tmp_path / "4.mp4", 3)
    (tmp_path / "a.csv").write_text("".join(f"{number}.mp4 {number}\n" for number in range(6)))
    calls = []
    loader, _ = videos(
        tmp_path, "a", batch_size=2, filter_short_videos=True, collator=lambda x: calls.append(x) or x
    )
    assert all(text in caplog.text for text in ("4.mp4", "filter_short_videos=False", "5.mp4"))
    (tmp_path / "0.mp4").unlink()
    found = labels(loader)
    assert (len(found), set(found), len(calls), loader.stats()["failures"]) == (4, {1, 2, 3}, 2, 1)


@pytest.mark.parametrize(
    ("lines", "label"),
    [("a.png 7", 7), ("a.png::a red kite", "a red kite"), ("a.png cat", "cat"), ("a.png 0.5", 0.5)],
)
def test_an_image_becomes_a_clip_and_labels_stay_as_written(tmp_path, lines, label):
    write_image(tmp_path / "a.png", 33, 21)
    (tmp_path / "a.csv").write_text(lines)
    [[([clip], found, [indices])]], _ = videos(tmp_path, "a", batch_size=1, root_path=str(tmp_path / "a.csv"))
    np.testing.assert_array_equal(clip, [make_frame(0, 33, 21)] * 4)
    assert (found, indices.tolist()) == (label, [0, 1, 2, 3])


def test_imagenet_and_mini_imagenet(tmp_path, caplog):
    names = ["train/n2/n2_0.png", "train/n1/n1_1.png", "train/n1/n1_2.png", "val/n2/3.png", "val/n1/4.png"]
    for number, name in enumerate(names):
        write_image(tmp_path / "in1k" / name, 20 + number, 10, index=number)
        write_image(tmp_path / f"mini/images/{number}.png", 20 + number, 10, index=number)
    (tmp_path / "mini/train.csv").write_text("filename,label\n0.png,n2\n1.png,n1\n2.png,n1\n")
    (tmp_path / "mini/val.csv").write_text("filename,label\n3.png,n2\n4.png,n1\n")
    (tmp_path / "subset.txt").write_text("n1_2.png\nn2_0.png\n")

    def number_of(image):
        assert (type(image), image.mode) == (Image.Image, "RGB")
        np.testing.assert_array_equal(image, make_frame(image.width - 20, *image.size))
        return image.width - 20

    def read(function, *arguments, **options):
        loader, _ = function(2, *arguments, transform=number_of, num_workers=0, drop_last=False, **options)
        return sorted(
            pair for images, targets in loader for pair in zip(images.tolist(), targets.tolist(), strict=True)
        )

    where = {"root_path": tmp_path, "image_folder": "in1k/"}
    for training, expected in ((True, [(0, 1), (1, 0), (2, 0)]), (False, [(3, 1), (4, 0)])):
        assert read(init_data, training=training, **where) == expected
        for path in ("mini", "in1k"):
            assert read(init_data_miniimagenet, tmp_path / path, training=training) == expected
    assert read(init_data, subset_file=tmp_path / "subset.txt", **where) == [(0, 1), (2, 0)]
    assert not caplog.text
    read(init_data, fps=4, **where)
    assert "`fps` has no effect" in caplog.text
    with pytest.raises(rf.SettingsError, match="`shared_transform`"):
        read(init_data, shared_transform=draw, **where)
    with pytest.raises(rf.SettingsError, match="`root_path`"):
        read(init_data_miniimagenet, tmp_path / "mini", root_path="a")


@pytest.mark.parametrize(
    "options",
    [
        {"data": "Kinetics"},
        {"root_path": None},
        {"subset_file": "a.txt"},
        {"fps": 4},
        {"frame_sample_rate": 0},
        {"dataset_fpcs": [4]},
        {"dataset_fpcs": [4, 0]},
        {"datasets_weights": [1]},
        {"datasets_weights": [1, -1]},
        {"num_workers": -1},
        {"collator": "nemo"},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_its_name(folder, options):
    with pytest.raises(rf.SettingsError, match=f"`{next(iter(options))}`"):
        videos(folder, **options)
