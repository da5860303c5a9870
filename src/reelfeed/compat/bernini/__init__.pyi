from .keys import bernini_keys as bernini_keys
