"""Samples of several media: ordered lists of texts, sources and targets.

A sample's record is that of its first target, and carries the other messages in its `conversation` column.
"""
