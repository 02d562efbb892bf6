"""Counts of peak and saved bytes, one file for each allocator."""
