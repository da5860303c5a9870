"""Building one editing sequence from cached latents, against copying its tensors and drawing its noise."""

import functools

import torch
from harness import interleave, print_machine, print_table

import reelfeed as rf

ROUNDS = 60
TARGET_RATIO = 2
# Latent sizes, sources first. Each sample has about 30,000 tokens of 16 channels.
SAMPLES = {
    "video to video": [(10, 60, 100), (10, 60, 100)],
    "video and 4 references to video": [(8, 60, 104), *[(1, 72, 72)] * 4, (8, 60, 104)],
    "text to video": [(20, 60, 100)],
}


def copy_and_draw(latents: list[torch.Tensor], generator: torch.Generator) -> object:
    return [each.clone() for each in latents], torch.randn(latents[-1].shape, generator=generator)


def main() -> None:
    torch.set_num_threads(1)
    print_machine("torch")
    generator, rows = torch.Generator().manual_seed(0), []
    for name, sizes in SAMPLES.items():
        for dtype in (torch.bfloat16, torch.float32):
            latents = [torch.randn(16, *size, generator=generator).to(dtype) for size in sizes]
            media = [rf.editing.Medium("video", each, is_target=each is latents[-1]) for each in latents]
            contenders = {
                "floor": functools.partial(copy_and_draw, latents, generator),
                "build": functools.partial(rf.editing.build_sequence, media, 0.7, seed=1),
            }
            num_tokens = len(contenders["build"]()["positions"])
            seconds = interleave(contenders, ROUNDS)
            ratio = seconds["build"] / seconds["floor"]
            times = (f"{1000 * seconds[each]:.1f}" for each in contenders)
            verdict = "met" if ratio < TARGET_RATIO else "missed"
            rows.append(
                [name, str(dtype).removeprefix("torch."), f"{num_tokens:,}", *times, f"{ratio:.2f}", verdict]
            )
    header = ["sample", "cached as", "tokens", "copy and draw (ms)", "build_sequence (ms)", "ratio"]
    print_table([*header, f"under {TARGET_RATIO}"], rows)


if __name__ == "__main__":
    main()
