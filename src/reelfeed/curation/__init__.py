"""Shots, borders, scores and near-duplicates. Results are times, boxes and columns."""
