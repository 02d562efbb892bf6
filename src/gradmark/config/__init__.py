"""What users write or type: settings, suites, filters and thresholds."""
