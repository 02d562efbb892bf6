"""What runs inside a fork server or a worker."""
