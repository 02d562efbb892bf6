"""The command's side of its fork servers and workers. Nothing here imports torch."""
