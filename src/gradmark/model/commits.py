"""Commits as people read them."""

SHOWN_DIGITS = 10
COMMAND_DIGITS = 12  # a command may be run much later, when the repository has grown


def short_commit(commit: str, digits: int = SHOWN_DIGITS) -> str:
    return commit[:digits]
