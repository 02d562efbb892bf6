"""The words every layer shares: ops, records and errors."""
