"""The formats and key names of the systems that reelfeed replaces."""
