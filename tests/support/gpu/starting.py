"""Importing this finds a real GPU, or else starts the simulated one."""

import multiprocessing.spawn
import os
from pathlib import Path

from support.gpu import library


def _find_real():
    import torch

    if not torch.cuda.is_available():
        raise library.Unavailable("torch sees no GPU, and the simulated one needs torch's CPU build.")


def _simulate():
    library.native()
    from support.gpu import attention, nccl, operators, torch_cuda

    for part in (torch_cuda, operators, attention, nccl):
        part.install()

    # A spawned process first unpickles these settings. A function among them makes it import this package.
    settings_of = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: settings_of(name) | {"gpu": _simulate}


# Child processes import this package before they are given their parent's `sys.path`.
_import_paths = [os.getenv("PYTHONPATH"), str(Path(__file__).parents[2])]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _import_paths))

is_simulated, missing_reason = False, None
try:
    if library.torch_is_built_for_gpus():
        _find_real()
    else:
        _simulate()
        is_simulated = True
except library.Unavailable as error:
    missing_reason = str(error)
