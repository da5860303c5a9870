"""Short training runs, in this process or on several ranks."""

import json
import multiprocessing
import os
import pkgutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import reelfeed as rf
from reelfeed.training import metrics as metrics_module
from reelfeed.training import train
from support.latents import random_samples, write_cache
from support.media import write_image, write_video

MODEL = "tiny:wan2.1-t2v"
# 6, 15 and 18 tokens: two ranks cannot share them all evenly.
SYNTHETIC = "synthetic:1x32x48,1x48x80,5x48x48"
LORA_FILE = "pytorch_lora_weights.safetensors"


def run(output, data=SYNTHETIC, model=MODEL, **options):
    defaults = {"eval_samples": 0} | ({"synthetic_samples": 7} if str(data).startswith("synthetic:") else {})
    return train(data, model, output, **defaults | options)


def run_until_killed(output, home, name, options):
    """The process kills itself just after its second call of this function in `reelfeed.training`."""
    os.environ["REELFEED_HOME"] = home
    function, calls = pkgutil.resolve_name(f"reelfeed.training.{name}"), []

    def deadly(*args):
        calls.append(function(*args))
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return calls[-1]

    with mock.patch(f"reelfeed.training.{name}", deadly):
        run(output, **options)


def stop_after(monkeypatch, step):
    line = metrics_module.plain_line

    def interrupt(row, num_steps):
        if row["step"] == step - 1:  # The signal is noticed in the step after.
            signal.raise_signal(signal.SIGINT)
        return line(row, num_steps)

    monkeypatch.setattr(metrics_module, "plain_line", interrupt)


def metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def losses(output, key="loss"):
    return [row[key] for row in metrics(output)]


def trained_weights(output):
    output = Path(output)
    files = [*output.glob(LORA_FILE), *output.glob("transformer/*.safetensors")]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def write_footage(folder, tints=(0, 1)):
    folder.mkdir(parents=True, exist_ok=True)
    for tint in tints:
        write_video(folder / f"clip_{tint}.mp4", num_frames=9, fps=16, tint=tint)
        write_image(folder / f"still_{tint}.png", 64, 48, tint=tint)
    return folder


def write_model_cache(folder, shapes, change=lambda samples: None, **columns):
    """A cache of random tensors that fit MODEL. `change` may edit the samples first."""
    spec = rf.families.load(MODEL).spec
    samples = random_samples(shapes, spec)
    change(samples)
    return write_cache(folder, shapes, samples, spec, **columns)


def on_ranks(world_size, function, *args, **kwargs):
    """Calls a function of `support` on every rank of a gloo job, and returns what each gave or raised.

    The ranks fork from a server that has done the slow imports once.
    """
    context = multiprocessing.get_context("forkserver")
    models = [f"diffusers.models.transformers.transformer_{name}" for name in ("wan", "flux", "qwenimage")]
    context.set_forkserver_preload(["reelfeed.training.launching", "reelfeed.tools.check", *models])
    with tempfile.TemporaryDirectory() as folder:
        job = (world_size, folder, os.environ["REELFEED_HOME"], function, args, kwargs)
        torch.multiprocessing.start_processes(_run_rank, job, world_size, start_method="forkserver")
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(world_size)]


def _run_rank(rank, world_size, folder, home, function, args, kwargs):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), REELFEED_HOME=home)
    store = dist.FileStore(os.path.join(folder, "store"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    try:
        result = function(*args, **kwargs)
    except rf.ReelfeedError as error:
        result = f"refused: {error}"
    Path(folder, f"{rank}.json").write_text(json.dumps(result, default=repr))
    dist.destroy_process_group()


def run_each(runs):
    """`run` with each of these sets of arguments, so that they share one launch."""
    for arguments in runs:
        run(**arguments)


def check_families(families, wrong_scale=None):
    from reelfeed.tools import check as checking
    from reelfeed.training.parallel import ulysses

    checking._STEPS = 2  # The second is the first in which a LoRA has all its gradients.
    if wrong_scale:
        gather = ulysses._Split._gather

        def scaled_gather(*args):
            whole = gather(*args)
            whole.register_hook(lambda gradient: gradient * wrong_scale)
            return whole

        ulysses._Split._gather = scaled_gather
    rows = [checking.check_here(rf.families.load(f"tiny:{name}"), torch.device("cpu")) for name in families]
    return [[(row.layout, row.method, row.is_equal, row.loss_error) for row in part] for part in rows]
