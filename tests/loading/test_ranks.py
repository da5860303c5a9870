import runpy

import numpy as np
import pytest
import safetensors.torch
import torch

import reelfeed as rf
from support import forked_ranks
from support.forked_ranks import GRADIENT_CASES, GRADIENT_DATA, run_ranks, run_script
from support.latents import REPOSITORY

EXAMPLES = REPOSITORY / "examples"


def expected_gradients():
    """From each sample's own loss and the definition of each mean. The batches' weights are not used."""
    model, gradients = forked_ranks.gradient_model(), []
    singles = list(rf.Loader(GRADIENT_DATA, shuffle=False))
    tokens = torch.tensor([batch["latents"].numel() for batch in singles])
    for options in GRADIENT_CASES:
        steps = [np.concatenate(step) for step in rf.Loader(GRADIENT_DATA, **options).preview()]
        for ids in steps:
            losses = torch.cat([forked_ranks.sample_losses(model, singles[index]) for index in ids])
            loss = {
                "step": losses.mean(),
                "sample": losses.sum() / (len(singles) / len(steps)),
                "token": (losses * tokens[ids]).sum() / (tokens.sum() / len(steps)),
            }[options["loss_mean"]]
            gradients += torch.autograd.grad(loss, model.weight)
    return torch.stack(gradients)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_gradients_agree_on_any_number_of_gloo_ranks(tmp_path, world_size):
    run_ranks(world_size, forked_ranks.save_gradients, tmp_path)
    for rank in range(world_size):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt", weights_only=True), expected_gradients()
        )


def saved_weight(name, folder):
    if name == "accelerate":
        return safetensors.torch.load_file(folder / "checkpoint/model.safetensors")["convolution.weight"]
    if name == "lightning":
        return torch.load(folder / "checkpoint.ckpt", weights_only=True)["state_dict"][
            "denoiser.convolution.weight"
        ]
    return torch.load(folder / "checkpoint.pt", weights_only=True)["model"]["convolution.weight"]


@pytest.mark.parametrize("name", ["ddp", "accelerate", "lightning"])
def test_an_example_stopped_and_resumed_ends_where_one_unbroken_process_does(tmp_path, name):
    toy = runpy.run_path(EXAMPLES / "toy_model.py")
    data = toy["load_data"]()
    model, loader = toy["make_model"](data), rf.Loader(data, **toy["LOADER_OPTIONS"], epochs=3)
    optimizer, weights = toy["make_optimizer"](model), []
    for batches in loader.steps():
        for batch in batches:
            (model(batch["latents"], batch["seed"]) * batch["weight"]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        weights.append(model.convolution.weight.detach().clone())

    # In the first epoch, again in it, at its edge, and through the whole of the second.
    epoch = len(weights) // 3
    for steps in (2, 3, epoch, 2 * epoch + 2):
        run_ranks(2, run_script, EXAMPLES / f"{name}_loop.py", "--output", tmp_path, "--steps", steps)
        torch.testing.assert_close(saved_weight(name, tmp_path), weights[steps - 1])
