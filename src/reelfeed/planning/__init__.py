"""Buckets and clips: from a catalog to a table of samples."""

from reelfeed.planning.dataset import BaseDataset
from reelfeed.planning.plan import ClipTable, Plan
from reelfeed.planning.settings import PlanSettings

__all__ = ["BaseDataset", "ClipTable", "Plan", "PlanSettings"]
