"""Buckets and clips: from a catalog to a table of samples."""

from reelfeed.planning.building import plan
from reelfeed.planning.result import Plan
from reelfeed.planning.samples import Samples
from reelfeed.planning.settings import PlanSettings

__all__ = ["Plan", "PlanSettings", "Samples", "plan"]
