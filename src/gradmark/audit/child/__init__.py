"""What runs in the script's own process, and in the workers that it forks."""
