"""The machine: its hardware, environment, limits and compiler; files, extras and secrets."""
