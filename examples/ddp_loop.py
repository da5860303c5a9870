"""The loader in a plain DistributedDataParallel loop. Run it again with more steps, and it resumes.

torchrun --nproc-per-node 2 examples/ddp_loop.py --output runs/ddp --steps 20
"""

import contextlib
import os

import torch
import torch.distributed as dist
from toy_model import LOADER_OPTIONS, load_data, make_model, make_optimizer, parse_flags

import reelfeed as rf


def main():
    flags = parse_flags()
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")

    data = load_data()
    loader = rf.Loader(data, **LOADER_OPTIONS, epochs=None, device=device)
    model = make_model(data).to(device)
    optimizer = make_optimizer(model)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint = flags.output / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location=device, weights_only=True).items():
            parts[name].load_state_dict(state)

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    steps_left = range(loader.state_dict()["step"], flags.steps)
    for _, batches in zip(steps_left, loader.steps(), strict=False):
        for batch in batches:
            with contextlib.nullcontext() if batch["is_last_in_step"] else parallel.no_sync():
                losses = parallel(batch["latents"], batch["seed"])
                (losses * batch["weight"]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    if dist.get_rank() == 0:  # The loader's state is the same on every rank.
        flags.output.mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        print(
            "Stopped after step {step}, at step {step_in_epoch} of epoch {epoch}.".format(
                **loader.state_dict()
            )
        )
    del parallel  # If DDP outlives a gloo group, freeing it can deadlock.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
