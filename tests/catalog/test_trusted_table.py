"""A table in place of probing."""

import shutil
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import reelfeed as rf
from reelfeed.api.encode import encode_with_report
from reelfeed.encoding import EncodeSettings
from support.footage import MODEL, PLAN
from support.media import frame_indices, write_image, write_video

NTSC = Fraction(30000, 1001)
SIZES = ["kind", "width", "height", "num_frames", "rate_num", "rate_den"]


def table(folder, header, *rows):
    folder.mkdir(exist_ok=True)
    (folder / "list.csv").write_text("\n".join([f"caption,path,{header}", *(f"a,{row}" for row in rows)]))
    return folder / "list.csv"


def frames_of(catalog, **options):
    plan = rf.plan(catalog, height=48, width=64, **options)
    return [frame_indices(batch["pixels"][0]) for batch in rf.Loader(plan, shuffle=False)]


@pytest.mark.parametrize(
    ("rate", "header", "values"),
    [
        (NTSC, "fps,num_frames,duration", "29.97,62,2.07"),
        (NTSC, "Frame Rate,seconds", "29.97,2.07"),
        (NTSC, "r_frame_rate,nb_frames", "30000/1001,62"),
        (30, "frame_count,duration", "62,2.07"),  # Taken as it is, that would be time for 63 frames.
        (Fraction(31, 3), "fps,frames", "10.33,62"),
    ],
)
def test_rounded_values_give_the_frames_that_probing_does(tmp_path, rate, header, values):
    write_video(tmp_path / "a.mp4", 62, fps=rate)
    data = table(tmp_path, f"width,height,{header}", f"a.mp4,64,48,{values}")
    trusted, probed = rf.scan(data, trust_table=True), rf.scan(data)
    assert not trusted.warnings and trusted.table["size_bytes"].to_pylist() == [0]
    for options in ({"fps": 30, "frames": 21}, {"frame_step": 2, "frames": 31}, {"fps": 16, "frames": 97}):
        options |= {"clips": "chunks", "short": "pad"}
        assert frames_of(trusted, **options) == frames_of(probed, **options) != []


def test_only_rows_that_say_too_little_are_probed(tmp_path):
    write_video(tmp_path / "b.mp4", 10)
    write_image(tmp_path / "d.png")
    rows = ["a.mp4,640,480,23.98,240,", "b.mp4,64,48,0,,", "c.jpg,30,20,,,", "d.png,,48,,,", "e.mp4,,,,,"]
    rows += ["f.mp4,64,48,25,100,9.5", "g.mp4,64,48,120,,1.01"]
    catalog = rf.scan(table(tmp_path, "width,height,fps,num_frames,duration", *rows), trust_table=True)
    assert [list(row.values()) for row in catalog.table.select(SIZES).to_pylist()[:4]] == [
        ["video", 640, 480, 240, 24000, 1001],
        ["video", 64, 48, 10, 25, 1],
        ["image", 30, 20, 1, 0, 1],
        ["image", 64, 48, 1, 0, 1],
    ]
    missing, absurd, vague = catalog.skipped["reason"].to_pylist()
    assert "missing" in missing and "missing" in vague
    assert "line 7: 100 frames at 25 fps do not last 9.5 seconds" in absurd
    assert "There is no file" in catalog.warnings[0]


def test_what_cannot_be_trusted_is_refused(tmp_path):
    for header, row in [("fps,num_frames", "a.mp4,25,9"), ("width,height,duration", "a.mp4,8,8,1")]:
        with pytest.raises(rf.SettingsError, match="needs the columns width and height, and for videos two"):
            rf.scan(table(tmp_path, header, row), trust_table=True)
    with pytest.raises(rf.SettingsError, match="`max_file_bytes` cannot apply"):
        rf.plan(rf.scan(table(tmp_path, "w,h", "a.png,64,64"), trust_table=True), max_file_bytes=5)
    write_image(tmp_path / "plain/a.png")
    with pytest.raises(rf.SettingsError, match="`trust_table` has no meaning"):
        rf.scan(tmp_path / "plain", trust_table=True)


