"""Time, memory and traces of one workload, on one device."""
