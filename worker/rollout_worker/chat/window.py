"""Renders only the end of a long history that has grown, so that a turn costs the same however late it is.

A template that drops earlier reasoning changes nothing before the last user message. That is not assumed:
it is tried on a long made-up conversation, and on each real one whenever that has doubled. And at each turn,
the window's text without the new messages must be the very end of the last prompt.
"""

import functools
import logging
from typing import NamedTuple

from rollout_schemas.records import Message
from rollout_worker.chat.bridge import ASKED, PROBE_TOOL, QUESTION, THOUGHT, probe_reply, turn_before
from rollout_worker.chat.rendering import Rendering
from rollout_worker.chat.template import IMAGE_MARK, ChatTemplate, TemplateFailure, ToolSchema
from rollout_worker.chat.whole_prompt import check_nothing_is_dropped, instructions_of

logger = logging.getLogger(__name__)

_PROBE_TURNS = 128


class HistoryText(NamedTuple):
    """A history's text. Unless it `is_whole`, the window has checked that the template drops nothing."""

    text: str
    is_whole: bool
    compared_count: int  # for the next `Rendering`


def _follows_an_answer(messages: list[Message], index: int) -> bool:
    """Whether it is a user's message after a finished reply. Until one comes, reasoning may be shown."""
    before = messages[index - 1]
    return (
        messages[index]["role"] == "user" and before["role"] == "assistant" and not before.get("tool_calls")
    )


def _start_of_window(count: int, messages: list[Message]) -> int | None:
    """Its first message, in a history that has grown from `count` messages. None if no window will do."""
    asked_at = (index for index in reversed(range(1, count)) if _follows_an_answer(messages, index))
    _, start = next(asked_at, 0), next(asked_at, 0) + 1
    if 2 * start <= len(messages):  # it would save nothing
        return None
    if any(IMAGE_MARK in message for message in messages[count:]):  # templates may number images
        return None
    return start


class Window:
    """One template's view of a history's end: what follows the last but one user message that it had."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._has_differed = False

    def render(
        self, earlier: Rendering | None, messages: list[Message], tools: list[ToolSchema]
    ) -> HistoryText:
        """`earlier` is a rendering of the first of these shielded messages, with the same tools."""
        grown = self._grown_from(earlier, messages, tools) if earlier else None
        compared_count = earlier.compared_count if earlier else 0
        if grown and len(messages) < 2 * compared_count:
            return HistoryText(grown, is_whole=False, compared_count=compared_count)
        whole = self._template.render(messages, tools)
        if grown:
            self._compare(grown, whole)
            compared_count = len(messages)
        return HistoryText(whole, is_whole=True, compared_count=compared_count)

    def _grown_from(self, earlier: Rendering, messages: list[Message], tools: list[ToolSchema]) -> str | None:
        """The text of `messages`. None if it takes a whole rendering."""
        count = len(earlier.shielded)
        start = None if self._has_differed else _start_of_window(count, messages)
        # The probe is long, so it waits for the first history that a window would help.
        if start is None or not self._passes_probe:
            return None
        return self._grown(earlier.encoding.text, start, count, messages, tools)

    def _compare(self, grown: str, whole: str) -> None:
        if grown != whole:
            self._has_differed = True
            logger.warning(
                "%s changes early parts of a long conversation as it grows. Prompts since a conversation "
                "last doubled may lack that change; from now on each is rendered whole",
                self._template.name,
            )

    def _grown(
        self, text: str, start: int, count: int, messages: list[Message], tools: list[ToolSchema]
    ) -> str | None:
        opening = [*instructions_of(messages), QUESTION]
        try:
            before = self._template.render([*opening, *messages[start:count]], tools)
            after = self._template.render([*opening, *messages[start:]], tools)
            check_nothing_is_dropped(self._template, [*opening, *messages[start:]], tools, is_history=True)
        except TemplateFailure:
            return None
        head, asked, end = before.partition(ASKED)
        if asked and text.startswith(head) and text.endswith(end) and after.startswith(head + asked):
            return text.removesuffix(end) + after.removeprefix(head + asked)
        return None

    @functools.cached_property
    def _passes_probe(self) -> bool:
        """Some templates write the first call of a conversation in another way than the later ones."""
        verdicts = [self._grows_alike([], []), self._grows_alike([probe_reply("tool")], [PROBE_TOOL])]
        return True in verdicts and False not in verdicts

    def _grows_alike(self, results: list[Message], tools: list[ToolSchema]) -> bool | None:
        """None if the template refuses such a conversation. Its first and last turns get the `results`."""
        messages, count = [probe_reply("user")], 0
        for number in range(_PROBE_TURNS):
            count, asked = len(messages), probe_reply("user", f"Qx7question{number}")
            for replies in [results, [asked]] if results and number in (0, _PROBE_TURNS - 1) else [[asked]]:
                messages += (
                    turn_before(replies, f"Qx7answer{number}") | {"reasoning_content": THOUGHT},
                    *replies,
                )
        try:
            before, after = (self._template.render(messages[:end], tools) for end in (count, None))
        except TemplateFailure:
            return None
        start = _start_of_window(count, messages)
        return start is not None and self._grown(before, start, count, messages, tools) == after
