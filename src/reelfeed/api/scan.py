"""`reelfeed.scan`."""

from typing import TYPE_CHECKING, Unpack

import pyarrow as pa

from reelfeed import storage
from reelfeed.catalog import Catalog
from reelfeed.catalog.scanning import build_catalog
from reelfeed.datasets import Listing, ScanSettings
from reelfeed.datasets.reading import finish_listing, open_dataset, read_dataset
from reelfeed.editing.datasets.linking import link_sources
from reelfeed.editing.datasets.tables import EditingRows
from reelfeed.settings import takes_options
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    from reelfeed._options import ScanOptions


@takes_options(ScanSettings)
def scan(data: storage.Data, *, distributed: bool = False, **options: "Unpack[ScanOptions]") -> Catalog:
    """Lists and probes every file of a dataset. Each is either usable, or listed with a reason.

    Returns:
        The catalog of the dataset's files, which `plan` takes.

    Args:
        data: A folder, a list, table, TOML or tar file, a URL of any of these, or a dataset on the hub.
            Tars may also come as a pattern such as `shard-{000..099}.tar`, or as a list of tars and patterns.
        distributed: All ranks of a torchrun job make this call, share the probing, and get one catalog.
    """
    text, settings = storage.as_text(data), ScanSettings.from_options(options)
    with Ranks.together(distributed) as ranks:
        listing, messages = list_dataset(text, settings, ranks)
        return build_catalog(text, listing, settings, ranks, messages)


def list_dataset(
    data: str, settings: ScanSettings, ranks: Ranks | None = None
) -> tuple[Listing, pa.Table | None]:
    """Every file of a dataset, source media included, and the messages of its editing samples.

    With `ranks`, these share the reading of tars, and probe the members on the way.
    """
    dataset = open_dataset(data, settings, EditingRows(), ranks)
    listing, messages = link_sources(dataset, read_dataset(dataset))
    return finish_listing(dataset, listing), messages
