"""Training speed against a stock diffusers loop, and LoRA steps under a 24 GB cap.

    python benchmarks/training.py [clip] [mixed] [attention] [memory] [flags of `reelfeed train`]

The flags are for trying other speed settings, such as --recompute=0.4, in the first two cases.
With a GPU the models have their real size and random weights. On a CPU they are tiny twins and every side
is a quarter as long: that runs all the code, and says nothing about the targets, which are for one H100.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import interleave, print_machine, print_table
from torch._dynamo.utils import counters
from torch.nn.attention.varlen import varlen_attn

import reelfeed as rf
from reelfeed import cli
from reelfeed.devices import release_memory
from reelfeed.families.segment_attention import Spans, attend
from reelfeed.training.meters import known_peak_tflops
from reelfeed.training.shapes import synthetic_shapes

REPOSITORY = Path(__file__).parents[1]
sys.path.append(str(REPOSITORY / "tests"))
from support.latents import write_cache  # noqa: E402

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
SHRINK = 1 if ON_GPU else 4
BATCH_TOKENS = 32768 // SHRINK**2
GROUP = 8  # batches that would run side by side on as many ranks
STOCK = "stock diffusers"

# As in the baseline, weights and optimizer state have the type that is computed in, and nothing is clipped.
LIKE_THE_BASELINE = ["--method=full", "--master-weights=false", "--max-grad-norm=0"]
FAST = [f"--compile={ON_GPU}", "--recompute=0.5", "--keep-attention"]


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


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def train(*flags):
    """The metrics of `reelfeed train`, or None if it failed. It says why on stderr."""
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(sys.stderr):
        status = cli.main(["train", *map(str, flags), f"--output={output}", "--no-save", "--eval-samples=0"])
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


def race(model, shapes, batches_per_step, ours, rounds, folder):
    """Each contender's median pass over the same samples. All warm up first, which compiles."""
    cache = make_cache(folder, model, shapes)
    contenders = {STOCK: functools.partial(stock_pass, model, shapes, batches_per_step)}
    stock_pass(model, np.unique(shapes, axis=0), batches_per_step)
    for name, flags in ours.items():
        release_memory(DEVICE)
        flags = [f"--batches-per-step={batches_per_step}", f"--balance-ranks={batches_per_step}", *flags]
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


def report(case, model, shapes, passes, min_speed_up, min_mfu=None):
    """Prints the passes, and returns the rows of the table of targets."""
    tflop = 3 * model.spec.flops(model.spec.num_tokens(*shapes.T)).sum() / 1e12
    peak_tflops = known_peak_tflops(DEVICE)
    rows, targets = [], []
    for name, done in passes.items():
        if done is None:
            rows.append([name, "failed", *[""] * 4])
            targets.append([f"{case}, {name}", "failed", f"{min_speed_up}x", "", "no"])
            continue
        speed_up, rate = passes[STOCK].seconds / done.seconds, tflop / done.seconds
        mfu = peak_tflops and rate / peak_tflops
        memory = f"{done.peak_bytes / 1e9:.1f}" if ON_GPU else ""
        rows.append([name, f"{done.seconds:.2f}", f"{speed_up:.2f}x", f"{rate:.3g}", percent(mfu), memory])
        if name == STOCK:
            continue
        checks = [("speed", f"{speed_up:.2f}x", f"{min_speed_up}x", "", speed_up >= min_speed_up)]
        if mfu:
            checks.append(("MFU", percent(mfu), percent(min_mfu), "48%", mfu >= (min_mfu or 0)))
        checks.append(("waiting for data", percent(done.wait_share), "under 1%", "", done.wait_share < 0.01))
        if (idle := done.idle_share) is not None:
            shares = f"{percent(idle)}; {percent(done.full_steps_idle_share)} in steps with no filler"
            checks.append((f"idle share of {GROUP} ranks", shares, "under 5%", "2%", idle < 0.05))
        targets += [[f"{case}, {name}: {what}", *cells, verdict(met)] for what, *cells, met in checks]
    print(f"{case}: {len(shapes)} samples\n")
    print_table(["Trainer", "Seconds", "Speed", "TFLOP/s", "MFU", "Peak GB"], rows)
    return targets


def percent(share):
    return "" if share is None else f"{share:.1%}"


def verdict(is_met):
    return ("yes" if is_met else "no") if ON_GPU else "needs a GPU"


def clip(model, args, folder):
    shapes = shrink([[81, 480, 832]] * 8)
    passes = race(model, shapes, 1, {"reelfeed": args.flags}, args.rounds, folder / "clip")
    return report(f"81 frames of {shapes[0, 2]}x{shapes[0, 1]}", model, shapes, passes, min_speed_up=1.2)


def mixed(model, args, folder):
    mix = REPOSITORY / "benchmarks" / "mixed.json"
    shapes = shrink(synthetic_shapes(f"synthetic:{mix}", args.samples, {}, model.spec))
    shapes = np.random.default_rng(0).permutation(shapes)
    flags = [f"--batch-tokens={BATCH_TOKENS}", *args.flags]
    ours = {"buckets": flags, "packed": [*flags, "--pack"]}
    if ON_GPU:
        ours["packed, varlen_attn"] = [*flags, "--pack", "--attention=flash"]
    passes = race(model, shapes, GROUP, ours, args.rounds, folder / "mixed")
    return report("mixed.json", model, shapes, passes, min_speed_up=1.6, min_mfu=0.4)


