"""Buckets and clips: from a catalog to a table of samples."""

from reelfeed.planning.dataset import BaseDataset
from reelfeed.planning.result import Plan
from reelfeed.planning.settings import PlanSettings

__all__ = ["BaseDataset", "Plan", "PlanSettings"]
