from .keys import bernini_keys as bernini_keys
from .processing import bernini_process_sample as bernini_process_sample
