from .dataset import BaseDataset as BaseDataset
from .plan import Plan as Plan
from .settings import PlanSettings as PlanSettings
from .table import ClipTable as ClipTable
