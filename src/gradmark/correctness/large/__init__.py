"""The check of a large case: one run of the reference for a point, compared in chunks."""
