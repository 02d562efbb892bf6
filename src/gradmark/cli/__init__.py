"""The command line, the only place that picks an exit code."""
