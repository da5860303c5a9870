"""Gives each of torch's operators a kernel on the simulated device."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_leaves

from support.gpu.library import native, state

_REGISTERED_IN_CPP = {"empty.memory_format", "empty_strided", "record_stream"}
_REARRANGING = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_REARRANGING |= {"resize_", "set_", "is_set_to"}
# These have one kernel for all devices, which would go looking for CUDA's own code.
_BRANCHING_ON_DEVICE = {"copy_", "_foreach_copy_", "convolution", "convolution_backward"}
_HOST_WRITES = ("copy_", "fill_.Scalar", "zero_", "uniform_", "normal_")

_aten = torch.library.Library("aten", "IMPL")


def install():
    native().register_basics()
    for operator in torch._C._dispatch_get_all_op_names():
        name = operator.removeprefix("aten::")
        if name == operator or name in _REGISTERED_IN_CPP or name == "_fused_sdp_choice":
            continue
        # Every other operator is written in terms of those that have a kernel for the CPU.
        if name in _BRANCHING_ON_DEVICE or torch._C._dispatch_has_kernel_for_dispatch_key(operator, "CPU"):
            is_rearranging = name.partition(".")[0] in _REARRANGING
            (native().register_rearranging if is_rearranging else native().register_computing)(name.encode())
    for name in _HOST_WRITES:
        native().register_host_write(name.encode())
    register("_fused_rms_norm", as_one_kernel(_rms_norm))
    register("_fused_rms_norm_backward", as_one_kernel(_rms_norm_backward))


def register(name, kernel):
    _aten.impl(name, kernel, "CUDA")


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def uncounted():
    native().change_uncounted_depth(1)
    try:
        yield
    finally:
        native().change_uncounted_depth(-1)


def as_one_kernel(function):
    """For what CUDA does in one kernel and `function` in many: only arguments and results are counted."""

    @functools.wraps(function)
    def kernel(*args, **kwargs):
        with uncounted():
            results = function(*args, **kwargs)
        for result in tensors_in(results):
            if not native().count_storage(result.untyped_storage()._cdata):
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {result.nbytes} bytes.")
        for tensor in tensors_in((args, results)):
            state().moved_bytes += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        return results

    return kernel


def _rms_norm(x, shape, weight, eps):
    """The result, and the reciprocal of each row's root mean square."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = torch.rsqrt(wide.pow(2).mean(tuple(range(-len(shape), 0)), keepdim=True) + eps)
    normed = wide * scale
    return (normed if weight is None else normed * weight).to(x.dtype).contiguous(), scale


def _rms_norm_backward(grad, x, shape, scale, weight, is_wanted):
    normed, grad = x * scale, grad.to(scale.dtype)
    grad_weight = (grad * normed).sum_to_size(shape).to(weight.dtype) if is_wanted[1] else None
    if weight is not None:
        grad = grad * weight
    along_row = (grad * normed).mean(tuple(range(-len(shape), 0)), keepdim=True)
    grad_x = (scale * (grad - along_row * normed)).to(x.dtype).contiguous()
    return grad_x if is_wanted[0] else None, grad_weight
