"""Notification URLs hold tokens. They live in one variable, which no op or build may see."""

import os
from collections.abc import Mapping

NOTIFY = "GRADMARK_NOTIFY"


def notification_urls() -> list[str]:
    return os.environ.get(NOTIFY, "").split()


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name != NOTIFY}
