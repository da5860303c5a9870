"""Training speed against a stock diffusers loop, the cost of offloading, and the recipes under a cap.

    python benchmarks/training.py [clip] [mixed] [attention] [offload] [memory] [flags of `reelfeed train`]

The flags are for trying other speed settings, such as --recompute=0.4, in the first two cases.
With a GPU the models have their real size and random weights. On a CPU they are tiny twins and every side
is a quarter as long: that runs all the code, and says nothing about the targets, which are for one H100.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import yaml
from device import DEVICE, NAME, ON_GPU, ON_REAL_GPU, now, verdict
from harness import Failure, Figures, Target, interleave, print_findings, print_machine
from torch._dynamo.utils import counters

import reelfeed as rf
from reelfeed import cli
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.devices import release_memory
from reelfeed.families.wan.segment_attention import Spans, attend, choose_kernel
from reelfeed.training.meters import known_peak_tflops
from reelfeed.training.shapes import synthetic_shapes

REPOSITORY = Path(__file__).parents[1]
sys.path.append(str(REPOSITORY / "tests"))
from support.latents import write_cache  # noqa: E402

DTYPE = compute_dtype("auto", DEVICE)
SHRINK = 1 if ON_REAL_GPU else 8 if ON_GPU else 4
BATCH_TOKENS = 32768 // SHRINK**2
GROUP = 8  # batches that would run side by side on as many ranks
STOCK = "stock diffusers"

# As in the baseline, weights and optimizer state have the type that is computed in, and nothing is clipped.
LIKE_THE_BASELINE = ["--method=full", "--master-weights=false", "--max-grad-norm=0"]
FAST = [f"--compile={ON_REAL_GPU}", "--recompute=0.5", "--keep-attention"]
UNRECORDED = ["--no-save", "--eval-samples=0"]
BATCHINGS = {"buckets": [], "packed": ["--pack"], "varlen": ["--pack", "--attention=flash"]}

RECIPES = {path.stem: path for path in sorted(REPOSITORY.glob("recipes/finetune/*gb.yaml"))}
# By the start of a recipe's name: a family of that size, and the height and width of its samples.
# Each of Wan 2.2's two experts is the 14B denoiser.
RECIPE_CASES = {
    "flux": ("flux-dev", [1024, 1024], []),
    "wan-14b": ("wan2.2-t2v", [480, 832], ["--experts=low"]),
}


@dataclasses.dataclass
class Pass:
    """One pass over all samples."""

    seconds: float
    peak_bytes: int
    wait_share: float | None = None
    idle_share: float | None = None
    full_steps_idle_share: float | None = None


def shrink(shapes):
    shapes = np.array(shapes, np.int64)
    shapes[..., 1:] = shapes[..., 1:] // (16 * SHRINK) * 16
    return shapes


@contextlib.contextmanager
def small_wan():
    """Wan 1.3B, and a folder for scratch files."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # As a folder, the twin has a cost model of its own size, which balancing needs.
        name = (
            "random:wan2.1-t2v"
            if ON_REAL_GPU
            else rf.synthetic.save_tiny_model("wan2.1-t2v", folder / "model")
        )
        yield rf.families.load(name), folder


def train(*flags):
    """The metrics of `reelfeed train`, or None if it failed. It says why on stderr."""
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(sys.stderr):
        status = cli.main(["train", *map(str, flags), f"--output={output}", *UNRECORDED])
        release_memory(DEVICE)
        if status:
            return None
        return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def reelfeed_pass(cache, model, flags):
    """Loading is timed too, from the first batch on."""
    compiled = counters["stats"]
    num_graphs = compiled["unique_graphs"]
    steps = train(cache.location, f"--model={model.name}", "--epochs=1", *flags)
    if (
        compiled["unique_graphs"] != num_graphs
    ):  # The warm-up missed a kind of batch, so this pass was one too.
        steps = train(cache.location, f"--model={model.name}", "--epochs=1", *flags)
    if steps is None:
        return None
    if sum(step["samples"] for step in steps) != len(cache):
        raise SystemExit("The trainer left samples out, so its time cannot be compared with the baseline's.")
    seconds = sum(step["wall_seconds"] for step in steps)
    groups = np.array([step["batch_seconds"] for step in steps])
    measured = Pass(seconds, max(step["peak_memory_bytes"] for step in steps))
    measured.wait_share = sum(step["data_wait_seconds"] for step in steps) / seconds
    if groups.shape[1] == GROUP:
        # A filler takes time, and is idleness all the same.
        is_real = real_batches(cache, flags)
        busy, longest, is_full = (groups * is_real).mean(1), groups.max(1), is_real.all(1)
        measured.idle_share = 1 - busy.sum() / longest.sum()
        if is_full.any():
            measured.full_steps_idle_share = 1 - busy[is_full].sum() / longest[is_full].sum()
    return measured


