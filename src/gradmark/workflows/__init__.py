"""What the commands do, from a project to records."""
