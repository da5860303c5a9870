"""Datasets as users have them. Every layout gives the same records, and no media file is opened."""

from reelfeed.datasets.reading import read_layout
from reelfeed.datasets.records import RECORD_SCHEMA, Listing
from reelfeed.datasets.settings import ScanSettings

__all__ = ["RECORD_SCHEMA", "Listing", "ScanSettings", "read_layout"]