def attention(model, args, folder):
    """Self-attention of one block over a pack, forward and backward."""
    heads, width = (12, 128) if ON_GPU else (4, 24)
    packs = [[32760], [7800] * 4, [1560] * 21, [252] * 130, [14040, 7800, 5292, 1560, 1560, 1260, 252, 252]]
    rows = []
    for pack in packs:
        lengths = [length // SHRINK**2 for length in pack]
        kernels = attention_kernels(lengths)
        inputs = torch.randn(4, sum(lengths), heads, width, device=DEVICE, dtype=DTYPE)
        calls = {name: functools.partial(gradients, kernel, *inputs) for name, kernel in kernels.items()}
        for first, second in itertools.pairwise([call() for call in calls.values()]):
            torch.testing.assert_close(first, second, atol=0.05, rtol=0.05)
        seconds = interleave(calls, rounds=9, clock=now)
        label = (
            f"{len(pack)} x {lengths[0]:,}"
            if len(set(pack)) == 1
            else f"{lengths[0]:,} down to {lengths[-1]}"
        )
        per_segment, _, one_call = seconds.values()
        rows.append(
            [label, *(f"{1000 * each:.2f}" for each in seconds.values()), f"{one_call / per_segment:.2f}x"]
        )
    print(f"Attention over a pack, forward and backward, {heads} heads of {width}, in ms\n")
    print_table(["Segments x tokens", *kernels, "Speed of the first over the last"], rows)
    return []


def attention_kernels(lengths):
    spans = Spans.of(torch.tensor([0, *itertools.accumulate(lengths)]), DEVICE)
    kernels = {
        "per segment": lambda *qkv: attend(*qkv, spans, spans, "other"),
        "per segment, as compiled blocks call it": lambda *qkv: torch.ops.reelfeed.segment_attention(
            *qkv, spans.on_cpu, spans.on_cpu
        )[0],
    }
    if ON_GPU:
        bounds, longest = spans.on_device, max(lengths)
        return kernels | {"varlen_attn": lambda *qkv: varlen_attn(*qkv, bounds, bounds, longest, longest)}

    # varlen_attn has no CPU kernel. The one call that remains is attention under a mask.
    mask = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool) for length in lengths))

    def masked(*qkv):
        heads_first = (tensor.transpose(0, 1)[None] for tensor in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask)[0].transpose(0, 1)

    return kernels | {"one call under a mask": masked}


def gradients(kernel, output_gradient, *qkv):
    qkv = [tensor.detach().requires_grad_() for tensor in qkv]
    return torch.autograd.grad(kernel(*qkv), qkv, output_gradient)


def memory(model, args, folder):
    """The shipped 24 GB recipes, beside the same LoRA on plain weights with no cap."""
    # Each of Wan 2.2's two experts is the 14B denoiser.
    cases = [
        ("FLUX", "flux-24gb", "flux-dev", [1, 1024, 1024], []),
        ("Wan 14B", "wan-14b-24gb", "wan2.2-t2v", [33, 480, 832], ["--experts=low"]),
    ]
    plain = ["--fp8-base=false", "--offload-blocks=0", "--optimizer=adamw"]
    rows, targets = [], []
    for title, recipe, family, shape, flags in cases:
        frames, height, width = shrink(shape)
        title = f"{title} LoRA, {frames} x {width}x{height}"
        flags = [f"synthetic:{frames}x{height}x{width}", "--steps=3", *flags]
        flags += [f"--model={'random' if ON_GPU else 'tiny'}:{family}"]
        flags += [f"--config={REPOSITORY}/recipes/finetune/{recipe}.yaml"]
        for name, extra in {"plain weights": plain, recipe: ["--memory-cap-gb=24"] * ON_GPU}.items():
            steps = train(*flags, *extra)
            peak = f"{max(step['peak_memory_bytes'] for step in steps) / 1e9:.1f}" if steps and ON_GPU else ""
            rows.append([title, name, f"{steps[-1]['wall_seconds']:.3g}" if steps else "failed", peak])
        targets.append([f"{title}: peak GB", peak, "fits under a cap of 24", "", verdict(bool(steps))])
        if ON_GPU:
            torch.cuda.set_per_process_memory_fraction(1.0)
    print_table(["Case", "Settings", "Seconds of the third step", "Peak GB"], rows)
    return targets


def main():
    cases = {case.__name__: case for case in (clip, mixed, attention, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="Default: all.")
    parser.add_argument("--rounds", type=int, default=1, help="Passes of each contender; the median counts.")
    parser.add_argument("--samples", type=int, default=1024 if ON_GPU else 384, help="Samples of the mix.")
    args, flags = parser.parse_known_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"{unknown.pop()} is no case. Write a trainer's flag as --name=value.")
    args.flags = [*LIKE_THE_BASELINE, *FAST, *flags]

    print(f"{torch.cuda.get_device_name() if ON_GPU else 'No GPU: small sizes'}; {' '.join(args.flags)}")
    print_machine("torch", "diffusers")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # As a folder, the twin has a cost model of its own size, which balancing needs.
        name = "random:wan2.1-t2v" if ON_GPU else rf.synthetic.save_tiny_model("wan2.1-t2v", folder / "model")
        model = rf.families.load(name)
        targets = [row for case in args.cases or cases for row in cases[case](model, args, folder)]
    if targets:
        print_table(["Case", "Measured", "Must reach", "Aim", "Met"], targets)


if __name__ == "__main__":
    main()
