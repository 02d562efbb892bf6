"""Traces a case, and reads and compares the traces."""
