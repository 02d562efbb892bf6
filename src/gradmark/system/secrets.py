"""Keeps secrets from ops and builds, and out of whatever is stored or reported."""

import os
import re
from collections.abc import Mapping

NOTIFY = "GRADMARK_NOTIFY"  # notification URLs hold tokens, so no op or build may see it
MIN_SECRET_LENGTH = 8  # a shorter value, such as "true", would be found in ordinary text
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSW(OR)?D|CREDENTIALS?|(API)?KEY)($|_)", re.I)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/@]{1,500}@")


def notification_urls() -> list[str]:
    return os.environ.get(NOTIFY, "").split()


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name != NOTIFY}


def redacted(text: str) -> str:
    """An op's error or a build's output may quote a token from the environment."""
    for secret in (
        *notification_urls(),
        *(x for name, x in os.environ.items() if _SECRET_NAME.search(name)),
    ):
        text = text.replace(secret, "***") if len(secret) >= MIN_SECRET_LENGTH else text
    return without_logins(text)


def without_logins(text: str) -> str:
    return _URL_LOGIN.sub("***@", text)
