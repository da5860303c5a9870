"""A loader state that has been through changes, as stored by the release that brought them.

It was written once, and is never written again: `python -m released.test_changed_state FOLDER`.
"""

import json
import sys
from pathlib import Path

import reelfeed as rf
from support.released import GOLDEN, mixed_loader, visits

SIZES = [(1, 32, 32), (1, 48, 32), (5, 32, 32), (9, 32, 48)]


def grown_loader(count, weights, **options):
    """The datasets of the first version's state, of which one has grown."""
    datasets = [rf.synthetic.latents(SIZES * each, "tiny:wan2.1-t2v") for each in (count, 2)]
    return rf.Loader(rf.mix(datasets, weights, samples_per_epoch=40), epochs=2, **options)


def last_loaders():
    """The first is small enough for its state to list what was seen. The second has to replay."""
    return [grown_loader(count, [3, 1], batch_size=3, pack=True) for count in (7, 20_000)]


def test_a_state_with_changes_goes_on_with_the_same_visits():
    stored = json.loads((GOLDEN / "loader-state-v2/states.json").read_text())
    for loader, each in zip(last_loaders(), stored, strict=True):
        loader.load_state_dict(each["state"])
        assert each["state"]["version"] == 2 and visits(loader) == each["visits_after"]


def test_a_state_of_the_first_version_takes_changes():
    before = mixed_loader(batches_per_step=4, balance_ranks=2)
    batches = [batch for _, step in zip(range(2), before.steps(), strict=False) for batch in step]
    datasets = [rf.synthetic.latents(SIZES * count, "tiny:wan2.1-t2v") for count in (5, 2)]
    loader = rf.Loader(rf.mix(datasets), batch_size=3)
    loader.load_state_dict(
        json.loads((GOLDEN / "loader-state-v1/state.json").read_text()), allow_changes=True
    )
    ids = [i for batch in [*batches, *loader] for i in batch["sample_id"][batch["dataset_id"] == 0].tolist()]
    assert sorted(i for i in ids if i >= 0) == list(range(20))


if __name__ == "__main__":
    stored = []
    for loader, count in zip(last_loaders(), (6, 19_000), strict=True):
        state = mixed_loader(batches_per_step=4).state_dict() | {"step": 1, "step_in_epoch": 1}
        for each in (grown_loader(count, [1, 1], batch_tokens=30), loader):
            each.load_state_dict(state, allow_changes=True)
            next(each.steps())
            state = each.state_dict()
        stored.append({"state": state, "visits_after": visits(loader)})
    Path(sys.argv[1]).mkdir()
    Path(sys.argv[1], "states.json").write_text(json.dumps(stored) + "\n")
