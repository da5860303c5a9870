import re

from reelfeed.cli import demo, main
from support.footage import write_folder


def test_the_demo_runs_every_stage_and_the_loss_falls(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path)]) == 0
    printed, logged = capsys.readouterr()
    assert len((printed + logged).splitlines()) <= 12
    assert "a_blink.mp4: It is too short" in printed
    assert int(re.search(r"fixed noise fell by (\d+)%", printed)[1]) > 20
    assert "reelfeed train footage/ --model wan2.1-t2v" in printed
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "run-1/pytorch_lora_weights.safetensors").exists()


def test_the_demo_takes_part_of_a_large_folder_and_never_writes_into_it(tmp_path, capsys, monkeypatch):
    data = write_folder(tmp_path / "my data", 1, 3)
    before = sorted(data.iterdir())
    monkeypatch.setattr(demo, "_MOST_FILES", 2)
    monkeypatch.setattr(demo, "_STEPS", 2)
    assert main(["demo", str(data), "--output", str(data / "out")]) == 1
    assert main(["demo", str(data), "--output", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert "2 of the 4 files" in printed
    assert "Encoded 2 samples" in printed
    assert f"reelfeed train '{data}'" in printed
    assert sorted(data.iterdir()) == before
