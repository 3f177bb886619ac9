"""Why a call to a tool, an environment or a reward gave no result. Child processes use this too."""

import re
from typing import Literal, NamedTuple, TypeAlias

MAX_ERROR_CHARS = 2000
_MARK_CHARS = 100  # room for the mark in a message that was cut
_MARK = re.compile(r"\n\[truncated: \d+ of \d+ characters left out\]\n")

FailureKind: TypeAlias = Literal[
    "bad_call",  # the call cannot be read, or does not fit the tool
    "unknown_tool",
    "raised",  # the code raised, or the service answered with an error
    "rejected",  # the service found the request invalid
    "missing_data",  # the task lacks something that the reward needs
    "bad_result",  # it returned something that cannot be used
    "bad_config",
    "timeout",
    "still_running",  # an earlier call to the same instance has not returned
    "cancelled",
    "process_ended",
    "no_thread",
    "unavailable",  # the service cannot be reached, or the worker is stopping
]
# Something that all tasks need was not to be had, so the same call may well succeed later.
OUTAGE_KINDS: tuple[FailureKind, ...] = ("unavailable", "no_thread")


class Failure(NamedTuple):
    """A failed call, as data. Code decides by `kind` and `by_model`; `message` is only for people.

    `by_model` says that the model's own output caused it. It is a tuple, so it crosses pickle and msgpack.
    """

    kind: FailureKind
    message: str
    by_model: bool = False

    def prefixed(self, place: str) -> "Failure":
        return self._replace(message=f"{place}: {self.message}")


class CallError(Exception):
    """A failed call, as an exception. The message is fit for a record."""

    def __init__(self, message: str, kind: FailureKind = "raised") -> None:
        super().__init__(message)
        self.kind = kind

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, str(self))

    def prefixed(self, place: str) -> "CallError":
        return CallError(f"{place}: {self}", self.kind)


class CallTimeout(CallError):
    def __init__(self, timeout_s: float) -> None:
        super().__init__(f"timed out after {timeout_s:g} s", "timeout")


class ToolError(CallError):
    """A tool's own error, for the model to read. It has been cut to the tool's output limit already."""

    def __init__(self, message: str, max_chars: int) -> None:
        super().__init__(encodable(_without_middle(message, max_chars)))


class ToolUnavailable(CallError):
    """Raise this from a tool or an environment when what it needs is down, such as its sandbox.

    The model is not shown the error. The rollout ends at once, and is left unscored.
    """

    kind: FailureKind = "unavailable"  # here, because a subclass need not call this `__init__`

    def __init__(self, *args: object) -> None:
        Exception.__init__(self, *args)


def as_call_error(error: BaseException) -> CallError:
    """Any exception, with no traceback and a bounded message. A `CallError` keeps its kind."""
    if isinstance(error, BaseExceptionGroup) and (outages := error.subgroup(ToolUnavailable)):
        return as_call_error(outages.exceptions[0])  # as from a task group
    if isinstance(error, ToolUnavailable):
        return CallError(describe(error), "unavailable")
    return CallError(describe(error), error.kind if isinstance(error, CallError) else "raised")


def as_tool_error(error: Exception, max_chars: int) -> CallError:
    """What a tool raised. If the model is to read it, it may be as long as a result."""
    bounded = as_call_error(error)
    return ToolError(_whole_text(error), max_chars) if bounded.kind == "raised" else bounded


def describe(error: BaseException) -> str:
    """An exception as text that is fit for a record."""
    text = _whole_text(error)
    if len(text) > MAX_ERROR_CHARS and not isinstance(error, ToolError):
        text = _without_middle(text, MAX_ERROR_CHARS - _MARK_CHARS)
    return encodable(text)


def was_cut(message: str) -> bool:
    return _MARK.search(message) is not None


def _without_middle(text: str, max_chars: int) -> str:
    """The end is kept, because that is where a traceback says what went wrong."""
    if len(text) <= max_chars:
        return text
    start, left_out = max_chars // 2, len(text) - max_chars
    mark = f"\n[truncated: {left_out} of {len(text)} characters left out]\n"
    return text[:start] + mark + text[start + left_out :]


def _whole_text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, ToolUnavailable) or not isinstance(error, CallError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text


def encodable(text: str) -> str:
    """Replace lone surrogates, as from a badly decoded file: they can be neither tokenized nor stored."""
    return text if text.isascii() else text.encode(errors="replace").decode()
