"""Worker processes, and who runs when."""
