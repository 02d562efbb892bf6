"""Sends news of alerts through Apprise. No URL is ever stored or shown."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gradmark.model.errors import GradmarkError, Warn
from gradmark.nightly.messages import Message, about_alerts
from gradmark.store.alert_log import AlertLog
from gradmark.system.extras import import_extra
from gradmark.system.secrets import NOTIFY

MAX_BODY = 20_000  # bytes; some services declare a limit in characters and enforce one in bytes
MARKUP = 16  # characters that a service puts around the title


@dataclass(frozen=True)
class _Destination:
    label: str
    digest: str
    service: Any  # None where the URL is not understood

    def send(self, compose: Callable[[int], Message]) -> bool:
        if self.service is None:
            return False
        apprise = import_extra("apprise", "notify")
        message = self._fitted(compose, apprise.conversion.convert_between)
        try:
            sender = apprise.Apprise(self.service)
            return bool(sender.notify(message.body, message.title, "failure", body_format="text"))
        except Exception:  # its text may hold the URL
            return False

    def _fitted(self, compose: Callable[[int], Message], convert: Callable[..., str]) -> Message:
        """Apprise escapes the text for a Markdown or an HTML service, which makes it longer."""
        target = self.service.resolve_format("text")
        room = limit = min(self.service.body_maxlen, MAX_BODY)
        while True:
            message = compose(room)
            sent = convert("text", target, f"{message.title}\n{message.body}")
            if len(sent) + MARKUP <= limit or room < limit / 10:
                return message
            room = int(0.9 * room)


def notify(urls: Sequence[str], log: AlertLog, warn: Warn) -> None:
    for destination in _destinations(urls, warn):
        if news := log.unsent_alerts(destination.digest):
            closed = {each.key for each in news} - {each.key for each in log.open.values()}
            succeeded = destination.send(partial(about_alerts, news, closed))
            log.record_delivery(destination.digest, news, succeeded)
            if not succeeded:
                warn(f"could not notify {destination.label}; the next nightly will try again")


def announce(urls: Sequence[str], compose: Callable[[int], Message], warn: Warn) -> None:
    """What is no alert, and so is said on each night that it holds."""
    for destination in _destinations(urls, warn):
        if not destination.send(compose):
            warn(f"could not notify {destination.label}")


def _destinations(urls: Sequence[str], warn: Warn) -> Iterator[_Destination]:
    for number, url in enumerate(urls, 1):
        try:
            apprise = import_extra("apprise", "notify")
        except GradmarkError as error:
            warn(f"could not notify: {error}")
            return
        logging.getLogger("apprise").disabled = True
        service = apprise.Apprise.instantiate(url)
        label = (
            f"URL {number} of {NOTIFY} ({service.service_name if service else 'not understood'})"
        )
        if service is None:
            warn(f"{label} is not an Apprise URL")
        # Enough to tell a few destinations apart, and far too little to recover one.
        yield _Destination(label, hashlib.sha256(url.encode()).hexdigest()[:6], service)
