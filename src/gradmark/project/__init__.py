"""A user's project: finding its ops, and copying it at other git revisions."""