def real_batches(cache, flags):
    """bool (steps, GROUP): False for the fillers that complete the epoch."""
    schedule = {"batches_per_step": GROUP, "balance_ranks": GROUP, "pack": "--pack" in flags}
    loader = rf.Loader(cache, batch_tokens=BATCH_TOKENS, **schedule)
    return np.array([[bool((batch["sample_id"] >= 0).any()) for batch in step] for step in loader.steps()])


def stock_pass(model, shapes, batches_per_step):
    """diffusers' denoiser, eager and checkpointed, one sample a batch. Its data is made on the device."""
    denoiser = model.load_denoiser(device=DEVICE, dtype=DTYPE).train().requires_grad_()
    denoiser.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW(denoiser.parameters(), lr=1e-5, fused=True)
    text = torch.randn(1, 512, denoiser.config.text_dim, device=DEVICE, dtype=DTYPE)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    start = now()
    for number, shape in enumerate(shapes.tolist(), 1):
        clean, noise = torch.randn(2, 1, *model.spec.latent_shape(*shape), device=DEVICE)
        sigma = torch.rand(1, device=DEVICE)
        noisy = ((1 - sigma) * clean + sigma * noise).to(DTYPE)
        prediction = denoiser(noisy, 1000 * sigma, text, return_dict=False)[0]
        torch.nn.functional.mse_loss(prediction.float(), noise - clean).backward()
        if number % batches_per_step == 0 or number == len(shapes):
            optimizer.step()
            optimizer.zero_grad()
    return Pass(now() - start, torch.cuda.max_memory_allocated() if ON_GPU else 0)


def make_cache(folder, model, shapes):
    def entry(*shape):
        return torch.randn(shape).bfloat16()

    text_width = model.spec.text_shapes["text_embeds"][1]
    samples = [
        {
            "latents": [{"latents": entry(*model.spec.latent_shape(*shape))}],
            "texts": [{"text_embeds": entry(40 + index % 81, text_width)}],
        }
        for index, shape in enumerate(shapes.tolist())
    ]
    return write_cache(str(folder), shapes, samples, model.spec)


