"""What `scripts/check_gpu` runs. `project/` has the ops that it measures."""
