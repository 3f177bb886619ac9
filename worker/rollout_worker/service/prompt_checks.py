"""Refuses prompts that cannot reach the model whole, and warns of those that look like a mistake."""

import logging
import re

from rollout_schemas.mistakes import NO_MEDIA
from rollout_schemas.records import Message
from rollout_worker.errors import Refusal

logger = logging.getLogger(__name__)

_TURN_MARKER = re.compile(r"<[|\uff5c][^\s<>]{1,40}>|\[/?INST\]|<start_of_turn>")
# Templated text has a marker near its start or its end.
_SEARCHED_CHARS = 200
# Keys in which other APIs carry a part of a message. A chat template would pass over them.
_UNSHOWN_KEYS = {
    **dict.fromkeys(("image", "images", "image_url", "audio", "audios", "video", "videos"), NO_MEDIA),
    "function_call": 'write it as "tool_calls": [{"function": {"name": ..., "arguments": ...}}]',
}
_UNCONTINUED = (
    "a prompt ends in an assistant message, so the model starts a second reply after it. To have that "
    "message continued, set continue_final_message. If it is the reference answer, take it out of the prompt"
)
_TEMPLATED = (
    "a prompt looks as if a chat template had been applied to it already. It is wrapped in the template "
    "again, and its markers are spelled out as text. Send chat messages, or set model.raw_prompts = true"
)
_SPELLED_REASONING = (
    "a begun reply starts with <think>, which is spelled out as text. To begin the model's reasoning, put "
    'the text in the message\'s "reasoning_content", with an empty "content"'
)


class PromptChecks:
    """The checks of a prompt that need no tokenizer. Each warning is logged once."""

    def __init__(self, raw_prompts: bool, server_renders: bool) -> None:
        self._raw_prompts, self._server_renders = raw_prompts, server_renders
        self._warned: set[str] = set()

    def check(self, prompt: list[Message], continues: bool) -> None:
        """Raises `Refusal`, naming the field."""
        for index, message in enumerate(prompt):
            for key in message if len(message) > 2 else ():  # each has a role and content
                if key in _UNSHOWN_KEYS and message[key]:
                    raise _refusal(f"prompt.{index}.{key}", _UNSHOWN_KEYS[key])
        if self._raw_prompts:
            if len(prompt) > 1 or prompt[0]["role"] != "user":
                raise _refusal(
                    "prompt",
                    "with model.raw_prompts there is no template to lay out messages. Send one text, or "
                    "turn that key off",
                )
            return
        if continues and self._server_renders:
            raise _refusal(
                "continue_final_message",
                "this kind of server renders the prompt itself, and would start a new reply. Use a backend "
                'of kind = "vllm" or "sglang"',
            )
        if prompt[-1]["role"] == "assistant" and not continues:
            self._warn(_UNCONTINUED)
        if continues and prompt[-1]["content"].startswith("<think>"):
            self._warn(_SPELLED_REASONING)
        ends = f"{prompt[0]['content'][:_SEARCHED_CHARS]} {prompt[-1]['content'][-_SEARCHED_CHARS:]}"
        if ("<" in ends or "[" in ends) and _TURN_MARKER.search(ends):
            self._warn(_TEMPLATED)

    def _warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            logger.warning("%s", warning)


def _refusal(field: str, problem: str) -> Refusal:
    return Refusal("invalid_request", f"{field}: {problem}", field)
