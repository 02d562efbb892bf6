"""Loading and saving: ops, suites, settings, the store and C++ builds."""
