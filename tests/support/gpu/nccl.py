"""NCCL for the simulated device: gloo carries copies of the tensors, and what NCCL refuses is refused."""

import datetime
import functools
import os
import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_map_only

from support.gpu.operators import tensors_in, uncounted

_GLOO = dist.ProcessGroup.BackendType.GLOO
_collectives = torch.library.Library("c10d", "IMPL")
_stock_new_group = c10d._new_process_group_helper


def install():
    dist.is_nccl_available = lambda: True
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's own timer needs a build with CUDA.
    c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    c10d._new_process_group_helper = _new_group
    for operator in torch._C._dispatch_get_all_op_names():
        name = operator.removeprefix("c10d::")
        if name != operator and torch._C._dispatch_has_kernel_for_dispatch_key(operator, "CUDA"):
            kernel = functools.partial(_run_on_host, getattr(torch.ops.c10d, name).default)
            with warnings.catch_warnings(action="ignore"):  # That torch's own kernel is replaced.
                _collectives.impl(name, kernel, "CUDA", allow_override=True)


def _new_group(size, rank, ranks, backend, *args, **kwargs):
    """gloo takes NCCL's place for `cuda` alone, so torch itself refuses CPU tensors on a group of NCCL's."""
    by_device = str(c10d.BackendConfig(backend))
    stand_in = by_device.replace("nccl", "gloo") if "nccl" in by_device else backend
    group, store = _stock_new_group(size, rank, ranks, stand_in, *args, **kwargs)
    if group in c10d._world.pg_map:
        group._set_default_backend(_GLOO)
        c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (backend, store), by_device
    return group, store


def _run_on_host(collective, *args):
    """Is done when it returns. Every collective takes the tensors that it writes as its first argument."""
    own_device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    for tensor in tensors_in(args):
        if tensor.device != own_device:
            raise RuntimeError(f"NCCL got a tensor on {tensor.device} from the rank of {own_device}.")
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")

    with uncounted():
        on_host = list(tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", non_blocking=True), args))
        position = [argument.name for argument in collective._schema.arguments].index("process_group")
        on_host[position] = _host_group(dist.ProcessGroup.unbox(args[position])).boxed()
        results = collective(*on_host)
        has_outputs = isinstance(results, tuple)
        dist.Work.unbox(results[-1] if has_outputs else results).wait()
        if collective is not torch.ops.c10d.send.default:
            for tensor, received in zip(tensors_in(args[0]), tensors_in(on_host[0]), strict=True):
                tensor.data.copy_(received, non_blocking=True)

    done = torch.futures.Future()
    done.set_result(tensors_in(args[0]))
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if has_outputs else work


def _host_group(group):
    """A group for CPU tensors, over the connections that `group` has for the device."""
    host_group = dist.ProcessGroup(group.rank(), group.size())
    gloo = group._get_backend(torch.device("cuda"))
    host_group._register_backend(torch.device("cpu"), _GLOO, gloo)
    host_group._set_default_backend(_GLOO)
    return host_group
