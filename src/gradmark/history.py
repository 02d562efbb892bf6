"""Step detection, for any series of measurements."""

from gradmark.stats.steps import detect_steps

__all__ = ["detect_steps"]
