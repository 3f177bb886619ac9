"""Log lines as text or JSON, with no secret in them."""

import json
import logging
import math
import re
import time
from collections.abc import Hashable, Iterable
from datetime import UTC, datetime
from typing import Any

# Short keys would match ordinary words, and give nothing away that guessing would not.
_SHORTEST_SECRET = 6
_WARNING_INTERVAL_S = 60
# What each key of an agent's rollout begins with. They come and go, so they are known by their form.
AGENT_KEY_PREFIX = "sk-rollout-"
_AGENT_KEY = re.compile(f"{AGENT_KEY_PREFIX}[0-9a-f]+")


class Redactor:
    """Takes the config's keys, and agents', out of text that a server or users' code wrote."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {
            form
            for secret in secrets
            if len(secret) >= _SHORTEST_SECRET
            for form in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1])
        }
        self._secrets = sorted(forms, key=len, reverse=True)  # one key may hold another

    def also(self, secret: str) -> "Redactor":
        return Redactor([*self._secrets, secret])

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return _AGENT_KEY.sub("[redacted]", text) if AGENT_KEY_PREFIX in text else text


class RareWarnings:
    """Logs each kind of warning at most once a minute. Callers keep the kinds few."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._warned_at: dict[Hashable, float] = {}

    def warn(self, kind: Hashable, message: str, *args: object) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(kind, -math.inf) >= _WARNING_INTERVAL_S:
            self._warned_at[kind] = now
            self._logger.warning(message, *args)


class _Formatter(logging.Formatter):
    """Adds a record's `fields`. One event is one line, whatever its text holds, save for a traceback.

    An `event` stands in for a message that repeats those fields for a host program's own formatter.
    """

    def __init__(self, as_json: bool, redact: Redactor) -> None:
        super().__init__()
        self._as_json = as_json
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = self._redact(getattr(record, "event", None) or record.getMessage())
        fields: dict[str, Any] = getattr(record, "fields", {})
        trace = self._redact(self.formatException(record.exc_info)) if record.exc_info else None
        if self._as_json:
            entry = {"time": at, "level": record.levelname.lower(), "message": message, **fields}
            return self._redact(json.dumps({**entry, "traceback": trace} if trace else entry))
        pairs = "".join(f" {name}={_short(value)}" for name, value in fields.items())
        line = f"{at} {record.levelname:<7} {message if message.isprintable() else repr(message)}{pairs}"
        return self._redact(f"{line}\n{trace}" if trace else line)


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return value if isinstance(value, str) and value.isalnum() else json.dumps(value)


def configure_logs(log_format: str, level: str, secrets: Iterable[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json", Redactor(secrets)))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("rollout_worker").setLevel(level.upper())
