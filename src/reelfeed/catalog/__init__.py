"""Records joined with probes: an Arrow table that says of every file whether it is used."""

from reelfeed.catalog.table import Catalog

__all__ = ["Catalog"]
