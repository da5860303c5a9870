"""Datasets as users have them. Every layout gives the same records, and no media file is opened."""

from reelfeed.sources.reading import read_layout
from reelfeed.sources.records import RECORD_SCHEMA, Listing
from reelfeed.sources.settings import ScanSettings

__all__ = ["RECORD_SCHEMA", "Listing", "ScanSettings", "read_layout"]
