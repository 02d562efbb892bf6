"""Peak and saved bytes of a process's heap."""
