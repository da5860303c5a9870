"""Hub checkpoints, with the download replaced by a copy from a tiny model."""

import shutil
import types
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

import reelfeed as rf
from reelfeed.cli import main

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote = rf.synthetic.save_tiny_model("wan2.1-t2v", tmp_path / "remote")
    for unwanted in ("vae/model.bin", "vae/diffusion_pytorch_model.fp16.safetensors", "single.safetensors"):
        (remote / unwanted).write_bytes(b"large")
    hub = types.SimpleNamespace(snapshot=tmp_path / COMMIT, requests=[])
    hub.weights = lambda: sorted(
        path.parent.name for path in hub.snapshot.rglob("*") if path.suffix in (".safetensors", ".bin")
    )

    def snapshot_download(hub_id, *, revision, **patterns):
        hub.requests.append((hub_id, revision))
        names = [path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, **patterns):
            (hub.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / name, hub.snapshot / name)
        return str(hub.snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return hub


def test_each_stage_fetches_its_own_files_from_one_commit(hub):
    model = rf.families.load("someone/fine-tune")
    assert (model.spec.family, hub.weights()) == ("wan2.1-t2v", [])
    model.text_encoder("cpu")
    assert hub.weights() == ["text_encoder"]
    model.latent_encoder("cpu")
    assert hub.weights() == ["text_encoder", "vae"]
    assert [revision for _, revision in hub.requests] == [None] + [COMMIT] * (len(hub.requests) - 1)


def test_download_fetches_a_familys_default_checkpoint(hub, capsys):
    assert main(["download", "wan2.1-t2v", "--only", "latent"]) == 0
    assert hub.weights() == ["vae"]
    assert main(["download", "wan2.1-t2v"]) == 0
    assert hub.weights() == ["text_encoder", "transformer", "vae"]
    assert {hub_id for hub_id, _ in hub.requests} == {"Wan-AI/Wan2.1-T2V-1.3B-Diffusers"}
    assert COMMIT in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (errors.GatedRepoError("403", response=mock.MagicMock(headers={})), "Accept its licence"),
        (errors.RepositoryNotFoundError("404", response=mock.MagicMock(headers={})), "Check the spelling"),
        (errors.LocalEntryNotFoundError("offline"), "reelfeed download someone/model"),
        (OSError("No space left on device"), "No space left on device"),
    ],
)
def test_a_failed_download_says_what_to_do(monkeypatch, capsys, error, words):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    assert main(["download", "someone/model"]) == 1
    assert words in capsys.readouterr().err
