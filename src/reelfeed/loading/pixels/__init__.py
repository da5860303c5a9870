"""Batches of pixels, decoded from a plan's files as they are needed."""
