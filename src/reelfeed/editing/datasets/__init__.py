"""Reading editing samples, which are ordered lists of texts, source media and targets.

A sample's record is that of its first target. It carries the other messages in the column `editing`, until
`link_sources` moves them to a table of their own.
"""
