"""Several datasets in one run, each with its own options."""

import collections
import shutil

import pytest

import reelfeed as rf
from reelfeed.cli.main import main
from support.footage import run_json
from support.media import write_image, write_video
from support.training import MODEL, run

RECIPE = f"""
model: {MODEL}
trigger: ohwx
resolution: 32
frames: 5
datasets:
  - {{data: photos/, resolution: 48x48, repeats: 2, batch_size: 4}}
  - data: clips/
  - {{data: class/, regularization: true, default_caption: a woman}}
"""


def add_clips(folder, numbers):
    for number in numbers:
        write_video(folder / f"clip{number}.mp4", 6, 32, 32, 16, tint=number)
        (folder / f"clip{number}.txt").write_text("[trigger] walks")


@pytest.fixture
def home(tmp_path, monkeypatch):
    for number in range(4):
        write_image(tmp_path / f"photos/IMG_{number}.png", 48, 48, tint=number)
    write_image(tmp_path / "class/IMG_0.png", 48, 48, tint=0.5)
    add_clips(tmp_path / "clips", range(2))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def trained(monkeypatch):
    """For each batch that a run takes: its files with their captions, and its latents' frames and side."""
    batches, iterate = [], rf.Loader.__iter__

    def noting(loader):
        for batch in iterate(loader):
            # A forecast's made-up batch has no captions.
            if rows := [(row["path"], *row["captions"]) for row in loader.describe(batch) if row["captions"]]:
                batches.append((rows, tuple(batch["latents"].shape[2:4])))
            yield batch

    monkeypatch.setattr(rf.Loader, "__iter__", noting)
    return batches


def train(*flags):
    return main(["train", "--config", "recipe.yaml", "--output", "run", "--eval-samples", "0", *flags])


def test_photos_and_clips_a_stop_new_clips_and_a_resume(home, trained, capsys, caplog):
    assert train("--steps", "2", "--fit", "24") == 0
    assert "no effect" not in caplog.text
    assert capsys.readouterr().out.count("Found ") == 3
    add_clips(home / "clips", range(2, 5))
    assert train("--epochs", "1", "--new-data") == 0

    photos = {(f"photos/IMG_{number}.png", "ohwx"): 2 for number in range(4)}
    clips = {(f"clips/clip{number}.mp4", "ohwx walks"): 1 for number in range(5)}
    seen = collections.Counter(row for rows, _ in trained for row in rows)
    assert seen == photos | clips | {("class/IMG_0.png", "a woman"): 1}
    sizes = {(rows[0][0].partition("/")[0], len(rows), shape) for rows, shape in trained}
    assert sizes == {("photos", 4, (1, 6)), ("clips", 1, (2, 4)), ("class", 1, (1, 4))}

    (home / "recipe.yaml").write_text(RECIPE.replace("repeats: 2", "repeats: 3"))
    assert train("--epochs", "2") == 1
    assert "for photos/, repeats was 2 and is now 3" in capsys.readouterr().err


def test_plan_encode_and_the_dry_run_take_the_recipe(home, capsys):
    planned = run_json(capsys, "plan", "--config", "recipe.yaml")
    assert [(each["data"], each["samples_per_epoch"]) for each in planned["plans"]] == [
        ("photos/", 8),
        ("clips/", 2),
        ("class/", 1),
    ]
    forecast = rf.dry_run(**rf.read_recipe("recipe.yaml"), output="run")
    assert forecast.steps_per_epoch == planned["steps_per_epoch"] == 5
    assert forecast.largest_batch == "4 images of 48x48"
    assert forecast.cache_bytes == sum(each["cache_bytes"] for each in planned["plans"])

    encode = ["encode", "--config", "recipe.yaml", "--cache", "cache", "--shuffle-tags"]
    for expected in ([4, 2, 1], [0, 0, 0]):
        caches = run_json(capsys, *encode)["caches"]
        assert [each["latents_encoded"] for each in caches] == expected
    assert not any(each["texts_encoded"] for each in caches)
    assert len(rf.Cache("cache/dataset-clips")) == 2


