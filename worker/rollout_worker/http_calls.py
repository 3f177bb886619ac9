"""What the worker's HTTP clients have in common."""

import email.utils
import json
import time

import aiohttp

# uvicorn, and so vLLM, closes a connection that has been idle for 5 s. Letting go first avoids a race.
KEEP_ALIVE_S = 4


def open_session(
    response_class: type[aiohttp.ClientResponse] = aiohttp.ClientResponse,
) -> aiohttp.ClientSession:
    """It has no limit on connections or time: callers set their own."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        response_class=response_class,
    )


def complaint_in(payload: bytes) -> str:
    """The message in an OpenAI or FastAPI error, or else the start of the body."""
    try:
        found = json.loads(payload)
    except (ValueError, RecursionError):
        found = None
    for key in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(key) or found
    text = found if isinstance(found, str) else payload[:10_000].decode(errors="replace")
    return " ".join(text.encode(errors="replace").decode().split())


def retry_after_s(response: aiohttp.ClientResponse) -> float:
    """The header holds seconds or a date."""
    header = response.headers.get("Retry-After", "0")
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0
    return seconds if seconds > 0 else 0
