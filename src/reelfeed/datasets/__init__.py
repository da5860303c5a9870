"""Datasets as users have them. Every format gives the same records, and only tars have their media opened."""

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile
from reelfeed.datasets.records import RECORD_SCHEMA, Contents, Listing
from reelfeed.datasets.settings import ScanSettings

__all__ = ["RECORD_SCHEMA", "BadFile", "Contents", "Listing", "RawDataset", "ScanSettings"]
