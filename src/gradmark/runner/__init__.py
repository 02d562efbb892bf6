"""Plans cases, then checks and measures them, here or on a cluster."""
