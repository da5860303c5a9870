"""The loader under Hugging Face Accelerate. Run it again with more steps, and it resumes.

torchrun --nproc-per-node 2 examples/accelerate_loop.py --output runs/accelerate --steps 20
"""

import contextlib

import torch
from accelerate import Accelerator
from toy_model import LOADER_OPTIONS, load_data, make_model, make_optimizer, parse_flags

import reelfeed as rf


def main():
    flags = parse_flags()
    # gradient_accumulation_steps stays 1: the batches' weights already average over the step.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())

    data = load_data()
    loader = rf.Loader(data, **LOADER_OPTIONS, epochs=None, device=accelerator.device)
    model = make_model(data)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))

    accelerator.register_for_checkpointing(loader)
    checkpoint = flags.output / "checkpoint"
    if checkpoint.exists():
        accelerator.load_state(checkpoint)

    steps_left = range(loader.state_dict()["step"], flags.steps)
    for _, batches in zip(steps_left, loader.steps(), strict=False):
        for batch in batches:
            with contextlib.nullcontext() if batch["is_last_in_step"] else accelerator.no_sync(model):
                losses = model(batch["latents"], batch["seed"])
                accelerator.backward((losses * batch["weight"]).sum())
        optimizer.step()
        optimizer.zero_grad()

    accelerator.save_state(checkpoint)
    state = loader.state_dict()
    accelerator.print("Stopped after step {step}, at step {step_in_epoch} of epoch {epoch}.".format(**state))
    accelerator.end_training()


if __name__ == "__main__":
    main()
