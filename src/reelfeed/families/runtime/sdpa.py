"""Which kernel PyTorch's `scaled_dot_product_attention` takes, under the settings of the moment."""

import torch
from torch.nn.attention import SDPBackend

ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def first_choice(dtype: torch.dtype, device: torch.device, head_dim: int = 128) -> SDPBackend:
    """The kernel for attention with gradients and no mask. It is called outside compiled code."""
    if device.type not in ("cpu", "cuda"):
        return SDPBackend.MATH
    probe = torch.empty(1, 1, 128, head_dim, dtype=dtype, device=device, requires_grad=True)
    return SDPBackend(torch._fused_sdp_choice(probe, probe, probe))