def test_a_file_that_disagrees_fails_wherever_it_is_read(tmp_path, caplog):
    data, rows = (
        tmp_path / "data",
        ["64,48,25,20", "48,64,25,20", "64,48,24,20", "64,48,25,21", "64,48,25,19"],
    )
    write_video(data / "0.mp4")
    for number in range(1, len(rows)):
        shutil.copy(data / "0.mp4", data / f"{number}.mp4")
    data = table(data, "width,height,fps,num_frames", *(f"{n}.mp4,{row}" for n, row in enumerate(rows)))
    length = "holds 20 frames at 25 fps (0.8 seconds), and its row in the table says"
    expected = ["displayed at 64x48, and its row in the table says 48x64", f"{length} 20 frames at 24 fps"]
    expected += [f"{length} 21 frames", f"{length} 19 frames"]

    plan = rf.plan(rf.scan(data, trust_table=True), MODEL, **PLAN, clips="middle")
    batches = rf.Loader(plan, shuffle=False, max_failures=4)
    assert {batch["sample_id"].item() for batch in batches} == {0, -1}
    assert all(each in caplog.text for each in expected)
    cache = rf.encode(plan, tmp_path / "cache")
    verified = rf.scan(data, trust_table=True, verify=True)
    for failed in (cache.failed, verified.skipped.to_pylist()):
        assert all(each in failure["reason"] for each, failure in zip(expected, failed, strict=True))
    assert len(cache) == 1
    assert verified.table["content_hash"][0] == plan.catalog.table["content_hash"][0]


def test_the_cache_follows_content_and_not_paths(tmp_path):
    def encode(folder):
        catalog = rf.scan(table(folder, "width,height", *(f"{n}.bmp,64,48" for n in "abc")), trust_table=True)
        cache, report = encode_with_report(
            rf.plan(catalog, MODEL, **PLAN), tmp_path / "cache", EncodeSettings(), False
        )
        assert [each["path"] for each in cache.failed] == ["c.bmp"]
        return report.latents_encoded

    for index, name in enumerate("ab"):
        write_image(tmp_path / f"data/{name}.bmp", index=index)
    assert encode(tmp_path / "data") == 2
    assert encode(shutil.move(tmp_path / "data", tmp_path / "moved")) == 0
    write_image(tmp_path / "moved/b.bmp", index=7)
    assert encode(tmp_path / "moved") == 1


def test_the_holdout_follows_paths_alone(tmp_path):
    def held_out(folder, numbers, side, **options):
        folder.mkdir()
        columns = {"path": [f"{n}.jpg" for n in numbers], "width": [side] * 400, "height": [side] * 400}
        pq.write_table(pa.table(columns), folder / "list.parquet")
        plan = rf.plan(
            rf.scan(folder / "list.parquet", trust_table=True, **options), height=8, width=8, holdout=0.25
        )
        return set(np.array(numbers)[plan.held_out].tolist())

    before = held_out(tmp_path / "a", range(400), 64)
    assert 70 < len(before) < 130
    assert held_out(tmp_path / "b", range(399, -1, -1), 32, media_root=tmp_path / "elsewhere") == before


def test_the_length_of_a_clip_is_not_taken_for_that_of_its_file(tmp_path):
    write_video(tmp_path / "a.mp4", 62, fps=10)
    rows = ["a.mp4,64,48,10,2,0,2", "a.mp4,64,48,10,2,3,5", "a.mp4,64,48,10,6.2,1,4"]
    catalog = rf.scan(table(tmp_path, "width,height,fps,duration,start,end", *rows), trust_table=True)
    assert (
        catalog.table["num_frames"].to_pylist() == [62] * 3 and "length of their clip" in catalog.warnings[0]
    )
    assert [size > 0 for size in catalog.table["size_bytes"].to_pylist()] == [True, True, False]
