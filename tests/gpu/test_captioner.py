"""A local captioner runs on the device."""

import torch

from reelfeed.cli import main
from reelfeed.datasets.edits import read_edits
from reelfeed.tools.captioning import frames, local
from support.captioner import write_captioner
from support.media import write_video


def test_a_clip_is_captioned_on_the_device_also_when_it_is_asked_again(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_DECODE_PROCESSES", 0)
    monkeypatch.setitem(local._FIRST_TRY, "max_new_tokens", 2)  # It is cut off, and the retry samples.
    (data := tmp_path / "data").mkdir()
    write_video(data / "a.mp4", 5, 64, 64)
    output, seen = str(tmp_path / "edits.csv"), []

    def note_pixels(module, inputs):
        if type(module).__name__ == "Qwen3VLVisionModel":
            seen.append((inputs[0].device.type, inputs[0].dtype, len(inputs[0])))

    flags = ["--captioner", write_captioner(tmp_path / "model", "kite"), "--frames=5", "--caption-frames=3"]
    with torch.nn.modules.module.register_module_forward_pre_hook(note_pixels):
        assert main(["caption", str(data), "--output", output, *flags]) == 0
    assert read_edits(output).table["caption"].to_pylist() == ["kite"]
    assert seen == [("cuda", torch.bfloat16, 3 * 4 * 4)] * 2
