"""An MP4 whose edit list joins cuts that fall between keyframes."""

import pytest

import reelfeed as rf
from reelfeed.media import open_media
from reelfeed.media.skimming import skim
from support.media import frame_indices, make_frame
from support.sound import edit, write_flash_and_beep

EDITS = [
    [(0.88, 0.16)],
    [(0.08, 0.23), (2.1, 0.44)],
    [(0.15, 0.32), (1.89, 0.36), (2.46, 0.3)],
    [(2.6, 0.4), (1.63, 0.49), (0.36, 0.29)],
]


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4", "mpeg2video"])
def test_each_edit_gives_the_frames_that_start_within_it(codec, tmp_path):
    frames = [make_frame(index) for index in range(75)]
    path = write_flash_and_beep(tmp_path / "a.mp4", seconds=0.1, frames=frames, picture_codec=codec)
    original = path.read_bytes()
    for parts in EDITS:
        path.write_bytes(original)
        edit(path, *parts)
        spans = [(round(100 * start), round(100 * (start + length))) for start, length in parts]
        expected = [index for start, end in spans for index in range(75) if start <= 4 * index < end]
        numbers = range(rf.probe(path).num_frames)
        assert frame_indices(rf.read_frames(path, numbers)) == expected
        assert [frame_indices(rf.read_frames(path, [number])[0]) for number in numbers] == expected
        with open_media(path) as media:
            assert [glance.number for glance in skim(media, 16)][-1] == numbers[-1]
