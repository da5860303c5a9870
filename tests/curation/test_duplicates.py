import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from reelfeed.curation.duplicates import find_copies
from reelfeed.curation.fingerprints import VideoPrinter, excerpt, fingerprint_still
from reelfeed.curation.neighbours import earlier_neighbours
from reelfeed.errors import StorageError
from support.scenery import pan, resized, scenery, through_jpeg, written


def search(fingerprints, **facts):
    count = len(fingerprints)
    defaults = {
        "names": pa.array([f"{row:05}" for row in range(count)], pa.string()),
        "has_caption": np.zeros(count),
    }
    defaults |= dict.fromkeys(("pixels", "sharpness", "size_bytes"), np.ones(count))
    copies = find_copies(lambda row: fingerprints[row] or b"", **defaults | facts)
    return copies.group.tolist(), copies.keeper.tolist()


def stills(*pictures):
    """Each is grey or RGB."""
    return [fingerprint_still(planes_of(through_jpeg(picture.astype(np.uint8)))) for picture in pictures]


def planes_of(picture):
    return np.stack(Image.fromarray(picture).convert("YCbCr").split())


def add(printer, frames, seconds):
    planes = np.array([planes_of(frame) for frame in frames.astype(np.uint8)])
    printer.add(planes[:, 0], planes[:, 1:, ::2, ::2], seconds)


def video(frames, seconds=None, box=(0, 0, 1, 1)):
    printer = VideoPrinter()
    add(printer, frames, np.arange(len(frames)) / 24 if seconds is None else seconds)
    return printer.finish(box)


