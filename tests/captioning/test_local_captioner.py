"""Models that transformers runs, with no torchvision."""

import huggingface_hub
import pytest
import torch
import transformers
from PIL import Image

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.datasets.edits import read_edits
from reelfeed.tools.captioning import frames, local
from support.captioner import write_captioner
from support.media import make_frame


def test_the_defaults_architecture_sees_each_frame(tmp_path, monkeypatch):
    """Its processor has a part for videos, which cannot be loaded without torchvision."""
    monkeypatch.setitem(local._FIRST_TRY, "max_new_tokens", 2)
    captioner, seen = local.LocalModel(write_captioner(tmp_path), "cpu"), []
    captioner._model.model.visual.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    answer = captioner.ask([Image.fromarray(make_frame(index, 64, 64)) for index in range(3)], "Say.", False)
    assert seen == [3 * 4 * 4] and answer.is_cut_off

    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(rf.ReelfeedError, match="a gpt2 model does not write about images"):
        local.LocalModel(str(tmp_path), "cpu")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="It would fetch the default model.")
def test_the_default_is_not_fetched_for_a_cpu():
    with pytest.raises(rf.SettingsError, match="no GPU"):
        local.LocalModel(None, None)


def test_a_real_model_names_what_it_sees(tmp_path, monkeypatch):
    with monkeypatch.context() as online:
        online.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        try:
            model = huggingface_hub.snapshot_download(
                "HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns="onnx/*"
            )
        except OSError as error:
            pytest.skip(f"The hub is out of reach: {error}")

    def at_half_size(name, load=local._load_processor):  # for a quarter of the time
        processor = load(name)
        processor.image_processor.max_image_size, processor.image_seq_len = {"longest_edge": 256}, 16
        return processor

    monkeypatch.setattr(local, "_load_processor", at_half_size)
    monkeypatch.setattr(frames, "_DECODE_PROCESSES", 0)
    (data := tmp_path / "data").mkdir()
    Image.new("RGB", (64, 64), "red").save(data / "a.png")
    flags = ["--captioner", model, "--device=cpu", "--prompt=What color is this? Answer in one word."]
    assert main(["caption", str(data), "--output", str(tmp_path / "edits.csv"), *flags]) == 0
    assert "red" in read_edits(str(tmp_path / "edits.csv")).table["caption"][0].as_py().lower()
