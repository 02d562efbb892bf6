"""Faults that a model wrote from public bug reports, without sight of the probes."""
