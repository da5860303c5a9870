"""Loads a VAE or an encoder from single files, and says what it holds whatever its form."""

import copy
import inspect
import json
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
import xxhash
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.names import plain_name
from reelfeed.families.formats.slots import Encoder
from reelfeed.families.runtime.checkpoints import read_json, weight_files
from reelfeed.families.runtime.components import building_modules, placement
from reelfeed.families.runtime.weights import Stored, find_weights, map_safetensors, match_part

_ROWS_AT_ONCE = 4096
# Keys of a VAE's config that change no latent.
_IDLE_KEYS = {"sample_size", "force_upcast", "dropout"}
# Keys of an encoder's config that a file leaves at their defaults, and that change its states.
_IMPLIED_KEYS = ("hidden_act", "dense_act_fn", "is_gated_act", "head_dim", "use_sliding_window")


def find_encoder_weights(encoder: Encoder, rest: Path | None = None) -> tuple[Any, dict[str, Stored]]:
    """The module on the meta device, and its weights. Only headers are read.

    `rest` is the component's folder, for the pieces that no file gives.
    """
    module = _empty(encoder)
    weights: dict[str, Stored] = {}
    for within, part in encoder.parts.items():
        others = set(encoder.slot.pieces) - {within}
        piece = module.get_submodule(within)
        if others and not within:
            piece = nn.ModuleDict({name: each for name, each in piece.named_children() if name not in others})
        mismatch = f"{part.path} does not fit {encoder.slot.pieces[within]}"
        found = match_part(part, piece, mismatch, "Use the file that was released with the model.")
        weights |= {f"{within}.{name}".lstrip("."): each for name, each in found.items()}
    if rest:
        others_weights = find_weights(module, rest, str(encoder.slot))
        weights = others_weights | weights
    return module, weights


def _empty(encoder: Encoder) -> Any:
    module_class = _class_of(encoder)
    try:
        with building_modules(), accelerate.init_empty_weights(), no_init_weights():
            if hasattr(module_class, "load_config"):
                return module_class.from_config(dict(encoder.config)).eval()
            module = module_class(module_class.config_class(**copy.deepcopy(encoder.config))).eval()
    except (ValueError, TypeError, KeyError, ArithmeticError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        raise ReelfeedError(
            f"{encoder.part.path} holds {encoder.part} with sizes that cannot be built: {cause}. Use the "
            "file that was released with the model."
        ) from None
    if encoder.slot.kind == "Mistral 3":  # Its last layer here is not the model's last.
        module.norm = nn.Identity()
    return module


def _class_of(encoder: Encoder) -> Any:
    role = encoder.slot.role
    library = "transformers" if role.endswith("encoder") else "diffusers"
    return pkgutil.resolve_name(
        f"{library}{'.pipelines.ltx2' * (role == 'vocoder')}:{encoder.slot.class_name}"
    )


def load_encoder(encoder: Encoder, device: torch.device, dtype: torch.dtype, rest: Path | None = None) -> Any:
    """One tensor at a time. As from a folder, layers that a GPU has no room for stay on the host."""
    module, weights = find_encoder_weights(encoder, rest)
    # T5's last layers overflow in float16.
    wide = set(getattr(module, "_keep_in_fp32_modules", None) or () if dtype == torch.float16 else ())
    limits = placement(device) if isinstance(module, transformers.PreTrainedModel) else {}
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


def weights_digest(encoder: Encoder, folder: Path | None = None) -> bytes:
    """Of the values that the module gets, whatever their names and types. Or of those in this folder."""
    weights = {_bare_name(name): each for name, each in find_encoder_weights(encoder)[1].items()}
    if folder:
        found = {
            _bare_name(name): Stored(tensor)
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


def _bare_name(name: str) -> str:
    """Without the wrappers that a folder's class puts around a language model."""
    return plain_name(re.sub(r"^(model\.|language_model\.)+", "", name))


def has_config_of(encoder: Encoder, folder: Path) -> bool:
    """Whether a component's folder sets its module up as the file's is."""
    stored = read_json(folder / "config.json")
    module_class = _class_of(encoder)
    if not issubclass(module_class, transformers.PreTrainedModel):
        arguments = inspect.signature(module_class).parameters
        defaults = {name: each.default for name, each in arguments.items() if name not in _IDLE_KEYS}
        ours, theirs = (
            {name: each.get(name, defaults[name]) for name in defaults} for each in (encoder.config, stored)
        )
    else:
        config = module_class.config_class.from_pretrained(folder)
        # CLIP pools at the end of a text, and finds that under its old id 2 as under the right one.
        if (end := encoder.config.get("eos_token_id")) and config.eos_token_id not in (2, end):
            return False
        if encoder.slot.kind == "Mistral 3":  # Its later layers are not read.
            config.num_hidden_layers = (
                min(config.num_hidden_layers, encoder.config["num_hidden_layers"] + 1) - 1
            )
        own = type(config)(**copy.deepcopy(encoder.config))
        ours, theirs = (_settings(each, encoder.config) for each in (own, config))
    return json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)


def _settings(config: Any, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Of a transformers config: the values that a file states or implies."""
    names = [name for name in (*stated, *_IMPLIED_KEYS) if not re.match("(bos|eos|pad)_token_id", name)]
    values = config.to_dict()
    return {
        name: _settings(getattr(config, name), stated[name])
        if name in config.sub_configs
        else values.get(name)
        for name in names
    }
