"""Records joined with probes: an Arrow table that gives every file its fate."""

from reelfeed.catalog.scanning import scan
from reelfeed.catalog.table import Catalog

__all__ = ["Catalog", "scan"]
