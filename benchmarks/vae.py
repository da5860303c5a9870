"""Wan 2.1's VAE encoder against diffusers', and `encode` against the VAE's own rate. Weights are random.

python benchmarks/vae.py [--footage VIDEO]

On a GPU it runs the real architecture on 81 frames of 832x480, and judges the targets. On a CPU it runs a
narrower VAE on a small clip, which exercises the same code and says nothing about a GPU.
"""

import argparse
import copy
import dataclasses
import functools
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import diffusers
import torch
from decode_corpus import VIDEOS, write_video
from device import DEVICE, NAME, ON_GPU, ON_REAL_GPU, verdict
from harness import Figures, Finding, Target, interleave, print_findings, print_machine

import reelfeed as rf
from reelfeed.api.encode import encode_with_report
from reelfeed.encoding import EncodeSettings
from reelfeed.families.runtime.encoders import VaeEncoder
from reelfeed.families.wan.vae import FastWanEncoder
from reelfeed.synthetic.footage import write_footage

GB = 1e9


@dataclasses.dataclass(frozen=True)
class Size:
    base_dim: int
    frames: int
    height: int
    width: int
    num_files: int
    source: tuple[int, int, int] = VIDEOS["1080p"]  # width, height and frames of those files


REAL = Size(base_dim=96, frames=81, height=480, width=832, num_files=200)
SMALL = Size(base_dim=32, frames=17, height=96, width=160, num_files=10)
TINY = Size(base_dim=8, frames=5, height=32, width=48, num_files=3, source=(160, 96, 20))
SIZE = REAL if ON_REAL_GPU else TINY if ON_GPU else SMALL


def make_encoders(vae: torch.nn.Module, compiles: bool) -> dict[str, VaeEncoder]:
    """The last is what `encode` uses for a large job."""

    def cast(dtype: torch.dtype) -> torch.nn.Module:
        return torch.nn.Module.to(copy.deepcopy(vae), dtype)

    name, dtype = ("fp16", torch.float16) if ON_GPU else ("fp32", torch.float32)
    encoders = {
        "diffusers, fp32": VaeEncoder(cast(torch.float32)),
        "diffusers, bf16": VaeEncoder(cast(torch.bfloat16)),
        f"reelfeed, {name}": FastWanEncoder(cast(dtype)),
    }
    if compiles:
        compiled = encoders[f"reelfeed, {name}, compiled"] = FastWanEncoder(cast(dtype))
        compiled.compile()
    return encoders


@torch.no_grad()
def mean_of(encoder: VaeEncoder, pixels: torch.Tensor) -> torch.Tensor:
    """Copying to the CPU also waits for the device."""
    return encoder(pixels).chunk(2, dim=1)[0].float().cpu()


def compare_encoders(encoders: dict[str, VaeEncoder], pixels: torch.Tensor, rounds: int) -> list[dict]:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = mean_of(encoders["diffusers, fp32"], pixels)
    rows, runs = [], {}
    for name, encoder in encoders.items():
        run: Callable[[], torch.Tensor] = functools.partial(mean_of, encoder, pixels)
        if pixels.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        error = ((run() - exact).norm() / exact.norm()).item()  # and the warm-up
        peak = torch.cuda.max_memory_allocated() / GB if pixels.is_cuda else None
        rows.append({"encoder": name, "relative_error": error, "peak_gb": peak})
        runs[name] = run
    seconds = interleave(runs, rounds)
    return [row | {"seconds": seconds[row["encoder"]]} for row in rows]


def write_files(source: Path, folder: Path) -> None:
    """Copies of one H.264 file. Each ends in its own padding box, so that its cache key differs."""
    folder.mkdir()
    first = folder / "0.mp4"
    write_video(source, first, *SIZE.source)
    for number in range(1, SIZE.num_files):
        with Path(shutil.copy(first, folder / f"{number}.mp4")).open("ab") as file:
            file.write(struct.pack(">I4sQ", 16, b"free", number))


def save_model(vae: torch.nn.Module, folder: Path) -> Path:
    """A tiny model with this VAE in place of its own."""
    rf.synthetic.save_tiny_model("wan2.1-t2v", folder)
    vae.save_pretrained(folder / "vae")
    return folder


def measure(footage: Path | None = None, rounds: int = 3, compiles: bool = ON_GPU) -> Iterator[Finding]:
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(base_dim=SIZE.base_dim).eval().to(DEVICE)
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        if footage is None:
            write_footage(scratch / "generated")
        write_files(footage or min(scratch.glob("generated/*.mp4")), scratch / "files")
        shape = {"height": SIZE.height, "width": SIZE.width}
        clip = rf.read_clip(scratch / "files" / "0.mp4", num_frames=SIZE.frames, fps=16, **shape)
        pixels = torch.from_numpy(clip.frames)[None].to(DEVICE)

        rows = compare_encoders(make_encoders(vae, compiles), pixels, rounds)
        yield Figures(
            f"Wan's VAE of width {SIZE.base_dim}, {SIZE.frames} frames of {SIZE.width}x{SIZE.height}", rows
        )
        fp32, bf16, ours = rows[0], rows[1], rows[-1 if ON_GPU else 2]
        yield from encoder_targets(fp32, bf16, ours)

        model = save_model(vae, scratch / "model")
        plan = rf.plan(
            rf.scan(scratch / "files"), model=str(model), frames=SIZE.frames, clips="head", **shape
        )
        _, report = encode_with_report(
            plan, str(scratch / "cache"), EncodeSettings(device=DEVICE.type), False
        )
    assert report.latents_encoded == SIZE.num_files

    stages = {f"{name}_seconds": seconds for name, seconds in report.stage_seconds.items()}
    yield Figures(
        f"`encode` of {SIZE.num_files} files of {SIZE.source[1]}p H.264",
        [{"clips_per_second": report.clips_per_second, **stages}],
    )
    share = report.clips_per_second * ours["seconds"]
    yield Target("`encode`, % of the VAE's rate", 100 * share, "90", verdict(share >= 0.9))


def encoder_targets(fp32: dict, bf16: dict, ours: dict) -> Iterator[Target]:
    for name, stock, least in (("bf16", bf16, 2), ("fp32", fp32, 3)):
        speed_up = stock["seconds"] / ours["seconds"]
        yield Target(f"Speed over diffusers in {name}", speed_up, f"{least}x", verdict(speed_up >= least))
    error, most = ours["relative_error"], bf16["relative_error"]
    yield Target("Error against strict fp32", error, f"at most bf16's, {most:.1e}", verdict(error <= most))
    if ON_GPU:
        yield Target("Peak GB", ours["peak_gb"], "under 24", verdict(ours["peak_gb"] < 24))
        yield Target("Seconds a clip", ours["seconds"], "", verdict(ours["seconds"] <= 0.4), aim="0.40")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--footage", type=Path, help="real video to scale to 1080p; default: generated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="add the compiled path on a CPU too")
    args = parser.parse_args()
    print(NAME)
    print_machine("torch", "diffusers")
    print_findings(measure(args.footage, args.rounds, ON_GPU or args.compile))


if __name__ == "__main__":
    main()
