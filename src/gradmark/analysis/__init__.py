"""Statistics over samples. Nothing here knows where they came from."""
