"""Bytes as text: a user's file, and the output of a subprocess."""

import json


def decode_file(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows tools write, with or without a byte order mark."""
    return content.decode(json.detect_encoding(content), errors)


def last_lines(output: bytes, count: int) -> list[str]:
    return output.decode(errors="replace").strip().splitlines()[-count:]
