"""What the contract cannot show of FLUX.2, since it concerns the released checkpoints."""

import json
import shutil

import pytest
import torch
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_flux2_lora_to_diffusers

import reelfeed as rf


def edit_json(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def test_dev_is_read_as_it_was_released(tmp_path):
    """It names a processor that needs torchvision, and states neither its guidance nor its padding."""
    tiny = rf.families.load("tiny:flux2-dev")
    folder = shutil.copytree(tiny.checkpoint.folder(), tmp_path / "dev")
    processor = ["transformers", "PixtralProcessor"]
    edit_json(folder / "model_index.json", lambda index: index.update(tokenizer=processor))
    edit_json(folder / "transformer/config.json", lambda config: config.pop("guidance_embeds"))
    edit_json(folder / "tokenizer/tokenizer_config.json", lambda config: config.pop("padding_side"))
    released = rf.families.load(folder)
    assert released.family == "flux2-dev"
    torch.testing.assert_close(*(each.text_encoder("cpu")(["snow"]) for each in (released, tiny)))


@pytest.mark.parametrize(("name", "billions"), [("klein", 3.88), ("klein-9b", 9.08), ("dev", 32.2)])
def test_each_size_has_its_number_of_weights(name, billions):
    denoiser = rf.families.load(f"flux2-{name}").load_denoiser(device="meta")
    assert denoiser.num_parameters() == pytest.approx(billions * 1e9, rel=0.005)


def test_layers_outside_the_blocks_get_the_original_names():
    model = rf.families.load("tiny:flux2-dev")
    layers = model.load_denoiser(device="meta").named_modules()
    names = [name for name, _ in layers if name.endswith(("embedder.linear_1", "embedder.linear_2"))]
    names += [f"{stream}.linear" for stream in ("single_stream_modulation", "double_stream_modulation_img")]
    exported = model.comfyui_layers({name: name for name in names})
    back = _convert_non_diffusers_flux2_lora_to_diffusers(
        {f"{key}.lora_A.weight": name for key, name in exported.items()}
    )
    assert back == {f"transformer.{name}.lora_A.weight": name for name in names}
