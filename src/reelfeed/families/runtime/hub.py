"""Checkpoints on the Hugging Face hub, fetched one component at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reelfeed.errors import ReelfeedError
from reelfeed.families.runtime.checkpoints import (
    CONFIG_FILES,
    INDEX_FILE,
    UNUSED_FILES,
    Checkpoint,
    FolderCheckpoint,
)


class HubCheckpoint(Checkpoint):
    def __init__(self, hub_id: str, declared_configs: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self._hub_id = hub_id
        self._commit: str | None = None
        self.declared_configs = declared_configs

    def folder(self, components: Sequence[str] = ()) -> Path:
        patterns = [
            INDEX_FILE,
            *(f"*/{name}" for name in CONFIG_FILES),
            *(f"{name}/*" for name in components),
        ]
        folder = self.download(patterns)
        # Later stages read the same commit, even if the repository moves on meanwhile.
        self._commit = folder.name
        return FolderCheckpoint(folder).folder(components)

    def download(self, patterns: list[str]) -> Path:
        """The local folder of the repository, with the files that match."""
        from huggingface_hub import errors, snapshot_download

        hub_id = self._hub_id
        try:
            folder = snapshot_download(
                hub_id, revision=self._commit, allow_patterns=patterns, ignore_patterns=list(UNUSED_FILES)
            )
        except errors.GatedRepoError:
            raise ReelfeedError(
                f"{hub_id} is gated. Accept its licence at https://huggingface.co/{hub_id}, then sign in "
                "with `hf auth login`, or set HF_TOKEN."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ReelfeedError(
                f"{hub_id} is not a folder, and the hub has no such model that you may read. Check the "
                "spelling; if the model is private, sign in with `hf auth login`, or set HF_TOKEN."
            ) from None
        except errors.LocalEntryNotFoundError:
            raise ReelfeedError(
                f"{hub_id} is not on this machine, and the hub cannot be reached. Run `reelfeed download "
                f"{hub_id}` while online (HF_HUB_OFFLINE unset), or name a diffusers folder as the model."
            ) from None
        except Exception as error:  # the hub's transports share no base class
            raise ReelfeedError(
                f"Downloading {hub_id} failed: {error}. Check the connection and the free disk space, and "
                "run again; finished files are kept."
            ) from error
        return Path(folder)
