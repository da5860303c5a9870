"""Gives each network of a model's files to the component that it fills, or says what belongs there."""

from collections.abc import Mapping

from reelfeed.errors import SettingsError
from reelfeed.families.base import Model
from reelfeed.families.formats.denoisers import slots_of
from reelfeed.families.formats.encoders import config_of
from reelfeed.families.formats.parts import OPTIONS, Part
from reelfeed.families.formats.slots import Encoder, Slot, network_of


def place(model: Model, parts: list[Part], before: Mapping[str, Encoder]) -> dict[str, Encoder]:
    """By component, the encoders from `before` with these parts in their places."""
    slots = slots_of(model)
    placed: dict[str, dict[str, Part]] = {}
    for part in parts:
        places = [
            (name, piece) for name, slot in slots.items() if (piece := slot.piece_for(part)) is not None
        ]
        if places:
            name, piece = places[0]
            if (first := placed.setdefault(name, {}).setdefault(piece, part)).path != part.path:
                raise SettingsError(f"{first.path} and {part.path} both hold {network_of(part)}. Give one.")
        elif part.role != "vision tower":  # That comes with a text encoder, and serves only to edit.
            raise _not_taken(model, part, slots)

    encoders = dict(before)
    for name, given in placed.items():
        kept = before[name].parts if name in before else {}
        encoders[name] = _encoder(model, name, slots[name], {**kept, **given})
    return encoders


def _encoder(model: Model, component: str, slot: Slot, found: Mapping[str, Part]) -> Encoder:
    parts = {piece: found[piece] for piece in slot.pieces if piece in found}
    lacking = [network for piece, network in slot.pieces.items() if piece not in found]
    if lacking and slot.role == "text encoder":  # What LTX-2's connectors lack comes from the model's folder.
        raise SettingsError(
            f"{next(iter(parts.values())).path} lacks {lacking[0]}, which {model.family} needs to see its "
            "sources. Use the file of the whole model."
        )
    # LTX-2's versions have components of their own. Other families' sizes all have the default's VAE.
    stated = {**model.real_configs, **(model.checkpoint.known_configs if slot.kind.startswith("LTX") else {})}
    config = config_of(parts, slot, stated.get(component, {}), model.tiny_configs.get(component, {}))
    return Encoder(parts, slot, config)


def _not_taken(model: Model, part: Part, slots: Mapping[str, Slot]) -> SettingsError:
    networks = dict.fromkeys(each for slot in slots.values() for each in slot.pieces.values())
    wanted = " and ".join(str(each) for each in networks if each.role == part.role)
    remedy = f"It takes {wanted}." if wanted else f"Leave `{OPTIONS[part.role]}` out."
    if "diffusion-decoder" in part.kind:
        remedy += " Use the file with conv in its name."
    return SettingsError(
        f"{part.path} holds {network_of(part)}, which {model.family} does not take. {remedy}"
    )
