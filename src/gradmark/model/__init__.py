"""What every other folder shares: ops, cases, measurements, comparisons, alerts and errors."""
