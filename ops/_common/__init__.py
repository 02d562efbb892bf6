"""What the built-in families share. Like them, it uses only the public API."""
