"""Dataset formats of the systems that reelfeed replaces, one in each file."""
