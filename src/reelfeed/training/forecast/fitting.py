"""Choosing the fastest settings under which a run fits its GPU."""

import math
from collections.abc import Iterator
from typing import Any

from reelfeed.devices import HOST_SHARE, room_bytes
from reelfeed.errors import SettingsError
from reelfeed.training.forecast.memory import MemoryModel, Savings
from reelfeed.training.options import Options

_NAMES = ("recompute", "keep_attention", "offload_blocks", "fp8_base")


def fit(
    memory: MemoryModel, options: Options, card_gb: float, host_total_bytes: int, attention_share: float
) -> dict[str, Any]:
    """The options to add. Those that were given, or that a checkpoint remembers, stay as they are.

    `attention_share` is the part of a block's arithmetic that `keep_attention` saves from being redone.
    """
    given, num_blocks = Savings.of(options, memory.num_blocks), memory.num_blocks
    is_free = {name: options.given.get(name) is None for name in _NAMES}
    if options.train.method == "full" or options.launch.sharding != "none":
        is_free |= {"offload_blocks": False, "fp8_base": False}

    def candidates(fp8_base: bool, num_offloaded: int) -> Iterator[Savings]:
        """Fastest first, so the last takes the least memory."""
        counts = range(num_offloaded, num_blocks + 1) if is_free["recompute"] else [given.num_recomputed]
        keeps = [False, True] if is_free["keep_attention"] else [given.keep_attention]
        pairs = [(max(count, num_offloaded), keep) for count in counts for keep in keeps]
        for count, keep in sorted(pairs, key=lambda pair: pair[0] * (1 - pair[1] * attention_share)):
            yield Savings(count, keep, num_offloaded, fp8_base)

    def fits(savings: Savings) -> bool:
        return memory.gpu_bytes(savings) <= room_bytes(card_gb)

    found, tried = [], []
    for fp8_base in [False, True] if is_free["fp8_base"] else [given.fp8_base]:
        for num_offloaded in range(num_blocks + 1) if is_free["offload_blocks"] else [given.num_offloaded]:
            *faster, leanest = candidates(fp8_base, num_offloaded)
            tried.append(leanest)
            if fits(leanest):  # Blocks are offloaded only once all are recomputed.
                is_settled = is_free["offload_blocks"] and num_offloaded > 0
                found.append(leanest if is_settled else next(filter(fits, faster), leanest))
                break
        if found and (
            not found[-1].num_offloaded or memory.host_bytes(found[-1]) <= HOST_SHARE * host_total_bytes
        ):
            break
    if not found:
        raise SettingsError(
            f"This run would be out of memory on a GPU of {card_gb:.3g} GB, where tensors may take "
            f"{room_bytes(card_gb) / 1e9:.1f} GB. With all that `fit` may change, it still needs "
            f"{min(map(memory.gpu_bytes, tried)) / 1e9:.1f} GB. {_remedy(options, is_free)}"
        )

    best = found[-1]
    shares = [_share(count, num_blocks) for count in (best.num_recomputed, best.num_offloaded)]
    values = (shares[0], best.keep_attention, shares[1], best.fp8_base)
    return {name: value for name, value in zip(_NAMES, values, strict=True) if is_free[name]}


def _share(count: int, num_blocks: int) -> float:
    """A short number that stands for this many blocks."""
    scale = 10 ** math.ceil(math.log10(max(num_blocks, 10)))
    return float(-(-count * scale // num_blocks) / scale)


def _remedy(options: Options, is_free: dict[str, bool]) -> str:
    remedy = "Lower the batch, the resolution or the frames"
    if options.train.method == "full":
        return f"{remedy}, train a LoRA, or use `sharding='full'` on more GPUs."
    if options.launch.sharding != "none":
        return f"{remedy}, use more GPUs, or leave `sharding` out, which allows offloading and fp8."
    fixed = " and ".join(f"`{name}`" for name in _NAMES if name in options.given and not is_free[name])
    return f"{remedy}. It left {fixed} as given, or as the run began." if fixed else f"{remedy}."
