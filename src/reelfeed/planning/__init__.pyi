from .dataset import BaseDataset as BaseDataset
from .plan import ClipTable as ClipTable
from .plan import Plan as Plan
from .settings import PlanSettings as PlanSettings
