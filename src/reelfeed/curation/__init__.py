"""Shots, borders, scores, near-duplicates and captions. All results are times, boxes and columns, never media."""
