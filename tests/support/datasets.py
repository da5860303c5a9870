"""Datasets of empty files: reading a format never opens its media."""

import io
import json
import tarfile
from types import SimpleNamespace

from reelfeed.api.scan import list_dataset
from reelfeed.datasets import ScanSettings


def write(root, files):
    """`files` maps a relative path to text or bytes, or is a list of paths for empty files."""
    for path, content in files.items() if isinstance(files, dict) else dict.fromkeys(files, b"").items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def jsonl(*objects):
    return "".join(json.dumps(value) + "\n" for value in objects)


def make_tar(members):
    """Each member is its bytes, or a pair of a link's type and target."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
            else:
                info.type, info.linkname = content
                tar.addfile(info)
    return buffer.getvalue()


def read(data, **options):
    listing, messages = list_dataset(str(data), ScanSettings(**options))
    return SimpleNamespace(**vars(listing), messages=messages)


def usable(listing, column="captions"):
    return {row["path"]: row[column] for row in listing.records.to_pylist() if row["reason"] is None}


def skipped(listing):
    return {row["path"]: row["reason"] for row in listing.records.to_pylist() if row["reason"] is not None}