def test_a_dataset_can_join_a_run_that_has_moved(home, trained):
    options = {"resolution": 32, "frames": 5}
    run("run", "photos", steps=2, **options)
    with pytest.raises(rf.SettingsError, match="is now photos, clips"):
        run("run", ["photos", "clips"], steps=3)
    shutil.move("run", "moved")
    run("moved", ["photos", "clips"], epochs=1, new_data=True)
    names = sorted(path.rpartition("/")[2] for rows, _ in trained for path, _ in rows)
    assert names == [*(f"IMG_{number}.png" for number in range(4)), "clip0.mp4", "clip1.mp4"]


def test_weights_and_a_holdout_that_spares_regularisation_images(home):
    plans = []
    data = [{"data": "photos", "weight": 1}, {"data": "class", "weight": 1, "regularization": True}]
    result = run("run", data, steps=1, resolution=32, holdout=0.7, eval_samples=4, on_plan=plans.append)
    assert 0 < plans[0].held_out.sum() < 4 and plans[1].settings.holdout == 0
    assert result.loss_after and "holdout_loss" in (home / "run/metrics.jsonl").read_text()


def test_musubis_batch_sizes_hold_unless_one_is_given(home, trained, capsys):
    for image in home.glob("*/*.png"):
        image.with_suffix(".txt").write_text("a photo")
    (home / "in").mkdir()
    (home / "in/d.toml").write_text(
        '[general]\nresolution = [32, 32]\n[[datasets]]\nimage_directory = "../photos"\nbatch_size = 2\n'
        '[[datasets]]\nimage_directory = "../class"\nnum_repeats = 2\n'
    )
    assert run_json(capsys, "plan", "in/d.toml")["steps_per_epoch"] == 4
    assert run_json(capsys, "plan", "in/d.toml", "--batch-size", "1")["steps_per_epoch"] == 6
    # The cache lacks this one, so the later samples have other numbers there than in the plan.
    lost = write_image(home / "photos/A.png", 48, 48, tint=0.7)
    lost.with_suffix(".txt").write_text("a photo")
    run("run", "in/d.toml", steps=1, on_plan=lambda _: lost.write_bytes(b"damaged"))
    run("run", "in/d.toml", epochs=1)
    assert (
        sorted(("photos" in rows[0][0], len(rows)) for rows, _ in trained)
        == [(False, 1)] * 2 + [(True, 2)] * 2
    )


def test_an_option_is_warned_of_only_if_no_dataset_uses_it(home, capsys, caplog):
    assert (
        len(run_json(capsys, "plan", "photos", "clips", "--frames", "5", "--resolution", "32")["plans"]) == 2
    )
    assert not caplog.text
    run_json(capsys, "plan", "photos", "class", "--frames", "5", "--resolution", "32")
    assert caplog.text.count("`frames` has no effect because the data has no videos") == 1
    (home / "r.yaml").write_text("resolution: 64\ndatasets:\n- {data: photos, fps: 8, max_pixels: 1024}")
    run_json(capsys, "plan", "--config", "r.yaml")
    assert "For photos, `fps` has no effect" in caplog.text
    assert "`resolution` has no effect because every dataset has its own" in caplog.text


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ("photos", "must be a list"),
        ("[{resolution: 32}]", "has no data"),
        ("[{data: photos, resolutoin: 32}]", "resolution"),
        ("[{data: photos, is_reg: true}]", "Use regularization"),
        ("[{data: photos, steps: 3}]", "holds for the whole run"),
        ("[{data: photos, default_caption: a, b}]", "needs quotes"),
        ("[{data: photos, resolution: big}]", "such as 480p"),
        ("[{data: photos, weight: 2}, clips]", "clips has none"),
        ("[{data: photos, weight: 2, repeats: 2}]", "Give only one"),
        ("[photos, photos/]", "listed twice"),
        ("[photos, {data: clips, frames: 6}]", "clips: "),
        ("[photos]\ndata: clips", "both data and datasets"),
    ],
)
def test_a_mistake_in_the_datasets_is_named(tmp_path, monkeypatch, capsys, entries, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(f"model: {MODEL}\ndatasets: {entries}")
    assert train("--dry-run") == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "bucket"),
    [("480p", (480, 832)), ("832 X 480", (480, 832)), ("720p", (720, 1280)), (632, (480, 832))],
)
def test_a_resolution_may_be_a_size(tmp_path, size, bucket):
    catalog = rf.scan(write_image(tmp_path / "a.png", 160, 90).parent)
    assert rf.plan(catalog, resolution=size, upscale=True).buckets.tolist() == [[1, *bucket]]
