"""`reelfeed.scan`."""

import os
from typing import TYPE_CHECKING, Unpack

from reelfeed.catalog import Catalog
from reelfeed.catalog.scanning import scan_dataset
from reelfeed.datasets import ScanSettings
from reelfeed.settings import takes_options
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    from reelfeed._options import ScanOptions


@takes_options(ScanSettings)
def scan(
    data: str | os.PathLike[str], *, distributed: bool = False, **options: "Unpack[ScanOptions]"
) -> Catalog:
    """Lists and probes every file of a dataset. Each is either usable, or listed with a reason.

    Args:
        data: A folder, a list, table, TOML or tar file, a URL of any of these, or a dataset on the hub.
        distributed: All ranks of a torchrun job make this call, share the probing, and get one catalog.
    """
    settings = ScanSettings.from_options(options)
    with Ranks.together(distributed) as ranks:
        return scan_dataset(data, settings, ranks)
