"""Tiny models: seeded miniatures of each family, built offline."""

import inspect
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from reelfeed.families.runtime.checkpoints import Checkpoint, Family
from reelfeed.storage import user_cache_dir


class TinyCheckpoint(Checkpoint):
    """Built on first use, under the user's cache folder."""

    def __init__(self, family: type[Family]) -> None:
        self._family = family
        self.declared_configs = family.tiny_configs

    def folder(self, components: Sequence[str] = ()) -> Path:
        from filelock import FileLock

        folder = user_cache_dir() / "tiny" / f"{self._family.family}-{_recipe_digest(self._family)}"
        if folder.is_dir():
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                partial = Path(f"{folder}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                _build(self._family, partial)
                partial.rename(folder)
        return folder


def tiny_tokenizer(**options: Any) -> Any:
    """One token per byte, after the ids 0 (padding), 1 (end of text) and 2 (unknown): 259 in all."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    symbols = ["<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **options
    )


def _build(family: type[Family], folder: Path) -> None:
    import torch

    from reelfeed.families.runtime.components import building_modules

    # One thread, so that sums are taken in one order, and the model is the same on any number of cores.
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with building_modules(), torch.no_grad():
            pipeline = family.build_tiny()
            for component in pipeline.components.values():
                if hasattr(component, "should_save_on_this_rank"):  # transformers would save on rank 0 alone
                    component.should_save_on_this_rank = lambda *_, **__: True
            pipeline.save_pretrained(folder)
    finally:
        torch.set_num_threads(num_threads)


def _recipe_digest(family: type[Family]) -> str:
    """Changes with the code that builds the model, so that an upgrade never meets a stale one."""
    digest = xxhash.xxh3_64(repr(family.tiny_configs).encode())
    for source in (
        Path(inspect.getfile(family.build_tiny)),
        *sorted(Path(__file__).parents[1].rglob("*tiny*.py")),
    ):
        if source.is_file():  # not so for a family defined at a prompt
            digest.update(source.read_bytes())
    return digest.hexdigest()
