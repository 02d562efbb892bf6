"""Two revisions or two runs: pairing, comparing, bisecting and calibrating."""
