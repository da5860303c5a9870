"""The loader under Lightning. Run it again with more steps, and it resumes.

torchrun --nproc-per-node 2 examples/lightning_loop.py --output runs/lightning --steps 20
"""

import math
import os

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from toy_model import LOADER_OPTIONS, load_data, make_model, make_optimizer, parse_flags

import reelfeed as rf


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.data = load_data()
        self.denoiser = make_model(self.data)

    def train_dataloader(self):
        # One pass is one of Lightning's epochs, and Lightning saves and loads the loader's state.
        return rf.Loader(self.data, **LOADER_OPTIONS, device=self.device)

    def training_step(self, batch):
        losses = self.denoiser(batch["latents"], batch["seed"])
        # Lightning divides by the batches that it accumulates, and the weights already do.
        return (losses * batch["weight"]).sum() * self.trainer.accumulate_grad_batches

    def configure_optimizers(self):
        return make_optimizer(self.denoiser)


def main():
    flags = parse_flags()
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_steps=flags.steps,
        callbacks=ModelCheckpoint(
            flags.output, "checkpoint", every_n_train_steps=1, enable_version_counter=False
        ),
        logger=False,
    )
    trainer.accumulate_grad_batches = math.ceil(LOADER_OPTIONS["batches_per_step"] / trainer.world_size)
    checkpoint = flags.output / "checkpoint.ckpt"
    trainer.fit(Module(), ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)


if __name__ == "__main__":
    main()
