"""Wan's single files, for all of its families."""

from reelfeed.families.formats.denoisers import DenoiserFormat, Fit, head_sizes, unsupported
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.slots import HasSlots, Slot, field_width, text_slot, vae_slot


def _read_sizes(part: Part) -> Fit:
    width, in_channels, *_ = part.shape("patch_embedding.weight")
    out_channels = part.shape("head.head.weight", "proj_out.weight")[0] // 4
    embedder = "condition_embedder.{}_embedder.linear_1.weight"
    sizes = {
        "in_channels": in_channels,
        "out_channels": out_channels,
        "num_layers": part.count("blocks"),
        "ffn_dim": part.shape("blocks.0.ffn.0.weight", "blocks.0.ffn.net.0.proj.weight")[0],
        "text_dim": part.shape("text_embedding.0.weight", embedder.format("text"))[1],
        "freq_dim": part.shape("time_embedding.0.weight", embedder.format("time"))[1],
        **head_sizes(width, 128 if width % 128 == 0 else width // 4),  # Its norms span all heads.
    }
    if part.has(r"img_emb\.|condition_embedder\.image_embedder\.") and in_channels == 36:
        (image_dim,) = part.shape("img_emb.proj.0.weight", "condition_embedder.image_embedder.norm1.weight")
        return ("wan2.1-i2v",), sizes | {"image_dim": image_dim, "added_kv_proj_dim": width}
    families = {
        (16, 16): ("wan2.1-t2v",) if width == 1536 else ("wan2.1-t2v", "wan2.2-t2v"),
        (36, 16): ("wan2.2-i2v",),
        (48, 48): ("wan2.2-ti2v",),
    }
    if (in_channels, out_channels) not in families:
        raise unsupported(part, f"a Wan that takes {in_channels} channels")
    return families[in_channels, out_channels], sizes


def _slots(model: HasSlots) -> dict[str, Slot]:
    return {
        "vae": vae_slot("Wan", "AutoencoderKLWan", model.spec.latent_channels),
        "text_encoder": text_slot("UMT5", "UMT5EncoderModel", field_width(model)),
    }


FILE_FORMAT = DenoiserFormat(
    kind="Wan",
    marks=("head.modulation", "condition_embedder.time_proj.weight"),
    read_sizes=_read_sizes,
    slots=_slots,
)
