"""The limit on what a body holds. Bytes alone bound nothing: 32 MiB of `[],` take a gigabyte once parsed.

Each thing is counted before the step that it makes slow: values before parsing, messages before validation.
There is one sum, because a body that came close to several separate limits would cost as much as them all.
"""

import sys
from collections.abc import Iterable
from typing import Any

from rollout_worker.errors import Refusal
from rollout_worker.images import is_image_part
from rollout_worker.nemo_gym.responses import PARAMS_KEY

MAX_WEIGHT = 2_000_000
# Three million tokens or so. With one emoji in it, each copy of a text takes four bytes a character.
MAX_PROMPT_CHARS = 12_000_000
_HOLDERS_OF_PARTS = ("messages", "input", "content", "output")
MAX_GYM_TOOLS = 1024
MAX_GYM_TOOL_CHARS = 65_536

# What each thing weighs: about its cost from arrival to reply, in numbers. `benchmarks.bodies` measures that.
VALUES = "values", 1
STRINGS = "strings and keys", 6
CONTAINERS = "lists and objects", 4
WIDE_DIGITS = "digits in numbers of 19 digits or more", 2
MESSAGES = "messages, content parts and tool calls", 20
ARGUMENTS = "calls' arguments", 40
REQUESTS = "requests", 100
# To be scored, `data` is also read back from the store, copied to the rewards and sent in the reply.
SCORED_VALUES = "values in data to score", 2
SCORED_TEXT = "runs of 18 bytes of text in data to score", 1

# From this many digits on, an integer may not fit 64 bits, and converting it takes quadratic time.
_WIDE = b"0" * 19
_TO_OUTLINE = bytes.maketrans(b"123456789{", b"000000000[")
_NOT_IN_OUTLINE = bytes(set(range(256)) - set(b'0123456789.,"[{'))


class BodyWeight:
    """What one body holds so far. Each method raises `Refusal` as soon as that is too much."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, int], int] = {}
        self._total = 0

    def add_json(self, text: bytes) -> None:
        """Counts what parsing `text` would build, without building it."""
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        outline = text.translate(_TO_OUTLINE, _NOT_IN_OUTLINE)
        self._add(STRINGS, outline.count(b'"') // 2)
        outline = b"".join(outline.split(b'"')[::2])
        containers = outline.count(b"[")
        self._add(CONTAINERS, containers)
        self._add(VALUES, outline.count(b",") + containers)
        if runs := outline.count(_WIDE):
            self._add(WIDE_DIGITS, (runs - outline.count(b"." + _WIDE)) * len(_WIDE))

    def add_requests(self, body: Any) -> None:
        """Counts the messages in a parsed body of any route. Its shape has not been checked yet."""
        requests = self._counted(REQUESTS, body if isinstance(body, list) else [body])
        self.add_messages([message for request in requests for message in _items(request.get("prompt"))])
        for request in requests:
            _check_prompt(request.get("prompt"), "prompt")
            if "completions" in request:
                for item in _items(request["completions"]):
                    self._add(MESSAGES, 1)
                    self.add_messages(item.get("messages") if isinstance(item, dict) else item)
                self._add_scored([request.get("data")])
            if isinstance(params := request.get(PARAMS_KEY), dict):
                self.add_messages(params.get("input"))
                _check_prompt(params.get("input"), PARAMS_KEY)
                _check_gym_tools(params.get("tools"))

    def _add_scored(self, level: list[Any]) -> None:
        while level:
            self._add(SCORED_VALUES, len(level))
            objects = [value for value in level if type(value) is dict]
            texts = [value for value in level if type(value) is str] + [
                key for item in objects for key in item
            ]
            self._add(SCORED_TEXT, sum(map(sys.getsizeof, texts)) // 18)
            level = [item for value in level if type(value) is list for item in value]
            level += [value for item in objects for value in item.values()]

    def add_messages(self, messages: Any) -> None:
        for message in self._counted(MESSAGES, messages):
            if isinstance(parts := message.get("content"), list):
                self._add(MESSAGES, len(parts))
            if "arguments" in message:
                self._add_arguments(message)  # in a Gym row, a call is an item of its own
            if "tool_calls" in message:
                for call in self._counted(MESSAGES, message["tool_calls"]):
                    self._add_arguments(call.get("function"))

    def _add_arguments(self, function: Any) -> None:
        self._add(ARGUMENTS, 1)
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            self.add_json(arguments.encode())  # admission parses them

    def _counted(self, kind: tuple[str, int], items: Any) -> list[dict[str, Any]]:
        """Counts the items of a list, and gives those that are objects."""
        self._add(kind, len(_items(items)))
        return [item for item in _items(items) if isinstance(item, dict)]

    def _add(self, kind: tuple[str, int], count: int) -> None:
        self._counts[kind] = self._counts.get(kind, 0) + count
        self._total += count * kind[1]
        if self._total > MAX_WEIGHT:
            found = (f"{n:,} {what} at {weight} each" for (what, weight), n in self._counts.items() if n)
            message = f"the body weighs over {MAX_WEIGHT:,}: it holds at least {'; '.join(found)}"
            raise Refusal("too_large", message)


def _check_prompt(prompt: Any, field: str) -> None:
    chars = _chars_in(prompt)
    if chars > MAX_PROMPT_CHARS and chars - _image_chars_in(_items(prompt)) > MAX_PROMPT_CHARS:
        raise Refusal("too_large", f"{field}: its texts hold over {MAX_PROMPT_CHARS:,} characters", field)


def _chars_in(value: Any) -> int:
    chars, waiting = 0, [value]
    for item in waiting:
        if (kind := type(item)) is str:
            chars += len(item)
        elif kind is dict or kind is list:
            waiting += item.values() if kind is dict else item
    return chars


def _image_chars_in(values: Iterable[Any]) -> int:
    """An image's base64 is never rendered or tokenized, and has limits of its own."""
    chars = 0
    for value in values:
        if is_image_part(value):
            file = value.get("image_url") or value.get("source")
            text = file.get("url") or file.get("data") if type(file) is dict else file
            chars += len(text) if type(text) is str and text.isascii() else 0
        elif type(value) is dict:
            chars += sum(_image_chars_in(_items(value.get(key))) for key in _HOLDERS_OF_PARTS)
    return chars


def _check_gym_tools(tools: Any) -> None:
    """A tool's schema may be text in Python's spelling, which is very slow to read."""
    listed = tools if isinstance(tools, list) else [tools]
    if len(listed) > MAX_GYM_TOOLS:
        raise Refusal("too_large", f"a row may list at most {MAX_GYM_TOOLS:,} tools", PARAMS_KEY)
    forms = (tool.get("function") if isinstance(tool, dict) else tool for tool in listed)
    if sum(len(form) for form in forms if isinstance(form, str)) > MAX_GYM_TOOL_CHARS:
        message = (
            f"tools that are given as text may take {MAX_GYM_TOOL_CHARS:,} characters; give them as objects"
        )
        raise Refusal("too_large", message, PARAMS_KEY)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
