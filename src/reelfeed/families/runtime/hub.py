"""Checkpoints on the Hugging Face hub, fetched one component at a time."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from reelfeed.errors import ReelfeedError
from reelfeed.families.runtime.checkpoints import (
    CONFIG_FILES,
    INDEX_FILE,
    UNUSED_FILES,
    VARIANTS,
    Checkpoint,
    FolderCheckpoint,
    find_variant,
    variant_files,
    weight_files,
)

_offline = contextvars.ContextVar("offline", default=False)


@contextlib.contextmanager
def staying_offline() -> Iterator[None]:
    """Within it, a checkpoint has only the files that were fetched before."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


class HubCheckpoint(Checkpoint):
    def __init__(
        self, hub_id: str, declared_configs: Mapping[str, Mapping[str, Any]] | None = None, revision: str = ""
    ) -> None:
        self._hub_id, self._revision = hub_id, revision
        self.declared_configs = declared_configs

    def folder(self, components: Sequence[str] = ()) -> Path:
        patterns = [
            INDEX_FILE,
            *(f"*/{name}" for name in CONFIG_FILES),
            *(f"{name}/*" for name in components),
        ]
        folder = self.download(patterns)
        # Later stages read the same commit, even if the repository moves on meanwhile.
        self.commit = folder.name
        modules = [name for name in components if (folder / name / "config.json").is_file()]
        for name, variant in itertools.product(modules, VARIANTS):
            # The variant that is here may be half fetched, so it is asked for again.
            if not weight_files(folder / name) or find_variant(folder / name) == variant:
                self.download([f"{name}/{pattern}" for pattern in variant_files(variant)], ignored=())
        return FolderCheckpoint(folder).folder(components)

    def download(self, patterns: list[str], ignored: Sequence[str] = UNUSED_FILES) -> Path:
        """The local folder of the repository, with the files that match."""
        from huggingface_hub import errors, snapshot_download

        hub_id, revision = self._hub_id, self.commit or self._revision or None
        local: dict[str, Any] = {"local_files_only": True} if _offline.get() else {}
        try:
            folder = snapshot_download(
                hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=list(ignored), **local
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
        except errors.RevisionNotFoundError:
            raise ReelfeedError(
                f"{hub_id} has no revision {revision}. After the @, name a branch, a tag or a commit."
            ) from None
        except errors.LocalEntryNotFoundError:
            hub_id += f"@{revision}" if revision else ""
            wanted = {pattern.partition("/")[0] for pattern in patterns} - {INDEX_FILE, "*"}
            only = " --only tokenizer" if wanted and all("tokenizer" in name for name in wanted) else ""
            raise ReelfeedError(
                f"{hub_id} is not on this machine, and the hub cannot be reached. Run `reelfeed download "
                f"{hub_id}{only}` while online (HF_HUB_OFFLINE unset), or name a diffusers folder as the "
                "model."
            ) from None
        except Exception as error:  # the hub's transports share no base class
            raise ReelfeedError(
                f"Downloading {hub_id} failed: {error}. Check the connection and the free disk space, and "
                "run again; finished files are kept."
            ) from error
        return Path(folder)
