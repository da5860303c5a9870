"""Where a process finds its rank: in the process group, then from torchrun, then from Slurm."""

import pytest
import torch.distributed as dist

import reelfeed as rf
from reelfeed.workers import Ranks

DATA = rf.Dataset(range(12))
SRUN = {"SLURM_PROCID": "2", "SLURM_NTASKS": "3", "SLURM_STEP_NUM_TASKS": "3"}


def items(**place):
    return [batch["items"] for batch in rf.Loader(DATA, **place)]


@pytest.mark.parametrize(
    ("variables", "rank", "world_size"),
    [
        (SRUN, 2, 3),
        (SRUN | {"RANK": "1", "WORLD_SIZE": "4"}, 1, 4),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "3"}, 0, 1),  # a batch script
    ],
)
def test_torchrun_comes_before_srun(variables, rank, world_size, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert items() == items(rank=rank, world_size=world_size)


def test_the_process_group_comes_first(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    for name, value in (("is_initialized", True), ("get_rank", 1), ("get_world_size", 2)):
        monkeypatch.setattr(dist, name, lambda value=value: value)
    assert items() == items(rank=1, world_size=2)


def test_tasks_of_srun_that_cannot_meet_do_not_each_do_all_the_work(monkeypatch):
    for name, value in SRUN.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(rf.ReelfeedError, match=r"srun started several tasks.*MASTER_ADDR"):
        Ranks.join(distributed=True)
