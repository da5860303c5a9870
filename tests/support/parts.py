"""For tests that encode many times."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.functional import adaptive_avg_pool3d

import reelfeed as rf
from reelfeed.encoding import decoding, fields


class SameProcess:
    """Stands in for the pool of decoders, since every part would start its own."""

    capacity = 1

    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def call(self, function, *arguments, outputs, extra_seconds=0, data=None):
        return function(*arguments, outputs=outputs, **({} if data is None else {"data": data}))


class Averages:
    """Stands in for a VAE, which takes longer to load than all else in a part."""

    dtype = torch.float32

    def __init__(self, model, *_):
        self.spec = model.spec

    def __call__(self, pixels, source_sizes):
        channels, *grid = self.spec.latent_shape(pixels.shape[1], *pixels.shape[3:])
        means = adaptive_avg_pool3d(pixels.transpose(1, 2).float(), grid)
        return {"latents": means[:, torch.arange(channels) % 3] / 255}


class Letters(Averages):
    """Stands in for a text encoder."""

    def __call__(self, texts):
        width = self.spec.text_shapes["text_embeds"][1]
        return [
            {"text_embeds": torch.tensor([[byte / 64] * width for byte in f"{text}.".encode()])}
            for text in texts
        ]


@contextlib.contextmanager
def quick_encoders():
    with (
        mock.patch.object(rf.families.Model, "latent_encoder", lambda *given: Averages(*given)),
        mock.patch.object(rf.families.Model, "text_encoder", lambda *given: Letters(*given)),
    ):
        yield


@contextlib.contextmanager
def no_decode_processes():
    with (
        mock.patch.object(decoding, "SupervisedPool", SameProcess),
        mock.patch.object(fields, "SupervisedPool", SameProcess),
    ):
        yield


def with_rank(pixels):
    return {"rank": torch.full((len(pixels),), dist.get_rank()), "pixels": pixels}


def encode_on_two_ranks(saved, cache, many, other_cache, own_cache):
    """Rank 0 opens the cache before a part finishes, and rank 1 after."""
    plan = rf.Plan.open(saved)
    with no_decode_processes(), quick_encoders():
        rf.encode(rf.Plan.open(many), other_cache, distributed=True)
        rf.encode(plan, own_cache, encoder=with_rank, identity="ranks", distributed=True)
        rf.encode(plan, cache, part=(1, 2), distributed=True)
        opened = rf.Cache(cache, partial=True)
        rf.Loader(opened)
        dist.barrier()
        rf.encode(plan, cache, part=(0, 2), distributed=True)
    try:
        rf.Loader(rf.Cache(cache, partial=True) if dist.get_rank() else opened)
    except rf.ReelfeedError as error:
        return str(error)
