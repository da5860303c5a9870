"""Hub checkpoints, with the download replaced by a copy from a tiny model."""

import shutil
import types
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.training.preflight import check_encoders

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote = rf.synthetic.save_tiny_model("wan2.1-t2v", tmp_path / "remote")
    for unwanted in ("vae/model.bin", "vae/diffusion_pytorch_model.fp16.safetensors", "single.safetensors"):
        (remote / unwanted).write_bytes(b"large")
    hub = types.SimpleNamespace(remote=remote, snapshot=tmp_path / COMMIT, requests=[])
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


@pytest.mark.parametrize("name", ["someone/fine-tune", "wan2.1-t2v", "Wan-AI/Wan2.1-T2V-14B-Diffusers"])
def test_a_name_may_end_in_a_revision(hub, name):
    rf.families.load(f"{name}@refs/pr/3").latent_identity()
    assert hub.requests[0][1] == "refs/pr/3" and "@" not in hub.requests[0][0]
    assert {revision for _, revision in hub.requests[1:]} <= {COMMIT}


@pytest.mark.parametrize("given", ["someone/fine-tune", "someone/fine-tune@v2"])
def test_a_run_resumes_at_the_commit_that_it_began_with(hub, tmp_path, given):
    for steps in (1, 2, 3):
        hub.requests.clear()
        rf.train("synthetic:1x32x32", model=given, output=tmp_path / "run", steps=steps, synthetic_samples=2)
        assert ({revision for _, revision in hub.requests} == {COMMIT}) == (steps > 1)


@pytest.mark.parametrize("is_local", [True, False])
def test_a_checkpoint_with_only_fp16_files(hub, tmp_path, is_local):
    def outputs(model):
        text = model.text_encoder("cpu")(["a cat"])[0]["text_embeds"]
        latents = model.latent_encoder("cpu")(torch.zeros(1, 1, 3, 16, 16, dtype=torch.uint8))["latents"]
        return [text, latents, *model.load_denoiser().parameters()]

    tiny = rf.families.load("tiny:wan2.1-t2v")
    for path in list(hub.remote.glob("*/*model.safetensors")):
        path.replace(path.with_suffix(".fp16.safetensors"))
    (hub.remote / "transformer/diffusion_pytorch_model.fp16.safetensors").unlink()
    tiny.load_denoiser().save_pretrained(hub.remote / "transformer", variant="fp16", max_shard_size="20KB")
    assert len(list(hub.remote.glob("transformer/*.safetensors"))) > 1

    model = rf.families.load(hub.remote if is_local else "someone/fine-tune")
    identity = model.latent_identity()
    check_encoders(model)
    torch.testing.assert_close(outputs(model), outputs(tiny))
    with open(hub.remote / "vae/diffusion_pytorch_model.fp16.safetensors", "ab") as file:
        file.write(b"other weights")
    assert model.latent_identity() != identity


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
        (errors.RevisionNotFoundError("404", response=mock.MagicMock(headers={})), "has no revision"),
        (errors.LocalEntryNotFoundError("offline"), "reelfeed download someone/model"),
        (OSError("No space left on device"), "No space left on device"),
    ],
)
def test_a_failed_download_says_what_to_do(monkeypatch, capsys, error, words):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    assert main(["download", "someone/model"]) == 1
    assert words in capsys.readouterr().err