def race(model, shapes, batches_per_step, ours, rounds, folder, with_stock=True):
    """Each contender's median pass over the same samples. All warm up first, which compiles."""
    cache = make_cache(folder / "cache", model, shapes)
    contenders = {}
    if with_stock:
        contenders[STOCK] = functools.partial(stock_pass, model, shapes, batches_per_step)
        stock_pass(model, np.unique(shapes, axis=0), batches_per_step)
    for name, flags in ours.items():
        release_memory(DEVICE)
        schedule = [f"--batches-per-step={batches_per_step}", f"--balance-ranks={batches_per_step}"]
        flags = [*schedule, *LIKE_THE_BASELINE, *FAST, *flags]
        contenders[name] = functools.partial(reelfeed_pass, cache, model, flags)
        train(cache.location, f"--model={model.name}", "--steps=3", *flags)

    passes = {name: [] for name in contenders}

    def record(name):
        passes[name].append(contenders[name]())
        release_memory(DEVICE)

    interleave({name: functools.partial(record, name) for name in contenders}, rounds)
    return {
        name: None if None in done else sorted(done, key=lambda each: each.seconds)[rounds // 2]
        for name, done in passes.items()
    }


def report(case, model, shapes, passes, min_speed_up, min_mfu=None, judges_idleness=False):
    tflop = float(3 * model.spec.flops(model.spec.num_tokens(*shapes.T)).sum() / 1e12)
    peak_tflops = known_peak_tflops(DEVICE) if ON_REAL_GPU else None
    rows = []
    for name, done in passes.items():
        if done is None:
            yield Failure(f"{case}, {name}: `reelfeed train` stopped.")
            continue
        row = {
            "trainer": name,
            "seconds": done.seconds,
            "speed_up": passes[STOCK].seconds / done.seconds if STOCK in passes else None,
            "tflops_per_second": tflop / done.seconds,
            "mfu_percent": peak_tflops and 100 * tflop / done.seconds / peak_tflops,
            "peak_gb": done.peak_bytes / 1e9 if ON_GPU else None,
        }
        if judges_idleness:
            row["idle_percent_without_fillers"] = percent(done.full_steps_idle_share)
        rows.append(row)
        if name == STOCK:
            continue
        label = f"{case}, {name}"
        if speed_up := row["speed_up"]:
            yield Target(f"{label}: speed", speed_up, f"{min_speed_up}x", verdict(speed_up >= min_speed_up))
        if mfu := row["mfu_percent"]:
            yield Target(f"{label}: MFU, %", mfu, str(min_mfu or ""), verdict(mfu >= (min_mfu or 48)), "48")
        waiting, idle = percent(done.wait_share), percent(done.idle_share)
        yield Target(f"{label}: waiting for data, %", waiting, "under 1", verdict(waiting < 1))
        if judges_idleness and idle is not None:
            yield Target(f"{label}: idle share of {GROUP} ranks, %", idle, "under 5", verdict(idle < 5), "2")
    if rows:
        yield Figures(f"{case}: {len(shapes)} samples", rows)


def percent(share):
    return None if share is None else 100 * float(share)


def clip(flags=(), rounds=1):
    shapes = shrink([[81, 480, 832]] * 8)
    with small_wan() as (model, folder):
        passes = race(model, shapes, 1, {"reelfeed": flags}, rounds, folder)
        yield from report(f"81 frames of {shapes[0, 2]}x{shapes[0, 1]}", model, shapes, passes, 1.2)


def mixed(num_samples, batchings, flags=(), rounds=1, measures=("speed", "balance")):
    """Speed needs the baseline, which is slow. Balance needs many samples, or the last step dominates."""
    mix = REPOSITORY / "benchmarks" / "mixed.json"
    ours = {name: [f"--batch-tokens={BATCH_TOKENS}", *flags, *BATCHINGS[name]] for name in batchings}
    with small_wan() as (model, folder):
        shapes = shrink(synthetic_shapes(f"synthetic:{mix}", num_samples, {}, model.spec))
        shapes = np.random.default_rng(0).permutation(shapes)
        passes = race(model, shapes, GROUP, ours, rounds, folder, with_stock="speed" in measures)
        yield from report("mixed.json", model, shapes, passes, 1.6, 40, judges_idleness="balance" in measures)


def attention():
    """Self-attention of one block over a pack, forward and backward."""
    heads, width = (12, 128) if ON_REAL_GPU else (4, 24)
    packs = [[32760], [7800] * 4, [1560] * 21, [252] * 130, [14040, 7800, 5292, 1560, 1560, 1260, 252, 252]]
    rows = []
    for pack in packs:
        lengths = [length // SHRINK**2 for length in pack]
        kernels = attention_kernels(lengths, width)
        inputs = torch.randn(4, sum(lengths), heads, width, device=DEVICE, dtype=DTYPE)
        calls = {name: functools.partial(gradients, kernel, *inputs) for name, kernel in kernels.items()}
        for first, second in itertools.pairwise([call() for call in calls.values()]):
            torch.testing.assert_close(first, second, atol=0.05, rtol=0.05)
        seconds = interleave(calls, rounds=1 if ON_GPU and not ON_REAL_GPU else 9, clock=now)
        is_even = len(set(pack)) == 1
        label = f"{len(pack)} x {lengths[0]:,}" if is_even else f"{lengths[0]:,} down to {lengths[-1]}"
        rows.append({"segments": label} | {f"{name}_ms": 1000 * each for name, each in seconds.items()})
    yield Figures(f"Attention over a pack, forward and backward, {heads} heads of {width}", rows)


def attention_kernels(lengths, width):
    """The calls that a packed block can make on this device."""
    spans = Spans.of(torch.tensor([0, *itertools.accumulate(lengths)]), DEVICE)
    default = choose_kernel(width, DTYPE, DEVICE)
    kernels = {"per_segment": lambda *qkv: attend(*qkv, spans, spans, default)}
    if default == "fused":
        operator = torch.ops.reelfeed.segment_attention
        kernels["per_segment_when_compiled"] = lambda *qkv: operator(*qkv, spans.on_cpu, spans.on_cpu)[0]
    if ON_GPU:
        varlen = {"varlen_attn": lambda *qkv: attend(*qkv, spans, spans, "varlen")}
        return kernels if default == "other" else kernels | varlen

    # varlen_attn has no CPU kernel. The one call that remains is attention under a mask.
    mask = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool) for length in lengths))

    def masked(*qkv):
        heads_first = (tensor.transpose(0, 1)[None] for tensor in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask)[0].transpose(0, 1)

    return kernels | {"one_call_under_a_mask": masked}


def gradients(kernel, output_gradient, *qkv):
    qkv = [tensor.detach().requires_grad_() for tensor in qkv]
    return torch.autograd.grad(kernel(*qkv), qkv, output_gradient)


