"""A run that goes on with other data than it began with."""

import pytest

import reelfeed as rf
from reelfeed.loading import history
from support.datasets import make_tar, write
from support.media import write_image
from support.training import MODEL, SYNTHETIC, losses, run


@pytest.mark.parametrize(("first", "then"), [(6, 2), (2, 6)])
def test_epochs_end_with_that_epoch_whatever_the_length_of_those_before(first, then, tmp_path):
    run(tmp_path, synthetic_samples=first, epochs=1)
    changed = {"synthetic_samples": then, "epochs": 3, "new_data": True}
    assert rf.dry_run(SYNTHETIC, MODEL, tmp_path, **changed).steps == first + 2 * then
    run(tmp_path, **changed)
    assert losses(tmp_path, "epoch") == [0] * first + [1] * then + [2] * then

    run(tmp_path, synthetic_samples=then, steps=first + 2 * then + 1)
    assert rf.dry_run(SYNTHETIC, MODEL, tmp_path, epochs=4).steps == first + 3 * then
    assert run(tmp_path, synthetic_samples=then, epochs=4).step == first + 3 * then
    with pytest.raises(rf.SettingsError, match=r"past the 2 epochs asked for\. Raise `epochs`"):
        run(tmp_path, synthetic_samples=then, epochs=2)


def test_new_data_that_no_step_is_left_for_is_refused_unless_it_is_the_same(tmp_path, caplog):
    run(tmp_path, synthetic_samples=2, epochs=1)
    with pytest.raises(rf.SettingsError, match="Raise `epochs` above 1"):
        run(tmp_path, synthetic_samples=5, new_data=True)
    assert run(tmp_path, synthetic_samples=2, new_data=True).step == 2
    assert "`new_data` has no effect because no step is left" in caplog.text


@pytest.mark.parametrize(
    "change",
    [{"data": "synthetic:1x64x64", "new_data": True}, {"loss_weighting": "linear"}, {"eval_samples": 1}],
)
def test_the_loss_before_is_measured_anew_when_it_would_compare_two_things(change, tmp_path):
    frozen = {"learning_rate": 0, "eval_samples": 2}
    first = run(tmp_path, steps=1, **frozen)
    second = run(tmp_path, steps=2, **frozen | change)
    assert first.loss_after != second.loss_before == second.loss_after


def test_otherwise_it_stays_that_of_the_first_step(tmp_path):
    first = run(tmp_path, steps=1, eval_samples=2, learning_rate=0.1)
    second = run(tmp_path, steps=2, eval_samples=2, learning_rate=0.01, new_data=True)
    assert first.loss_after != first.loss_before == second.loss_before


@pytest.mark.parametrize("from_pixels", [False, True])
def test_other_data_is_blamed_and_not_an_option_that_the_run_remembers(from_pixels, tmp_path):
    write_image(tmp_path / "table/a.png")
    other = write_image(tmp_path / "other/b.png", tint=1).parent
    (table := tmp_path / "table/list.csv").write_text("path,score\na.png,7\n")
    run(tmp_path / "run", table, steps=1, where="score > 5", resolution=32, from_pixels=from_pixels)
    with pytest.raises(rf.SettingsError, match="gives other samples than it was trained on") as caught:
        run(tmp_path / "run", other, steps=2)
    assert "where" not in str(caught.value)
    with pytest.raises(rf.SettingsError, match=r"differs from the run's data.*`where='score > 5'`"):
        run(tmp_path / "run", other, steps=2, new_data=True)
    assert run(tmp_path / "run", other, steps=2, new_data=True, where="").step == 2


def test_a_run_on_a_list_of_tars_knows_them_again(tmp_path):
    for number in range(3):
        picture = write_image(tmp_path / "a.png", 32, 32, tint=number).read_bytes()
        write(tmp_path, {f"{number}.tar": make_tar({"a.png": picture})})
    run(tmp_path / "run", [tmp_path / "0.tar", tmp_path / "1.tar"], steps=1, resolution=32)
    assert run(tmp_path / "run", tmp_path / "{0..1}.tar", steps=2).step == 2
    with pytest.raises(rf.SettingsError, match="gives other samples"):
        run(tmp_path / "run", tmp_path / "{1..2}.tar", steps=3)


def test_where_and_exclude_narrow_a_cache_and_a_run_remembers_them(tmp_path, caplog):
    for number in range(4):
        write_image(tmp_path / f"data/{number}.png", 32 + 16 * number, 32, tint=number)
    plan = rf.plan(rf.scan(tmp_path / "data"), MODEL, height=32, width=32, frames=1)
    cache = rf.encode(plan, tmp_path / "cache", decode_workers=1).location
    assert run(tmp_path / "run", data=cache, epochs=1, where="width > 32", exclude="3.*").step == 2
    assert run(tmp_path / "run", data=cache, epochs=2).step == 4 and "no effect" not in caplog.text


def test_a_run_takes_up_new_parts_in_mid_epoch_and_repeats_nothing(tmp_path, monkeypatch):
    def objective(denoiser, batch):
        keys.extend(batch["sample_key"].tolist())
        return plan.model.predict(denoiser, batch["noisy"], batch["sigma"], batch).flatten(1).mean(1)

    monkeypatch.setattr(history, "_MOST_LISTED_SAMPLES", 0)  # As with millions of samples.
    for number in range(6):
        write_image(tmp_path / f"data/{number}.png", 32, 32, tint=number)
    plan, keys = rf.plan(rf.scan(tmp_path / "data", scan_workers=1), MODEL, resolution=32), []
    options = {"partial": True, "objective": objective, "eval_samples": 0}
    for part, length in ((1, {"steps": 2}), (0, {"epochs": 1})):
        rf.encode(plan, tmp_path / "cache", part=(part, 2), decode_workers=1)
        run(tmp_path / "run", tmp_path / "cache", new_data=not part, **options, **length)
    assert sorted(keys) == sorted(plan.sample_keys[:]) and losses(tmp_path / "run", "epoch") == [0] * 6


def test_a_place_that_cannot_be_kept_starts_the_next_epoch_with_a_warning(tmp_path, caplog):
    run(tmp_path, synthetic_samples=4, steps=1)
    with pytest.raises(rf.SettingsError, match="Raise `epochs` above 1"):
        run(tmp_path, synthetic_samples=2, epochs=1, new_data=True)
    run(tmp_path, synthetic_samples=2, epochs=2, new_data=True)
    assert losses(tmp_path, "epoch") == [0, 1, 1] and "So epoch 1 starts now" in caplog.text
