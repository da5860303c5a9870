"""Importing this finds a real GPU, or else starts the simulated one."""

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


is_simulated, missing_reason = False, None
try:
    if library.torch_is_built_for_gpus():
        _find_real()
    else:
        _simulate()
        is_simulated = True
except library.Unavailable as error:
    missing_reason = str(error)
