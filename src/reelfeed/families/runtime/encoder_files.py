"""Loads a VAE, an encoder or a tokenizer from a single file, and says what it holds whatever its form."""

import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers
import xxhash
from torch import Tensor
from transformers.initialization import no_init_weights

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.encoders import Encoder
from reelfeed.families.formats.names import plain_name
from reelfeed.families.formats.parts import TOKENIZER, Part
from reelfeed.families.runtime.checkpoints import read_json, weight_files
from reelfeed.families.runtime.components import building_modules, empty_module, placement
from reelfeed.families.runtime.weights import Stored, map_safetensors, match_part

_ROWS_AT_ONCE = 4096
_PROBE = "  A café's 12.5% ﬁne,\n\tYES  “猫” 🙂!"
# Keys of a VAE's config that change no latent.
_IDLE_KEYS = {"sample_size", "force_upcast", "dropout"}
# Keys of an encoder's config that a file leaves at their defaults, and that change its states.
_IMPLIED_KEYS = ("hidden_act", "dense_act_fn", "is_gated_act", "head_dim", "use_sliding_window")


def find_encoder_weights(encoder: Encoder) -> tuple[Any, dict[str, Stored]]:
    """The module on the meta device, and its weights. Only the header is read."""
    if encoder.slot.role == "VAE":
        module = empty_module(encoder.slot.class_name, encoder.config)
    else:
        module_class = getattr(transformers, encoder.slot.class_name)
        with building_modules(), accelerate.init_empty_weights(), no_init_weights():
            module = module_class(module_class.config_class(**encoder.config)).eval()
    mismatch = f"{encoder.part.path} does not fit {encoder.slot}"
    return module, match_part(
        encoder.part, module, mismatch, "Use the file that was released with the model."
    )


def load_encoder(encoder: Encoder, device: torch.device, dtype: torch.dtype) -> Any:
    """One tensor at a time. As from a folder, layers that a GPU has no room for stay on the host."""
    module, weights = find_encoder_weights(encoder)
    # T5's last layers overflow in float16.
    wide = set(getattr(module, "_keep_in_fp32_modules", None) or () if dtype == torch.float16 else ())
    limits = {} if encoder.slot.role == "VAE" else placement(device)
    places: Mapping[str, Any] = {"": device}
    if limits:
        module.tie_weights()
        whole = list(module._no_split_modules or ())
        places = accelerate.infer_auto_device_map(module, limits["max_memory"], whole, dtype)

    loaded: dict[str, Tensor] = {}
    for name, stored in weights.items():
        place = next(
            to for start, to in places.items() if f"{name}.".startswith(f"{start}." if start else "")
        )
        if plain_name(name) not in loaded:  # T5 has its vocabulary under two names.
            values = stored.read()
            own_dtype = torch.float32 if wide.intersection(name.split(".")) else dtype
            values = values.to(place, own_dtype if values.is_floating_point() else None, copy=True)
            loaded[plain_name(name)] = values.contiguous()
    module.load_state_dict({name: loaded[plain_name(name)] for name in weights}, assign=True)
    if "cpu" not in places.values():
        return module.to(device)
    if set(places.values()) == {"cpu"}:
        return accelerate.cpu_offload(module, device)
    return accelerate.dispatch_model(module, dict(places))


def load_tokenizer(part: Part) -> Any:
    """From the SentencePiece model among the weights, with the ids that SentencePiece itself gives."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import sentencepiece_model_pb2
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

    stored = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        stored.ParseFromString(
            map_safetensors(part.path, "text encoder")[part.prefix + TOKENIZER].numpy().tobytes()
        )
        spec, pieces = stored.trainer_spec, [(each.piece, each.score) for each in stored.pieces]
        pad, end, unknown = (pieces[place][0] for place in (spec.pad_id, spec.eos_id, spec.unk_id))
    except (DecodeError, IndexError, TypeError) as error:
        raise ReelfeedError(
            f"The tokenizer in {part.path} is damaged ({error}). Download it again."
        ) from None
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


def weights_digest(encoder: Encoder, folder: Path | None = None) -> bytes:
    """Of the values that the module gets, whatever their names and types. Or of those in this folder."""
    weights = {plain_name(name): each for name, each in find_encoder_weights(encoder)[1].items()}
    if folder:
        found = {
            plain_name(name.removeprefix("model.").removeprefix("language_model.")): Stored(tensor)
            for path in weight_files(folder)
            for name, tensor in map_safetensors(path, "weights file").items()
        }
        weights = {name: found[name] for name in weights if name in found}
    digest = xxhash.xxh3_128()
    for name, stored in sorted(weights.items()):
        digest.update(name.encode())
        for rows in stored.read().split(_ROWS_AT_ONCE):
            digest.update(rows.float().contiguous().numpy())
    return digest.digest()


def has_config_of(encoder: Encoder, folder: Path) -> bool:
    """Whether a component's folder sets its module up as the file's is."""
    stored = read_json(folder / "config.json")
    if encoder.slot.role == "VAE":
        arguments = inspect.signature(getattr(diffusers, encoder.slot.class_name)).parameters
        defaults = {name: each.default for name, each in arguments.items() if name not in _IDLE_KEYS}
        ours, theirs = (
            {name: each.get(name, defaults[name]) for name in defaults} for each in (encoder.config, stored)
        )
    else:
        config = getattr(transformers, encoder.slot.class_name).config_class.from_pretrained(folder)
        # CLIP pools at the end of a text, and finds that under its old id 2 as under the right one.
        if (end := encoder.config.get("eos_token_id")) and config.eos_token_id not in (2, end):
            return False
        names = [name for name in (*encoder.config, *_IMPLIED_KEYS) if not name.endswith("_token_id")]
        own = type(config)(**encoder.config)
        ours, theirs = ({name: getattr(each, name, None) for name in names} for each in (own, config))
    return json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)
