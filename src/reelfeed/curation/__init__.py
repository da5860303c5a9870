"""Shots, borders, scores, near-duplicates and captions. Results are times, boxes and columns."""
