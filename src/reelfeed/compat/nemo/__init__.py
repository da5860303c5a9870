"""NeMo Automodel's key names and caches."""
