"""The gradient checker. It runs the probes, and explains and shrinks what they find."""
