from .settings import EncodeSettings as EncodeSettings
from .stage import EncodeReport as EncodeReport
