"""Describing the clips of a plan with a vision-language model, into an edits table."""
