"""Optimizers from libraries, and the average of the weights."""

import logging

import prodigyopt
import pytest
import schedulefree
import torch
import transformers
from safetensors.torch import load_file

import reelfeed as rf
from reelfeed.training.optimizer import Optimizer, learning_rate
from reelfeed.training.optimizer_trial import check_optimizer, memory_needs
from reelfeed.training.options import Options
from reelfeed.training.parallel.shards import Shard, ShardReader
from support.training import losses, run, trained_weights

SHAPES = {"matrix": (6, 4), "zeros": (4, 6), "vector": (5,)}
NO_SCALER = torch.amp.GradScaler("cpu", enabled=False)
# Each has our options, and the same optimizers made by hand from the three weights.
CASES = {
    "prodigy": (
        {"optimizer": "prodigy", "optimizer_args": "d_coef=2 betas=0.8,0.9 d0=1e-3"},
        lambda w: [
            prodigyopt.Prodigy(
                w, 1, (0.8, 0.9), d_coef=2, d0=1e-3, safeguard_warmup=True, use_bias_correction=True
            )
        ],
    ),
    "adafactor": (
        {"optimizer": "adafactor", "weight_decay": 0.5},
        lambda w: [
            transformers.Adafactor(w, 1e-4, weight_decay=0.5, scale_parameter=False, relative_step=False)
        ],
    ),
    "schedule-free": (
        {"optimizer": "schedule-free", "adam_beta1": 0.8, "learning_rate": 0.1},
        lambda w: [schedulefree.AdamWScheduleFree(w, 0.1, (0.8, 0.999))],
    ),
    "muon": (
        {"optimizer": "muon"},
        lambda w: [
            torch.optim.Muon(w[:2], 1e-4, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(w[2:], 1e-4, weight_decay=0, fused=True),
        ],
    ),
    "by path": (
        {"optimizer": "torch.optim.NAdam", "optimizer_args": ["momentum_decay=0.1", "foreach=false"]},
        lambda w: [torch.optim.NAdam(w, momentum_decay=0.1)],
    ),
}


def draw(name, seed):
    return torch.randn(SHAPES[name], generator=torch.Generator().manual_seed(seed))


def new_weights():
    return {name: torch.nn.Parameter(draw(name, 0) * (name != "zeros")) for name in SHAPES}


def set_gradients(weights, step):
    for name, weight in weights.items():
        weight.grad = draw(name, 1) + draw(name, step) / 4


@pytest.mark.parametrize(("given", "by_hand"), CASES.values(), ids=CASES)
def test_stopped_after_every_step_it_is_the_librarys_own_bit_for_bit(tmp_path, given, by_hand):
    """With its `optimizer_args`."""
    options, theirs = Options.of(given | {"max_grad_norm": 0}), new_weights()
    references = by_hand(list(theirs.values()))
    getattr(references[0], "train", list)()
    for step in range(1, 7):
        optimizer = Optimizer(ours := new_weights(), options.optimizer, ("matrix", "zeros"))
        if step > 1:
            optimizer.load(ShardReader(tmp_path / str(step - 1)))
        set_gradients(ours, step)
        optimizer.step(learning_rate(options, step, 6), NO_SCALER)
        with optimizer.evaluating():
            evaluated = {name: weight.detach().clone() for name, weight in ours.items()}
        Shard(optimizer.tensors(), 0).write(tmp_path / str(step))
        set_gradients(theirs, step)
        for reference in references:
            reference.step()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    getattr(references[0], "eval", list)()
    torch.testing.assert_close(
        evaluated, {name: each.detach() for name, each in theirs.items()}, rtol=0, atol=0
    )


def test_the_average_weighs_each_step_by_the_decay_and_skips_an_overflow():
    weights, seen = new_weights(), []
    settings = Options.of({"optimizer": "muon", "ema_decay": 0.5}).optimizer
    optimizer, scaler = Optimizer(weights, settings, ["matrix"]), torch.amp.GradScaler("cpu", init_scale=4)
    for step in range(1, 5):
        scaler.scale(sum((weight * draw(name, step)).sum() for name, weight in weights.items())).backward()
        weights["vector"].grad[0] *= float("inf") if step == 2 else 1
        if optimizer.step(0.1, scaler).isfinite():
            seen.append(weights["matrix"].detach().clone())
        scaler.update()
    with optimizer.evaluating():
        torch.testing.assert_close(weights["matrix"].detach(), (seen[0] + 2 * seen[1] + 4 * seen[2]) / 7)
    assert len(seen) == 3 and torch.equal(weights["matrix"], seen[2])


@pytest.mark.parametrize(
    "given",
    [
        {"optimizer": "schedule-free", "learning_rate": 0.01},
        {"optimizer": "prodigy", "optimizer_args": "d0=1e-2", "ema_decay": 0.9, "model": "tiny:wan2.2-t2v"},
    ],
    ids=["schedule-free", "prodigy with an average"],
)
def test_a_run_resumes_exactly_and_evaluates_what_it_exports(tmp_path, given):
    """With `ema_decay`, or a schedule-free optimizer, those are not the weights that are trained."""
    common = {"data": "synthetic:1x32x32", "model": given.get("model", "tiny:wan2.1-t2v"), "eval_samples": 1}
    given = given | {"lora_targets": "blocks.0.attn1.to_q"}
    whole = run(tmp_path / "whole", steps=3, **common | given)
    run(tmp_path / "parts", steps=2, eval_every=1, **common | given)
    run(tmp_path / "parts", steps=3, **common)
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    exported = trained_weights(tmp_path / "whole")
    torch.testing.assert_close(trained_weights(tmp_path / "parts"), exported, rtol=0, atol=0)

    (stored,) = (tmp_path / "whole").glob("checkpoints/*3/tensors/transformer/*")
    live = load_file(stored)["blocks.0.attn1.to_q.lora_B.default.weight"]
    assert not torch.allclose(live, exported["transformer.blocks.0.attn1.to_q.lora_B.weight"])
    again = run(tmp_path / "again", steps=1, init_lora=tmp_path / "whole", save=False, **common)
    assert again.loss_before == whole.loss_after


class Forgetful(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] /= self.count
        super().step()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"optimizer": "Prodigy"}, "Did you mean 'prodigy'"),
        ({"optimizer": "os.system"}, "Python's own library"),
        ({"optimizer": "pytest.__main__"}, "private"),
        ({"optimizer": "torch.load"}, "no subclass of torch.optim.Optimizer"),
        ({"optimizer": "torch.nn.Linear"}, "no subclass of torch.optim.Optimizer"),
        ({"optimizer": "absent_package.Lion"}, "install its package"),
        ({"optimizer": "torch.optim.LBFGS"}, "fails in a trial.*closure"),
        ({"optimizer": "torch.optim.Muon", "method": "full"}, "fails in a trial.*2D"),
        ({"optimizer": "torch.optim.Forgetful"}, "would not resume exactly"),
        ({"optimizer": "torch.optim.Rprop", "weight_decay": 0.1}, "takes no `weight_decay`"),
        ({"optimizer": "transformers.Adafactor"}, "Set `learning_rate`"),
        ({"optimizer": "prodigy", "optimizer_args": "dcoef=2"}, "Did you mean 'd_coef'"),
        ({"optimizer": "prodigy", "optimizer_args": "d0=-1"}, "Invalid d0"),
        ({"optimizer": "prodigy", "sharding": "full"}, "`optimizer='prodigy'` and `sharding='full'`"),
        ({"optimizer": "schedule-free", "ema_decay": 0.9}, "averages the weights itself"),
        ({"optimizer_args": "eps=print(1)"}, "Write name=value"),
        ({"optimizer_args": "amsgrad"}, "Write name=value"),
        ({"optimizer_args": "eps=1, eps=2"}, "eps twice"),
        ({"optimizer_args": "lr=1"}, "Use `learning_rate`"),
        ({"optimizer_args": "weight_decay=1", "weight_decay": 0.1}, "Give one"),
    ],
)
def test_what_cannot_be_right_is_refused(monkeypatch, given, words):
    monkeypatch.setattr(torch.optim, "Forgetful", Forgetful, raising=False)
    with pytest.raises(rf.ReelfeedError, match=words):
        check_optimizer(Options.of(given), torch.float32)


def test_adamws_rate_is_warned_of_under_prodigy(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("reelfeed"), "propagate", True)
    check_optimizer(Options.of({"optimizer": "prodigy", "learning_rate": 1e-4}), torch.float32)
    assert "Leave `learning_rate` out" in caplog.text


def test_the_state_is_measured():
    def copies(**given):
        needs = memory_needs(Options.of(given | {"method": "full"}), torch.bfloat16)
        return round(needs.state + needs.average, 1)

    names = ("adamw", "prodigy", "adafactor", "schedule-free", "muon", "torch.optim.SGD")
    assert [copies(optimizer=name) for name in names] == [2, 4, 0, 2, 1, 0]
    assert copies(optimizer="prodigy", optimizer_args="slice_p=10") == 2.2
    assert copies(ema_decay=0.9, master_weights=False) == 4
