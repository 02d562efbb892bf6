"""Step detection, for any series of measurements."""

from gradmark.analysis.steps import detect_steps

__all__ = ["detect_steps"]
