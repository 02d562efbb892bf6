"""The gradient checker. The questions that it asks are in `probes`."""