def lora_case(name, frames):
    """A title, and the flags that put random weights and latents in the place of a model and footage."""
    family, sides, flags = RECIPE_CASES[name]
    _, height, width = shrink([frames, *sides])
    flags = [
        f"synthetic:{frames}x{height}x{width}",
        f"--model={'random' if ON_REAL_GPU else 'tiny'}:{family}",
        *flags,
    ]
    return f"{name} LoRA, {frames} frames of {width}x{height}", flags


def offload(rounds=2):
    """A LoRA step with half of the blocks offloaded, and with none. Every block is recomputed in both."""
    title, flags = lora_case("wan-14b", 33)
    if ON_REAL_GPU and torch.cuda.mem_get_info()[1] < 40e9:
        title, flags = f"{title}, in fp8", [*flags, "--fp8-base"]
    runs = {0.0: [], 0.5: []}

    def record(share):
        runs[share].append(train(*flags, "--steps=4", "--recompute=1", f"--offload-blocks={share}"))

    interleave({share: functools.partial(record, share) for share in runs}, rounds)
    if any(None in done for done in runs.values()):
        yield Failure(f"{title}: `reelfeed train` stopped.")
        return
    rows = [
        {"offloaded_share": share} | step_figures([step for steps in done for step in steps[1:]])
        for share, done in runs.items()
    ]
    yield Figures(title, rows)
    slower = 100 * (rows[1]["step_seconds"] / rows[0]["step_seconds"] - 1)
    yield Target(
        "Offloading half of the blocks: % slower than none", slower, "at most 10", verdict(slower <= 10), "3"
    )


def memory(recipe):
    """A recipe on a card of its size, beside what `train --dry-run` forecasts."""
    name, _, size = recipe.rpartition("-")
    cap_gb = int(size.removesuffix("gb"))
    title, flags = lora_case(name, int(np.max(yaml.safe_load(RECIPES[recipe].read_text()).get("frames", 1))))
    flags += [f"--config={RECIPES[recipe]}", "--steps=3"]
    if (forecast := dry_run(*flags)) is None:
        yield Failure(f"{recipe}: `reelfeed train --dry-run` stopped.")
        return
    row = {
        "recipe": recipe,
        "chosen": " ".join(forecast["flags"]),
        "forecast_gb": forecast["gpu_bytes"] / 1e9,
    }
    if ON_GPU and torch.cuda.mem_get_info()[1] < 0.95e9 * cap_gb:
        yield Figures(f"{title}: not run, since this GPU is smaller", [row])
        return
    steps = train(*flags, *[f"--memory-cap-gb={cap_gb}"] * ON_GPU)
    if steps is None:
        yield Figures(title, [row])
        yield Failure(f"{recipe}: `reelfeed train` stopped under a cap of {cap_gb} GB.")
        return
    row |= step_figures(steps[1:])
    yield Figures(title, [row])
    if peak_gb := row["peak_gb"]:
        yield Target(f"{recipe}: peak GB", peak_gb, f"under {cap_gb}", verdict(peak_gb < cap_gb))
        above = 100 * (row["forecast_gb"] / peak_gb - 1)
        yield Target(f"{recipe}: forecast, % above the peak", above, "-3 to 10", verdict(-3 <= above <= 10))


def dry_run(*flags):
    """The forecast, or None if there is none."""
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["train", *flags, f"--output={output}", *UNRECORDED, "--dry-run", "--json"])
    return None if status else json.loads(printed.getvalue())


def step_figures(steps):
    return {
        "step_seconds": statistics.median(step["wall_seconds"] for step in steps),
        "peak_gb": max(step["peak_memory_bytes"] for step in steps) / 1e9 if ON_GPU else None,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="Default: all.")
    parser.add_argument("--rounds", type=int, default=1, help="Passes of each contender; the median counts.")
    parser.add_argument(
        "--samples", type=int, default=1024 if ON_REAL_GPU else 384, help="Samples of the mix."
    )
    args, flags = parser.parse_known_args()
    batchings = [name for name in BATCHINGS if ON_GPU or name != "varlen"]
    cases = {
        "clip": clip(flags, args.rounds),
        "mixed": mixed(args.samples, batchings, flags, args.rounds),
        "attention": attention(),
        "offload": offload(args.rounds),
        "memory": itertools.chain(*map(memory, RECIPES)),
    }
    if unknown := set(args.cases) - set(cases):
        parser.error(f"{unknown.pop()} is no case. Write a trainer's flag as --name=value.")

    print(f"{NAME}; {' '.join([*LIKE_THE_BASELINE, *FAST, *flags])}")
    print_machine("torch", "diffusers")
    print_findings(finding for case in args.cases or cases for finding in cases[case])


if __name__ == "__main__":
    main()
