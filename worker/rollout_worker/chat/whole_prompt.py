"""Sees to it that a chat template shows all of a prompt. Many pass over what they do not know, silently.

To find out, the messages are rendered once more, with a numbered mark at both ends of each text and in
each call. Looking for the texts themselves would not do: templates escape them, and short ones recur.
"""

import itertools
import re
import unicodedata
from typing import Any

from rollout_schemas.records import Message
from rollout_worker.chat.bridge import QUESTION
from rollout_worker.chat.template import ChatTemplate, TemplateFailure, ToolSchema

# Digits pass unchanged through JSON and case filters.
_MARK = "58209417736502918"
_MARKS = re.compile(_MARK + r"(\d{8})")
# Words that templates act on, and remove.
_SWITCHES = re.compile(r"/(?:no_?)?think\b|/system_override\b")
_COMPARED_CHARS = 200
_INSTRUCTING_ROLES = ("system", "developer")


class Roles:
    """Gives `developer` messages the form in which one template shows them."""

    def __init__(self, template: ChatTemplate) -> None:
        # Some templates write out any role's name, also one that the model has never seen.
        is_named = re.search(r"""["']developer["']""", template.source)
        self._developer = "developer" if is_named and _shows(template, "developer") else "system"
        self._takes_several = all(
            _shows(template, *roles) for roles in itertools.permutations(["system", self._developer])
        )

    def fitted(self, messages: list[Message]) -> list[Message]:
        if not any(message["role"] == "developer" for message in messages):
            return messages
        count = len(instructions_of(messages))
        if count > 1 and not self._takes_several:
            text = "\n\n".join(message["content"] for message in messages[:count])
            messages = [{**messages[0], "content": text}, *messages[count:]]
        return [
            {**item, "role": self._developer} if item["role"] == "developer" else item for item in messages
        ]

    def first_instruction(self, prompt: list[Message]) -> list[Message]:
        """The system message that the template sees first, if there is one."""
        return self.fitted(instructions_of(prompt))[:1]


def instructions_of(messages: list[Message]) -> list[Message]:
    """The system and developer messages that it begins with."""
    return list(itertools.takewhile(lambda message: message["role"] in _INSTRUCTING_ROLES, messages))


def check_nothing_is_dropped(
    template: ChatTemplate, messages: list[Message], tools: list[ToolSchema], is_history: bool = False
) -> None:
    """Raises `TemplateFailure`, naming the first message or call that the template leaves out.

    A template may drop earlier reasoning, since that is how the model was trained. With `is_history` it may
    shorten any assistant message: else what the model wrote would decide whether its rollout is scored.
    """
    parts: list[tuple[str, int]] = []

    def mark(part: str, index: int) -> str:
        parts.append((part, index))
        return f"{_MARK}{len(parts) - 1:08d}"

    def marked_call(call: dict[str, Any], index: int) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        name += mark("a tool call", index)
        if arguments and isinstance(arguments, dict):
            arguments = {**arguments, "mark": mark("a tool call's arguments", index)}
        elif arguments and isinstance(arguments, str):
            arguments += mark("a tool call's arguments", index)
        return {**call, "function": {"name": name, "arguments": arguments}}

    def marked(message: Message, index: int) -> Message:
        if is_history and message["role"] == "assistant":
            return message
        message = dict(message)
        if message["content"].strip():
            message["content"] = mark("the text", index) + message["content"] + mark("the text", index)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [marked_call(call, index) for call in calls]
        return message

    text = template.render([marked(message, index) for index, message in enumerate(messages)], tools)
    shown = set(map(int, _MARKS.findall(text)))
    for number, (part, index) in enumerate(parts):
        if number not in shown:
            raise TemplateFailure(
                f"{template.name} leaves out {part} of message {index} (role {messages[index]['role']!r}), "
                "so the model would not see it. Move it to a user message, or set model.chat_template to "
                "one that shows it"
            )


def check_server_shows(prompt: list[Message], rendered: str) -> None:
    """Raises `TemplateFailure` if a server's own rendering of the prompt lacks one of its messages.

    Only ASCII letters and digits are compared, which no template escapes and no tokenizer changes.
    """
    shown = _letters(rendered)
    texts = {
        index: _letters(_SWITCHES.sub("", message["content"]))
        for index, message in enumerate(prompt)
        if message["role"] in (*_INSTRUCTING_ROLES, "user")
    }
    missing = [index for index, text in texts.items() if text[:_COMPARED_CHARS] not in shown]
    # If nothing at all is found, the ids are another tokenizer's, which `doctor` reports.
    if missing and len(missing) < sum(map(bool, texts.values())):
        raise TemplateFailure(
            f"the server's chat template leaves out message {missing[0]} (role "
            f"{prompt[missing[0]]['role']!r}), so the model did not see it. Move it to a user message, or "
            "give the server a template that shows it"
        )


def check_server_shows_tools(tools: list[ToolSchema], rendered: str) -> None:
    """Raises `TemplateFailure` if a server's own rendering of the prompt does not name one of the tools."""
    shown = _letters(rendered)
    for name in (tool["function"]["name"] for tool in tools):
        if _letters(name) not in shown:
            raise TemplateFailure(
                f"the server's prompt leaves out the tool {name!r}, so the model did not see it. Give the "
                'server a template that shows tools, also with tool_choice = "none"'
            )


def _letters(text: str) -> str:
    return re.sub("[^a-z0-9]+", "", unicodedata.normalize("NFKD", text).lower())


def _shows(template: ChatTemplate, *roles: str) -> bool:
    try:
        check_nothing_is_dropped(
            template, [*({"role": role, "content": "a"} for role in roles), QUESTION], []
        )
    except TemplateFailure:
        return False
    return True
