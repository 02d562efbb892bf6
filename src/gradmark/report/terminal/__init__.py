"""Tables and messages in the terminal."""
