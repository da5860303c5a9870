"""Tiny models: seeded miniatures of each family, built offline."""

import inspect
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from reelfeed.families.runtime.checkpoints import Checkpoint, Family
from reelfeed.storage import writable_cache_dir


class TinyCheckpoint(Checkpoint):
    """Built on first use under the user's cache folder, and again if it is damaged there."""

    def __init__(self, family: type[Family]) -> None:
        self._family = family
        self.declared_configs = family.tiny_configs

    def folder(self, components: Sequence[str] = ()) -> Path:
        from filelock import FileLock

        folder = writable_cache_dir("tiny") / f"{self._family.family}-{_recipe_digest(self._family)}"
        seal = Path(f"{folder}.digest")
        with FileLock(f"{folder}.lock"):
            if not seal.is_file() or seal.read_bytes() != _content_digest(folder):
                shutil.rmtree(folder, ignore_errors=True)
                _build(self._family, folder)
                seal.write_bytes(_content_digest(folder))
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


def _content_digest(folder: Path) -> bytes:
    digest = xxhash.xxh3_64()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(bytes(path.relative_to(folder)) + path.read_bytes())
    return digest.digest()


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
