"""One model's chat format: first prompts, the ids between turns, and the reading of replies."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator

from rollout_schemas import to_msgpack
from rollout_schemas.records import Int32Array, Message
from rollout_worker.chat.begun_reply import Lead, open_key, render_unfinished
from rollout_worker.chat.bridge import (
    ASKED,
    PROBE_TOOL,
    QUESTION,
    Bridge,
    ReplyRole,
    leading_results,
    learn_bridge,
    probe_reply,
    turn_before,
)
from rollout_worker.chat.detection import check_calls_are_read, find_parser
from rollout_worker.chat.files import TokenizerFiles
from rollout_worker.chat.placeholders import Placeholders
from rollout_worker.chat.rendering import Rendering
from rollout_worker.chat.sizes import cannot_fit, is_longer, uncounted_chars
from rollout_worker.chat.template import TemplateFailure, ToolSchema
from rollout_worker.chat.template_choice import choose_template
from rollout_worker.chat.tokenizer import ChatTokenizer
from rollout_worker.chat.whole_prompt import Roles, check_nothing_is_dropped
from rollout_worker.chat.window import Window
from rollout_worker.config import ModelConfig
from rollout_worker.errors import SetupError
from rollout_worker.images import IMAGES_ARE_OFF

# Enough of a prompt's end for a parser to see whether it opened a reasoning block.
PROMPT_TAIL_TOKENS = 32


class NoRoom(Exception):
    """The text has more tokens than there is room for, and was not encoded."""


class ChatFormat:
    """One model's tokenizer, chat template and reply parser, used together.

    `reply_roles` says who will answer the model. A template that cannot render them is refused.
    Given `room_tokens`, a method raises `NoRoom` in place of encoding long text that cannot fit.
    """

    def __init__(self, model: ModelConfig, source: str, reply_roles: Collection[ReplyRole] = ()) -> None:
        self._model, self._reply_roles = model, reply_roles
        self._files = TokenizerFiles.locate(model.tokenizer or source)
        self.tokenizer = ChatTokenizer(self._files)
        self._learn_template()

    def with_switches(self, switches: dict[str, bool]) -> "ChatFormat":
        """This format with some variables of its template set, on the same tokenizer. Raises `SetupError`."""
        if (key := frozenset(switches.items())) not in self._switched:
            other = copy.copy(self)
            variables = self._model.chat_template_kwargs | switches
            other._model = self._model.model_copy(update={"chat_template_kwargs": variables})
            other._learn_template()
            self._switched[key] = other
        return self._switched[key]

    def _learn_template(self) -> None:
        model, files, reply_roles = self._model, self._files, self._reply_roles
        self._switched: dict[frozenset[tuple[str, bool]], ChatFormat] = {}
        self.template = choose_template(model, files, self.tokenizer, "tool" in reply_roles)
        self.placeholders = Placeholders(self.template, self.tokenizer) if model.images else None
        self.parser = find_parser(model, self.tokenizer, self.template)
        self.stop_ids = self.tokenizer.eos_ids | self.parser.stop_ids
        self.bridges: dict[str, Bridge] = {}
        self.raw_prompts = model.raw_prompts
        self.roles = Roles(self.template)
        self._window = Window(self.template)
        self._leads: dict[str, Lead] = {}
        self._shown_reply_counts = {1}
        if model.raw_prompts:
            self._prepare_raw_prompts(files, reply_roles)
            return
        try:
            if ASKED not in self.template.render([QUESTION], []):
                raise TemplateFailure(f"{self.template.name} leaves out the text of a user's message")
            self._learn("user", required="user" in reply_roles)
            if "tool" in reply_roles:
                self._check_tools_are_shown()
                self._learn("tool", required=True)
                check_calls_are_read(model, self.parser, self.tokenizer, self.bridges["tool"])
        except TemplateFailure as failure:
            raise SetupError(f"{failure}. Set model.chat_template to one that can do this") from None

    def render(
        self,
        messages: list[Message],
        tools: list[ToolSchema],
        room_tokens: int | None = None,
        continues: bool = False,
        is_history: bool = False,
    ) -> Int32Array:
        """The ids of a whole conversation, ending where the model is to go on.

        With `continues`, that is inside the last message. Raises `TemplateFailure` if the template leaves
        something out. With `is_history`, it may shorten the assistant's earlier turns.
        """
        if self.raw_prompts:
            if len(messages) > 1 or tools:
                raise TemplateFailure("with model.raw_prompts, a prompt is one text, and has no tools")
            return self.render_raw(messages[0]["content"], "", room_tokens)
        fitted = self.roles.fitted(self._marked(messages))
        counted_chars = self._count_if_long(fitted, fitted, tools, room_tokens)
        shielded, tools = self.tokenizer.shield(fitted), self.tokenizer.shield(tools)
        if continues:
            text = render_unfinished(self.template, shielded, tools)
        else:
            text = self.template.render(shielded, tools)
        ids = self._encode(text, room_tokens, counted_chars)
        check_nothing_is_dropped(self.template, shielded, tools, is_history)
        if self.placeholders:
            self.placeholders.check(ids, messages)
        return ids

    def render_again(
        self,
        last: Rendering,
        messages: list[Message],
        tools: list[ToolSchema],
        room_tokens: int | None = None,
    ) -> Rendering:
        """The ids and the checks of `render` with `is_history`. What `last` has is not encoded again."""
        fitted = self.roles.fitted(self._marked(messages))
        packed, packed_tools = list(map(to_msgpack, fitted)), to_msgpack(tools)
        same = last.same_count(packed)
        counted_chars = self._count_if_long(fitted[same:], fitted, tools, room_tokens)
        shielded = [*last.shielded[:same], *self.tokenizer.shield(fitted[same:])]
        tools = self.tokenizer.shield(tools)
        has_grown = same == len(last.packed) and packed_tools == last.packed_tools
        text, is_whole, compared_count = self._window.render(last if has_grown else None, shielded, tools)
        encoding = last.encoding.changed_to(
            text, self.tokenizer, lambda changed: self._encode(changed, room_tokens, counted_chars)
        )
        if is_whole:
            check_nothing_is_dropped(self.template, shielded, tools, is_history=True)
        if self.placeholders:
            self.placeholders.check(encoding.ids, messages)
        return Rendering(packed, packed_tools, shielded, encoding, compared_count)

    def render_raw(self, text: str, observation: str, room_tokens: int | None = None) -> Int32Array:
        """The ids of a raw prompt, whose control strings are control tokens, and of an environment's text."""
        opening = "" if text.startswith(self._raw_opening) else self._raw_opening
        if not (whole := opening + text + self.tokenizer.shield(observation)):
            raise TemplateFailure("the prompt is empty, and with model.raw_prompts nothing is added to it")
        return self._encode(whole, room_tokens, 0)

    def lead_of(self, begun: Message) -> Lead:
        key = open_key(begun)
        if key not in self._leads:
            self._leads[key] = Lead.learn(self.template, self.tokenizer, key)
        return self._leads[key]

    def suffix(
        self,
        prompt: list[Message],
        replies: list[Message],
        tools: list[ToolSchema],
        last_id: int,
        has_reasoning: bool,
        room_tokens: int | None = None,
    ) -> Int32Array | None:
        """The ids that follow a turn that ended in `last_id`, or None if history must be rendered again."""
        bridge = self.bridges[replies[0]["role"]]
        if bridge.rewrites_history or (bridge.drops_reasoning and has_reasoning):
            return None
        shield, unmarked, replies = self.tokenizer.shield, replies, self._marked(replies)
        system = self.roles.first_instruction(prompt)  # it can switch reasoning off
        if len(replies) > 1:
            if (count := len(leading_results(replies))) and count not in self._shown_reply_counts:
                self._check_results_are_shown(count)
            if count < len(replies):  # an agent's mix, of which start-up has learned nothing
                replies, bridge = self.roles.fitted(replies), dataclasses.replace(bridge, reads_tools=True)
        counted_chars = 0
        if room_tokens is not None and is_longer(replies, uncounted_chars(room_tokens)):
            counted_chars = self._check_unshielded(
                lambda: [bridge.suffix(system, replies, tools)], room_tokens
            )
        text = bridge.suffix(shield(system), shield(replies), shield(tools) if bridge.reads_tools else [])
        # With the closer, which decides how the text after it is split.
        ids = self._encode(text, room_tokens, counted_chars)
        if self.placeholders:
            self.placeholders.check(ids, unmarked)
        if last_id not in self.stop_ids:
            return ids
        return ids[1:] if last_id == ids[0] or self._can_stand_in(last_id, bridge, ids) else None

    def can_append(
        self, replies: list[Message], has_tools: bool, has_reasoning: bool, room_tokens: int | None = None
    ) -> bool:
        """Whether `suffix` can take these messages. An agent may send any, in any order."""
        roles = {message["role"] for message in replies}
        if not replies or replies[0]["role"] not in self.bridges:
            return False
        if roles == {"tool"} or (len(replies) == 1 and not has_tools):
            return True
        bridges = [self.bridges.get(role) for role in roles & {"tool", "user"}]
        if any(not it or it.rewrites_history or (it.drops_reasoning and has_reasoning) for it in bridges):
            return False
        if room_tokens is not None and is_longer(replies, uncounted_chars(room_tokens)):
            return False  # `render` counts such text before it shields it
        # Some templates move the tools to the last user message, or each system message to the start.
        tools = [PROBE_TOOL] if has_tools else []
        later = self.tokenizer.shield(self.roles.fitted(replies))
        messages = [QUESTION, turn_before(later), *later]
        try:
            check_nothing_is_dropped(self.template, messages, tools, is_history=True)
            texts = self.template.render(messages, tools), self.template.render([QUESTION], tools)
        except TemplateFailure:
            return False
        return texts[0].partition(ASKED)[0] == texts[1].partition(ASKED)[0]

    def closes_turn(self, last_id: int, replies: list[Message]) -> bool:
        """Whether `last_id` is the template's own token before such replies."""
        return last_id == self.tokenizer.control_ids[self.bridges[replies[0]["role"]].closer]

    def _marked(self, messages: list[Message]) -> list[Message]:
        if self.placeholders:
            return self.placeholders.marked(messages)
        if any(message.get("images") for message in messages):
            raise TemplateFailure(f"a message has an image, and {IMAGES_ARE_OFF}")
        return messages

    def _count_if_long(
        self, new: list[Message], messages: list[Message], tools: list[ToolSchema], room_tokens: int | None
    ) -> int:
        """`new` are those of the messages that are still to be shielded."""
        if room_tokens is None or not is_longer([new, tools], uncounted_chars(room_tokens)):
            return 0
        return self._check_unshielded(lambda: self.template.stream(messages, tools), room_tokens)

    def _check_unshielded(self, render: Callable[[], Iterable[str]], room_tokens: int) -> int:
        """Shielding can make text 25 times as long, and never saves tokens. So this text is counted first.

        Returns how many characters were counted.
        """
        sizes: list[int] = []

        def measured() -> Iterator[str]:
            for part in render():
                sizes.append(len(part))
                yield part

        with contextlib.suppress(TemplateFailure):  # only the real rendering's failure counts
            if cannot_fit(self.tokenizer, measured(), room_tokens):
                raise NoRoom
        return sum(sizes)

    def _encode(self, text: str, room_tokens: int | None, counted_chars: int) -> Int32Array:
        """A template may write far more than it was given, or than it wrote of the unshielded text."""
        is_long = room_tokens is not None and len(text) > max(uncounted_chars(room_tokens), 2 * counted_chars)
        if is_long and cannot_fit(self.tokenizer, [text], room_tokens or 0):
            raise NoRoom
        return self.tokenizer.encode(text)

    def _can_stand_in(self, stop_id: int, bridge: Bridge, suffix: Int32Array) -> bool:
        """Llama's `<|eom_id|>` can close a turn in place of `<|eot_id|>`. A token with another job cannot."""
        closers = {self.tokenizer.control_ids[other.closer] for other in self.bridges.values()}
        return not bridge.closer_is_role_marker and stop_id not in closers and stop_id not in suffix

    def _learn(self, role: ReplyRole, required: bool) -> None:
        try:
            bridge = learn_bridge(self.template, self.tokenizer, role, self.stop_ids)
        except TemplateFailure:
            if required:
                raise
        else:
            self.bridges[role] = bridge
            self.stop_ids |= {self.tokenizer.control_ids[bridge.closer]}

    def _prepare_raw_prompts(self, files: TokenizerFiles, reply_roles: Collection[ReplyRole]) -> None:
        if reply_roles:
            raise SetupError(
                "model.raw_prompts: without a template, nothing lays out a tool's or an environment's reply. "
                "Turn it off, and for a base model set model.chat_template"
            )
        self._learn("user", required=False)  # templated text ends its turns as the template does
        if not self.stop_ids:
            raise SetupError(
                f"{files.source} names no stop token, so no reply would end. Set model.tokenizer to a source "
                "that has the model's tokenizer_config.json or generation_config.json"
            )
        bos_token = self.tokenizer.named_tokens.get("bos_token", "")
        self._raw_opening = bos_token if files.starts_with_bos() else ""

    def _check_results_are_shown(self, count: int) -> None:
        """Start-up has tried one result. Each other number of them is tried when it first occurs."""
        results = [{**probe_reply("tool"), "tool_call_id": f"call{number:05d}"} for number in range(count)]
        check_nothing_is_dropped(
            self.template, [QUESTION, turn_before(results), *results], [PROBE_TOOL], True
        )
        self._shown_reply_counts.add(count)

    def _check_tools_are_shown(self) -> None:
        if PROBE_TOOL["function"]["name"] not in self.template.render([QUESTION], [PROBE_TOOL]):
            raise TemplateFailure(f"tools are configured, but {self.template.name} ignores tools")
