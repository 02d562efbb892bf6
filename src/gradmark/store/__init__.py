"""The results folder: runs, their series, and the alert log."""
