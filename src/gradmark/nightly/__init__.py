"""A nightly run: baselines, alert rules and notifications."""