def with_logo(pictures):
    pictures, (height, width) = pictures.copy(), pictures.shape[-2:]
    pictures[..., height // 20 : height // 6, width // 20 : width // 5] = 255
    return pictures


def test_altered_stills_join_their_original():
    changes = [
        lambda picture: picture,
        lambda picture: through_jpeg(picture, 15),
        lambda picture: resized(picture, 0.4),
        lambda picture: 20 + 200 * (picture / 255) ** 1.5,
        lambda picture: np.pad(picture, ((40, 40), (0, 0)), constant_values=255),
        lambda picture: picture[8:, 3:-9],
        with_logo,
    ]
    group, keeper = search(stills(*(change(scenery(seed)) for change in changes for seed in range(3))))
    assert group == keeper == [0, 1, 2] * len(changes)


def test_plain_pictures_are_told_apart_by_their_print():
    white = np.full((360, 480), 255, np.uint8)
    slide = white.copy()
    slide[:70] = 40
    pictures = [written(white, f"Chapter {number}", (240, 180), 28, 0) for number in (6, 8, 9, 16, 18)]
    pictures += [written(slide, f"Sales {verb} in May", (240, 200), 24, 0) for verb in ("rose", "fell")]
    pictures += [written(slide, f"Page {number}", (420, 335), 24, 0) for number in (12, 47)]
    pictures += [
        white,
        white // 2,
        white * 0,
        white * np.linspace(0, 1, 480),
        white * np.linspace(0.3, 1, 480),
    ]
    group, _ = search(stills(*pictures, resized(pictures[1], 0.75), resized(pictures[5], 0.75)))
    assert group == [*range(len(pictures)), 1, 5]


def test_another_subject_before_the_same_ground_is_no_copy():
    pictures = np.array([scenery(0)] * 2)
    pictures[:, 60:120, 90:150] = scenery(1, 60, 60), scenery(2, 60, 60)
    assert search(stills(*pictures))[0] == [0, 1]


def on_white(subjects, colour):
    """Grey (..., h, w) as RGB in one colour, with a white margin."""
    height, width = subjects.shape[-2:]
    margins = [(0, 0)] * (subjects.ndim - 2) + [(height // 4,) * 2, (width // 4,) * 2, (0, 0)]
    return np.pad(subjects[..., None] / 255 * colour, margins, constant_values=255)


def test_a_product_in_another_colour_is_no_copy_but_a_graded_photo_is():
    colours = [(255, 60, 60), (60, 110, 255), (40, 170, 60), (118, 118, 118)]
    photos = [on_white(scenery(0), colour) for colour in colours]
    assert search(stills(*photos, photos[0] * (1, 0.95, 0.85)))[0] == [0, 1, 2, 3, 0]
    films = [on_white(pan(0, 2, 0.2)[0], colour) for colour in colours]
    assert search([*map(video, films), video(films[0] * (1, 0.95, 0.85))]) == ([0, 1, 2, 3, 0],) * 2


def test_a_chain_of_near_neighbours_does_not_join_its_ends():
    lefts = np.arange(0, 240, 4)
    group, keeper = search(stills(*(scenery(0, 180, 480)[:, left : left + 240] for left in lefts)))
    assert len(set(group)) < len(lefts) / 2
    assert np.abs(lefts - lefts[group]).max() <= 24
    assert np.abs(lefts - lefts[keeper]).max() <= 24


@pytest.mark.parametrize(
    ("facts", "kept"),
    [
        ({"has_caption": [0, 1, 0], "pixels": [9, 1, 9]}, 1),
        ({"pixels": [100, 100, 200], "sharpness": [0.9, 0.5, 0.5]}, 2),
        ({"pixels": [100, 99, 50], "sharpness": [0.2, 0.5, 0.9]}, 1),
        ({"sharpness": [0.52, np.nan, 0.5], "size_bytes": [1, 9, 2]}, 2),
        ({"names": pa.array(["c", "a", "b"])}, 1),
    ],
)
def test_the_captioned_copy_is_kept_and_then_the_best(facts, kept):
    assert search(stills(scenery(0)) * 3, **facts)[1] == [kept] * 3


def test_the_order_of_the_files_has_no_effect():
    prints = stills(*(scenery(0, 180, 480)[:, left : left + 240] for left in range(0, 120, 5))) * 2
    names = np.array([f"{row:02}" for row in range(len(prints))])
    outcomes = []
    for seed in range(2):
        order = np.random.default_rng(seed).permutation(len(prints))
        group, keeper = search([prints[row] for row in order], names=pa.array(names[order]))
        outcomes.append(sorted(zip(order, order[group], order[keeper], strict=True)))
    assert outcomes[0] == outcomes[1]


def test_a_group_larger_than_a_leaf_stays_whole():
    assert search(stills(scenery(0), scenery(1)) * 600)[1] == [0, 1] * 600


def test_near_keys_are_found_among_many_that_are_bunched():
    chance = np.random.default_rng(0)
    keys = chance.standard_normal((2500, 64)) + chance.standard_normal(64)
    keys = np.concatenate([keys, keys + 0.5 * chance.standard_normal(keys.shape)])
    keys = np.rint(127 * keys / np.linalg.norm(keys, axis=1, keepdims=True)).astype(np.int8)
    neighbours = earlier_neighbours(keys, np.arange(5000, dtype=np.int32), 5000, trees=12)
    assert (neighbours[2500:, 0] == np.arange(2500)).mean() > 0.98
    assert (neighbours < np.arange(5000)[:, None]).all()


def test_altered_videos_join_their_original():
    frames, _ = pan(0, 6, 0.2)
    barred = np.pad(frames, ((0, 0), (9, 9), (0, 0)))
    prints = [
        video(frames),
        video(*pan(0, 6, 0.2, rate=15, size=(64, 36))),
        video(frames[31:110]),
        video(with_logo(frames) * 0.7 + 30),
        video(barred, box=(0, 9 / 72, 1, 63 / 72)),
        video(barred),
        excerpt(video(frames), 1.2, 4),
        video(pan(1, 6, 0.2)[0]),
    ]
    assert search(prints) == ([0] * 7 + [7],) * 2


def test_a_fingerprint_does_not_depend_on_how_frames_arrive():
    frames, seconds = pan(0, 3)
    printer = VideoPrinter()
    for start in range(0, len(frames), 7):
        add(printer, frames[start : start + 7], seconds[start : start + 7])
    assert printer.finish((0, 0, 1, 1)) == video(frames, seconds)


def test_an_excerpt_never_displaces_the_whole():
    frames, _ = pan(0, 6, 0.2)
    prints = [video(frames[20:100]), video(frames), video(frames[:-2])]
    assert search(prints, pixels=[9, 1, 2]) == ([1, 1, 1], [2, 2, 2])
    assert search(prints, has_caption=[1, 0, 0]) == ([1, 1, 1], [0, 1, 1])


def test_videos_that_overlap_share_a_group_and_are_both_kept():
    frames, _ = pan(0, 6, 0.2)
    assert search([video(frames[:120]), video(frames[30:])]) == ([0, 0], [0, 1])


def test_a_shared_intro_joins_no_videos_even_when_it_is_a_file_too():
    intro, _ = pan(0, 5, 0.2)
    prints = [video(np.concatenate([intro, pan(seed, 1)[0]])) for seed in range(1, 9)]
    group, keeper = search([*prints, prints[6], video(intro)], has_caption=[0] * 9 + [1])
    assert group[:9] == keeper[:9] == [*range(8), 6]
    assert keeper[9] == 9


def test_takes_from_one_tripod_are_different_videos():
    takes = np.array([pan(0, 4, speed=0)[0]] * 3)
    for number in range(96):
        takes[0, number, 20:24, 10 + number // 2 :][:, :3] = 255
        takes[1, number, 30:34, 70 - number // 2 :][:, :3] = 255
    assert search([*map(video, takes), video(takes[1, 15:])])[0] == [0, 1, 2, 1]


def test_a_video_in_which_too_little_happens_to_tell_is_not_dropped():
    takes = np.array([pan(0, 3, speed=0)[0]] * 2)
    for number in range(72):  # Only the lips move.
        takes[0, number, 30, 46 : 47 + number // 18] -= 40
        takes[1, number, 30, 46 : 47 + number // 9 % 4] -= 40
    assert search([*map(video, takes)]) == ([0, 0], [0, 1])


def test_a_subject_that_stays_in_place_is_not_taken_for_a_logo():
    takes = np.array([pan(0, 2, speed=0)[0]] * 2)
    takes[:, :, 20:36, 36:60] = [pan(seed, 2, 0.5, size=(24, 16))[0] for seed in (1, 2)]
    assert search([*map(video, takes)])[0] == [0, 1]


def test_videos_of_different_slides_are_different():
    white = np.full((54, 96), 255, np.uint8)
    white[:12] = 40
    slides = [written(white, text, (48, 32), 10, 0) for text in ("Sales rose", "Sales fell", "Sales rose")]
    assert search([video(np.array([slide] * 48)) for slide in slides])[0] == [0, 1, 0]


def test_files_with_nothing_to_compare_stay_alone():
    black, dot = video(np.zeros((48, 54, 96))), fingerprint_still(np.zeros((3, 1, 1), np.uint8))
    prints = [None, None, black, black, dot, dot, VideoPrinter().finish((0, 0, 1, 1)), excerpt(black, 5, 6)]
    assert search(prints) == (list(range(8)),) * 2
    assert search([]) == ([], [])


def test_a_newer_fingerprint_is_refused():
    with pytest.raises(StorageError, match="version 200"):
        search([bytes([200]) + stills(scenery(0))[0][1:]])
