"""Datasets on the Hugging Face hub, named by id."""

import os
import re

from reelfeed.datasets.names import extension, is_media
from reelfeed.datasets.tables.files import TABLE_EXTENSIONS
from reelfeed.errors import ReelfeedError

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_EXTENSIONS = (*TABLE_EXTENSIONS, ".txt", ".toml", ".tar", ".npy")


def is_hub_id(data: str) -> bool:
    """Whether this reads as `owner/name`, and not as a mistyped path."""
    if not _ID.fullmatch(data) or is_media(data) or extension(data) in _FILE_EXTENSIONS:
        return False
    return not os.path.exists(data.partition("/")[0])


def is_from_hub(location: str) -> bool:
    """Whether a location is on the hub, or in the folder that the hub's client downloads to."""
    return location.startswith("hf://") or re.search(r"/datasets--[^/]+/snapshots/", location) is not None


def download(dataset_id: str) -> str:
    """The local folder of a dataset. What is there already is not fetched again."""
    import huggingface_hub

    try:
        return str(huggingface_hub.snapshot_download(dataset_id, repo_type="dataset"))
    except Exception as error:  # The client's errors, and its HTTP library's, share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise ReelfeedError(
            f"There is no file or folder {dataset_id!r}, and the Hugging Face hub gave no dataset of that "
            f"name ({cause}). Check the spelling and the network; a private or gated dataset needs "
            "`hf auth login`."
        ) from error
