"""Clocks, which time one forward and one backward. Each device picks its own."""
