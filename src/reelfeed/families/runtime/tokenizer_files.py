"""The tokenizers that ComfyUI's text encoders hold among their weights, and the identity of any tokenizer."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers
import xxhash
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.parts import Part
from reelfeed.families.runtime.weights import map_safetensors

_PROBE = "  A café's 12.5% ﬁne,\n\tYES  “猫” 🙂!"
# FLUX.2 and ComfyUI split words as the hub's tokenizer of Mistral Small 3.1 does, and not as the file says.
_MISTRAL_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Mistral's chat, for the two turns that FLUX.2 has.
_MISTRAL_TEMPLATE = (
    "<s>{% for turn in messages %}{% set mark = 'SYSTEM_PROMPT' if turn.role == 'system' else 'INST' %}"
    "[{{ mark }}]{{ turn.content[0].text }}[/{{ mark }}]{% endfor %}"
)


def load_tokenizer(part: Part) -> Any:
    stored = map_safetensors(part.path, "text encoder")[str(part.tokenizer)]
    read = {"UMT5": _sentencepiece, "Mistral 3": _tekken, "Gemma 4": _gemma}[part.kind]
    try:
        return read(stored.numpy().tobytes())
    except (ImportError, OSError):
        raise
    except Exception as error:  # tokenizers raises no narrower class
        raise ReelfeedError(
            f"The tokenizer in {part.path} is damaged ({error}). Download it again."
        ) from None


def tokenizer_digest(tokenizer: Any) -> bytes:
    """Of its vocabulary and of what it does, which its files can spell in many ways."""
    vocabulary = sorted(tokenizer.get_vocab().items())
    # Where its own words are run together, the order of its merges or the scores of its pieces decide.
    words = re.findall("[A-Za-z]+", " ".join(piece for piece, _ in vocabulary))
    joined = " ".join(map("".join, zip(words, words[1:] + words[:1], words[::-1], strict=True)))
    ids = tokenizer([_PROBE, ""], padding=True).input_ids, tokenizer(joined, verbose=False).input_ids
    limit = tokenizer.model_max_length if tokenizer.model_max_length < 100 else None  # CLIP pads to it.
    facts = [vocabulary, ids, limit, tokenizer.chat_template]
    return xxhash.xxh3_128_digest(json.dumps(facts).encode())


def _sentencepiece(model: bytes) -> Any:
    """With the ids that SentencePiece itself gives."""
    from sentencepiece import sentencepiece_model_pb2

    stored = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    stored.ParseFromString(model)
    spec, pieces = stored.trainer_spec, [(each.piece, each.score) for each in stored.pieces]
    pad, end, unknown = (pieces[place][0] for place in (spec.pad_id, spec.eos_id, spec.unk_id))
    tokenizer = Tokenizer(models.Unigram(pieces, spec.unk_id, spec.byte_fallback))
    table = stored.normalizer_spec.precompiled_charsmap
    blanks = [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Precompiled(table), *blanks] if table else blanks
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, spec.eos_id)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, eos_token=end, unk_token=unknown
    )


def _tekken(vocabulary: bytes) -> Any:
    from transformers.integrations.mistral import MistralConverter

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "tekken.json").write_bytes(vocabulary)
        converter = MistralConverter(str(path))
    converter.pattern = _MISTRAL_WORDS
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=converter.converted(),
        pad_token="<pad>",
        padding_side="left",
        chat_template=_MISTRAL_TEMPLATE,
    )


def _gemma(description: bytes) -> Any:
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_buffer(description), pad_token="<pad>", bos_token="<bos>"
    )
