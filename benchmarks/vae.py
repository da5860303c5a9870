"""Wan 2.1's VAE encoder against diffusers', and `encode` against the VAE's own rate. Weights are random.

python benchmarks/vae.py [--footage VIDEO]

On a GPU it runs the real architecture on 81 frames of 832x480, and judges the targets. On a CPU it runs a
narrower VAE on a small clip, which exercises the same code and says nothing about a GPU.
"""

import argparse
import copy
import dataclasses
import functools
import json
import shutil
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path

import diffusers
import torch
from decode_corpus import VIDEOS, write_video
from harness import interleave, print_machine, print_table

import reelfeed as rf
from reelfeed.encoding import EncodeSettings, encode_with_report
from reelfeed.families.encoders import VaeEncoder
from reelfeed.families.wan_vae import FastWanEncoder
from reelfeed.synthetic.footage import write_footage

GB = 1e9


@dataclasses.dataclass(frozen=True)
class Size:
    base_dim: int
    frames: int
    height: int
    width: int
    num_files: int


REAL = Size(base_dim=96, frames=81, height=480, width=832, num_files=200)
SMALL = Size(base_dim=32, frames=17, height=96, width=160, num_files=10)


def make_encoders(vae: torch.nn.Module, is_gpu: bool, compiles: bool) -> dict[str, VaeEncoder]:
    """The last is what `encode` uses for a large job."""

    def cast(dtype: torch.dtype) -> torch.nn.Module:
        return torch.nn.Module.to(copy.deepcopy(vae), dtype)

    name, dtype = ("fp16", torch.float16) if is_gpu else ("fp32", torch.float32)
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
        rows.append({"name": name, "error": error, "peak": peak})
        runs[name] = run
    seconds = interleave(runs, rounds)
    return [row | {"seconds": seconds[row["name"]]} for row in rows]


def write_files(source: Path, folder: Path, count: int) -> None:
    """Copies of one 1080p H.264 file. Each ends in its own padding box, so that its cache key differs."""
    folder.mkdir()
    first = folder / "0.mp4"
    write_video(source, first, *VIDEOS["1080p"])
    for number in range(1, count):
        with Path(shutil.copy(first, folder / f"{number}.mp4")).open("ab") as file:
            file.write(struct.pack(">I4sQ", 16, b"free", number))


def save_model(vae: torch.nn.Module, folder: Path) -> Path:
    """A tiny twin with this VAE in place of its own."""
    rf.synthetic.save_tiny_model("wan2.1-t2v", folder)
    vae.save_pretrained(folder / "vae")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--footage", type=Path, help="real video to scale to 1080p; default: generated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="add the compiled path on a CPU too")
    args = parser.parse_args()
    is_gpu = torch.cuda.is_available()
    device, size = ("cuda", REAL) if is_gpu else ("cpu", SMALL)
    print_machine("torch", "diffusers")
    print(f"{torch.cuda.get_device_name() if is_gpu else 'CPU'}: {json.dumps(dataclasses.asdict(size))}\n")

    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(base_dim=size.base_dim).eval().to(device)
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        if args.footage is None:
            write_footage(scratch / "generated")
        write_files(args.footage or min(scratch.glob("generated/*.mp4")), scratch / "files", size.num_files)
        shape = {"height": size.height, "width": size.width}
        clip = rf.read_clip(scratch / "files" / "0.mp4", num_frames=size.frames, fps=16, **shape)
        pixels = torch.from_numpy(clip.frames)[None].to(device)

        rows = compare_encoders(make_encoders(vae, is_gpu, is_gpu or args.compile), pixels, args.rounds)
        print_table(
            ["Encoder", "Seconds a clip", "Peak GB", "Relative error against strict fp32"],
            [
                [r["name"], f"{r['seconds']:.3f}", f"{r['peak']:.1f}" if is_gpu else "", f"{r['error']:.1e}"]
                for r in rows
            ],
        )
        model = save_model(vae, scratch / "model")
        plan = rf.plan(
            rf.scan(scratch / "files"), model=str(model), frames=size.frames, clips="head", **shape
        )
        _, report = encode_with_report(plan, str(scratch / "cache"), EncodeSettings(device=device), False)
    assert report.latents_encoded == size.num_files

    fp32, bf16, ours = rows[0], rows[1], rows[-1 if is_gpu else 2]
    share = report.clips_per_second * ours["seconds"]
    results = [
        (
            "Speed over diffusers in bf16",
            "2x",
            f"{bf16['seconds'] / ours['seconds']:.2f}x",
            bf16["seconds"] >= 2 * ours["seconds"],
        ),
        (
            "Speed over diffusers in fp32",
            "3x",
            f"{fp32['seconds'] / ours['seconds']:.2f}x",
            fp32["seconds"] >= 3 * ours["seconds"],
        ),
        (
            "Error",
            f"at most bf16's, {bf16['error']:.1e}",
            f"{ours['error']:.1e}",
            ours["error"] <= bf16["error"],
        ),
        ("`encode` from 1080p H.264, of the VAE's rate", "90%", f"{share:.0%}", share >= 0.9),
    ]
    if is_gpu:
        results += [
            ("Peak memory", "under 24 GB", f"{ours['peak']:.1f} GB", ours["peak"] < 24),
            ("Seconds a clip (an aim)", "0.40", f"{ours['seconds']:.2f}", ours["seconds"] <= 0.4),
        ]
    print_table(
        ["Measure", "Target on an H100", "Result", "Met"],
        [[*row, ("yes" if met else "no") if is_gpu else "not judged on a CPU"] for *row, met in results],
    )
    stages = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in report.stage_seconds.items())
    print(f"`encode`: {report.clips_per_second:.2f} clips a second; {stages}.")


if __name__ == "__main__":
    main()
