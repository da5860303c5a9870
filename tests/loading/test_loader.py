import inspect
import json
import threading

import numpy as np
import pytest
import torch

import reelfeed as rf
from support.latents import SPEC, made_up, some_shapes, spec_with, summary, write_cache

SHAPES = some_shapes(29)
TOKENS = SPEC.num_tokens(*SHAPES.T)
DATA = made_up(SHAPES)


def by_step(world_size, data=DATA, **options):
    """For each step, each rank's batches."""
    loaders = [rf.Loader(data, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    steps = list(zip(*(list(loader.steps()) for loader in loaders), strict=True))
    assert {len(loader) for loader in loaders} == {sum(len(step[0]) for step in steps)}
    return steps


def weights_of(step):
    """Each real sample's weight in the step's loss."""
    batches = [batch for rank in step for batch in rank]
    ids, weights = (torch.cat([batch[key] for batch in batches]) for key in ("sample_id", "weight"))
    assert torch.equal(ids < 0, weights == 0)
    return dict(zip(ids[ids >= 0].tolist(), (weights[ids >= 0] / len(step)).tolist(), strict=True))


def test_a_batch_has_the_documented_keys():
    batch = next(iter(rf.Loader(made_up([(5, 32, 48)] * 4), batch_size=2)))
    assert {key: (value.dtype, value.shape) for key, value in batch.items() if torch.is_tensor(value)} == {
        "latents": (torch.float32, (2, 3, 2, 4, 6)),
        "text_embeds": (torch.float32, (2, 12, 4)),
        "sample_id": (torch.int64, (2,)),
        "sample_key": (torch.int64, (2,)),
        "dataset_id": (torch.int64, (2,)),
        "seed": (torch.int64, (2,)),
        "weight": (torch.float32, (2,)),
    }
    assert json.dumps([batch["step"], batch["epoch"], batch["is_last_in_step"]]) == "[0, 0, true]"


@pytest.mark.parametrize("loss_mean", ["step", "sample", "token"])
@pytest.mark.parametrize("size", [{"batch_size": 2}, {"batch_tokens": 40, "pack": True}])
def test_steps_are_the_same_on_any_number_of_ranks(size, loss_mean):
    options = {"batches_per_step": 7, "balance_ranks": 2, "loss_mean": loss_mean, **size}
    alone = [weights_of(step) for step in by_step(1, **options)]
    assert sorted(index for step in alone for index in step) == list(range(29))
    for step in alone:
        expected = {
            "step": dict.fromkeys(step, 1 / len(step)),
            "sample": dict.fromkeys(step, len(alone) / 29),
            "token": {index: TOKENS[index] * len(alone) / TOKENS.sum() for index in step},
        }
        assert step == pytest.approx(expected[loss_mean])
    for world_size in (2, 3, 8):
        for number, (step, expected) in enumerate(zip(by_step(world_size, **options), alone, strict=True)):
            assert weights_of(step) == pytest.approx(expected)
            marks = [(number, False)] * (-(-7 // world_size) - 1) + [(number, True)]
            assert all(
                [(batch["step"], batch["is_last_in_step"]) for batch in rank] == marks for rank in step
            )


@pytest.mark.parametrize("pack", [False, True])
def test_a_rank_with_no_work_gets_a_whole_and_finite_filler(pack):
    ((real,), (filler,)), *others = by_step(2, made_up([(5, 32, 32)]), pack=pack)
    assert not others and filler.keys() == real.keys()
    assert (filler["sample_id"].tolist(), filler["weight"].tolist(), real["weight"].tolist()) == (
        [-1],
        [0],
        [2],
    )
    assert all(value.isfinite().all() for value in filler.values() if torch.is_tensor(value))


def test_the_preview_is_what_the_ranks_get_and_reads_nothing():
    options = {"batch_size": 2, "batches_per_step": 6, "epochs": 2}
    loader = rf.Loader(DATA, world_size=3, **options)
    preview = [[batch.tolist() for batch in step] for step in loader.preview()]
    assert loader.stats()["bytes_read"] == 0 and loader.state_dict()["step"] == 0
    side_by_side = [
        [batch for turn in zip(*step, strict=True) for batch in turn] for step in by_step(3, **options)
    ]
    assert preview == [
        [each["sample_id"].tolist() for each in step if each["weight"].any()] for step in side_by_side
    ]
    next(loader.steps())
    assert [[batch.tolist() for batch in step] for step in loader.preview()] == preview[1:]


def test_a_sequence_parallel_group_shares_its_batches():
    for pairs, singles in zip(
        by_step(4, batch_size=2, sequence_parallel=2), by_step(2, batch_size=2), strict=True
    ):
        assert [summary(batch) for (batch,) in pairs] == [
            summary(batch) for (batch,) in singles for _ in range(2)
        ]


def test_ranks_come_from_torchrun_before_there_is_a_process_group(monkeypatch):
    expected = list(map(summary, rf.Loader(DATA, rank=2, world_size=3)))
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(map(summary, rf.Loader(DATA))) == expected


def test_splits_and_repeats(tmp_path):
    held_out, repeats = np.arange(9) % 3 == 0, np.array([5, 2, 0, 1, 1, 1, 0, 3, 1], np.int32)
    cache = write_cache(tmp_path, SHAPES[:9], held_out=held_out, repeats=repeats)

    def visits(data, **options):
        return np.bincount(
            np.concatenate([batch["sample_id"] for batch in rf.Loader(data, **options)]), minlength=9
        )

    assert (visits(cache) == repeats * ~held_out).all()
    assert (visits(cache, split="holdout") == held_out).all()
    assert (visits(rf.mix([cache, DATA], weights=[1, 9]), split="holdout") == held_out).all()


def test_describe_names_each_row(tmp_path):
    data = rf.mix([write_cache(tmp_path, [(5, 32, 32)] * 2), made_up([(5, 32, 32)])])
    loaders = [rf.Loader(data, batch_size=3, shuffle=False, rank=rank, world_size=2) for rank in range(2)]
    (real,), (filler,) = ([loader.describe(batch) for batch in loader] for loader in loaders)
    assert [row["path"] for row in real] == ["clip0.mp4", "synthetic/0", "clip1.mp4"]
    assert real[2] == {
        "path": "clip1.mp4",
        "start_seconds": 0,
        "end_seconds": 5 / 16,
        "captions": ["caption 1.0"],
    }
    assert [row["path"] for row in filler] == [None]


def test_drop_last_reports_what_it_drops(caplog):
    loader = rf.Loader(made_up([(1, 32, 32)] * 11), batch_size=4, drop_last=True)
    dropped = loader.dropped()
    used = [index for batch in loader for index in batch["sample_id"].tolist()]
    assert sorted(used + dropped["sample_id"].tolist()) == list(range(11))
    assert len(loader.describe(dropped)) == loader.stats()["dropped"] == 3
    assert "leaves 3 of 11 samples out of epoch 0" in caplog.text


def test_collate_runs_ahead_and_its_result_goes_to_the_device():
    def collate(batch):
        return [(batch["latents"], threading.current_thread()), {"seed": batch["seed"]}]

    for (latents, thread), kept in rf.Loader(DATA, collate=collate, device="meta"):
        assert latents.is_meta and kept["seed"].is_cpu and thread is not threading.current_thread()


def test_stats_count_and_are_logged(tmp_path):
    loader = rf.Loader(made_up([(1, 32, 32)] * 5), rank=1, world_size=2, stats_dir=tmp_path / "logs")
    list(loader)
    stats = loader.stats()
    assert [stats[name] for name in ("batches", "samples", "fillers", "failures")] == [3, 2, 1, 0]
    assert stats["bytes_read"] == 3 * 4 * (3 * 4 * 4 + 12 * 4)
    assert 0 < stats["wait_seconds"] <= stats["elapsed_seconds"] and stats["cpu_seconds"] > 0
    assert stats["stage_seconds"].keys() == {"schedule", "read", "copy"}
    last = json.loads((tmp_path / "logs" / "loader-rank1.jsonl").read_text().splitlines()[-1])
    assert last == {"time": last["time"], **stats}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "`batch_size` must be at least 1"),
        ({"batch_tokens": 8}, "too small for"),
        ({"batch_token": 8}, "Did you mean 'batch_tokens'"),
        ({"caption_dropuot": 0.1}, "Did you mean 'caption_dropout'"),
        ({"caption_dropout": 1.5}, "at most 1"),
        ({"rank": 2, "world_size": 2}, "rank=2"),
        ({"world_size": 4, "sequence_parallel": 3}, "must divide"),
        ({"epochs": 0}, "`epochs` must be at least 1"),
        ({"loss_mean": "batch"}, "step, sample, token"),
        ({"split": "val"}, "train, holdout"),
        ({"split": "holdout"}, "No sample is held out"),
        ({"device": "gpu"}, "`device` cannot be 'gpu'"),
        ({"device": "cuda:99"}, "GPUs"),
        ({"collate": "default"}, "`collate` must be"),
        ({"collate": "nemo", "pack": True}, "without `pack`"),
        ({"pad_multiple": 8}, "Turn `pack` on"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        rf.Loader(DATA, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "cache/", r"rf\.Cache\(path\)"),
        (lambda: [DATA, DATA], r"rf\.mix"),
        (lambda: rf.mix(DATA), "list of datasets"),
        (lambda: rf.mix([]), "at least one"),
        (lambda: rf.mix([rf.mix([DATA])]), "no other mix"),
        (lambda: rf.mix([DATA, DATA], weights=[1]), "2 datasets and 1 weights"),
        (lambda: rf.mix([DATA, DATA], weights=[1, -1]), "at least 0"),
        (lambda: rf.mix([DATA, DATA], weights=[1, float("nan")]), "nan"),
        (lambda: rf.mix([DATA, DATA], weights=[1, float("inf")]), "finite"),
        (lambda: rf.mix([DATA, DATA], weights=[0, 0]), "not all 0"),
        (lambda: rf.mix([DATA], weights=[1], repeats=[1]), "only one"),
        (lambda: rf.mix([DATA, made_up(SHAPES, spec_with(latent_channels=4))]), "same model"),
    ],
)
def test_bad_data_is_refused_at_once(make, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        rf.Loader(make())


def test_dropout_needs_the_empty_caption(tmp_path):
    with pytest.raises(rf.ReelfeedError, match="empty caption"):
        rf.Loader(write_cache(tmp_path, SHAPES[:2]), caption_dropout=0.1)


@pytest.mark.parametrize(
    ("key", "encoder"), [("latent_identity", "VAEs"), ("text_identity", "text encoders")]
)
def test_caches_from_different_encoders_do_not_mix(tmp_path, key, encoder):
    first, second, imported = (write_cache(tmp_path / name, SHAPES[:2]) for name in "abc")
    first.provenance[key] = second.provenance[key] = "one"
    assert len(rf.Loader(rf.mix([first, second, imported]))) == 6
    second.provenance[key] = "another"
    with pytest.raises(rf.ReelfeedError, match=f"different {encoder}"):
        rf.Loader(rf.mix([first, imported, second]))


def test_help_explains_every_argument():
    for name in inspect.signature(rf.Loader).parameters:
        assert rf.Loader.__init__.__doc__.count(f"\n    {name}: ") == 1, name


@pytest.mark.parametrize("options", [{"flip": 0.5}, {"transform": print}, {"keys": "bernini"}])
def test_an_option_that_the_data_cannot_use_is_refused(options):
    with pytest.raises(rf.SettingsError, match=f"has no option `{next(iter(options))}`"):
        rf.Loader(rf.synthetic.latents([[1, 32, 32]]), **options)
