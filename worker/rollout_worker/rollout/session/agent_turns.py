"""Samples the turn for an agent's call, after its parent's very ids wherever the template allows."""

import asyncio
import functools
import secrets
from collections.abc import Callable

from rollout_metrics.events import Emit, ToolCalled
from rollout_schemas.records import UNKNOWN_TOOL, Int32Array, Message, ToolCallRecord, TurnRecord
from rollout_worker.chat.bridge import PROBE_TOOL, QUESTION
from rollout_worker.chat.format import NoRoom
from rollout_worker.chat.sizes import is_longer
from rollout_worker.chat.template import TemplateFailure, ToolSchema
from rollout_worker.rollout.context_size import CEILING_TOKENS, LONG_TEXT_CHARS, too_long
from rollout_worker.rollout.session.calls import AgentCall
from rollout_worker.rollout.session.journal import Sampled
from rollout_worker.rollout.session.messages import as_stored, with_reasoning
from rollout_worker.rollout.session.prompt import Prompt
from rollout_worker.rollout.session.recording import Turn, TurnOptions, as_chat_call
from rollout_worker.rollout.session.tokens import TokenSession
from rollout_worker.rollout.session.tree import Place
from rollout_worker.shared_prompts import shortened


class AgentTurns:
    """Turns an agent's calls into turns of a session. Raises `BackendError` and `TemplateFailure`."""

    def __init__(
        self, tokens: TokenSession, emit: Emit, keeps_reasoning: bool, why_no_tools: str | None
    ) -> None:
        self._tokens, self._emit = tokens, emit
        self._keeps_reasoning, self._why_no_tools = keeps_reasoning, why_no_tools

    async def count_tokens(self, place: Place) -> int:
        """The count goes on past the context's end: an agent asks in order to know when to shorten."""
        history, tools = self._history(place), self._shown(place.tools)
        render = functools.partial(self._tokens.chat.render, history, tools, is_history=True)
        if is_longer([history, tools], LONG_TEXT_CHARS):
            try:
                return len(await asyncio.to_thread(render, CEILING_TOKENS))
            except NoRoom:
                raise too_long(None) from None
        return len(render())

    async def sample(
        self, call: AgentCall, place: Place, number: int, keep: Callable[[TurnRecord], None]
    ) -> tuple[Sampled, Prompt]:
        """`keep` gets the record as soon as there is one, also that of a turn that is broken off."""
        if place.tools and self._why_no_tools:
            raise TemplateFailure(self._why_no_tools)
        reasoning_at = [] if self._keeps_reasoning else with_reasoning(self._sent(place))
        prompt, ids, why_afresh = await self._prompt(place, reasoning_at)
        options = self._options(call, place)
        turn = await self._tokens.generate(prompt, options, keep)
        turn.record.ignored_params = list(call.ignored_params)
        self._show_malformed_calls(turn)
        if not self._keeps_reasoning and with_reasoning(turn.record.messages):
            reasoning_at.append((place.parent.end if place.parent else 0) + len(place.inputs))
        is_own_limit = len(turn.record.generation_ids) == options.max_tokens < self._group_max_tokens()
        seen_ids = prompt.as_seen(ids)
        sent_ids = None if seen_ids is ids else ids
        if why_afresh and place.parent:
            place.parent.prompt = None
            seen_ids = shortened(seen_ids, place.parent.prompt_ids())
            sent_ids = (
                None if sent_ids is None else shortened(sent_ids, place.parent.prompt_ids(as_sent=True))
            )
        sampled = Sampled(
            id=secrets.token_hex(12),
            number=number,
            parent_id=place.parent.turn.id if place.parent else None,
            inputs=place.inputs,
            tools=[] if place.parent else place.tools,
            has_instructions=place.has_instructions,
            ids=seen_ids,
            sent_ids=sent_ids,
            why_afresh=why_afresh,
            has_reasoning=prompt.has_reasoning,
            reasoning_at=reasoning_at,
            record=turn.record,
            cut_by=None if is_own_limit else turn.cut_by,
            stop_sequence=self._stop_sequence(turn.record, call),
            body_digest=call.body_digest,
            idempotency_key=call.idempotency_key,
            tool_call_count=self._tokens.tool_call_count,
        )
        return sampled, prompt

    async def _prompt(self, place: Place, reasoning_at: list[int]) -> tuple[Prompt, Int32Array, str | None]:
        """The prompt, the ids that are new in it, and why those are all of it, if they are."""
        parent, inputs, tools = place.parent, place.inputs, self._shown(place.tools)
        if parent is None:
            why = "new_conversation"
            if place.quoted:
                why = "edited" if place.quoted.root.tools == place.tools else "tools_changed"
        elif [index for index in reasoning_at if index < parent.end] != parent.turn.reasoning_at:
            why = "reasoning_dropped"
        else:
            why = "template"
            check = functools.partial(
                self._tokens.chat.can_append, inputs, bool(tools), parent.turn.has_reasoning
            )
            if await self._tokens.encoded(check, inputs):
                prompt = parent.take_prompt()
                suffix = await self._tokens.extend(
                    prompt, parent.root.inputs, parent.turn.record, inputs, tools
                )
                if suffix is not None:
                    prompt.has_reasoning |= bool(with_reasoning(inputs))
                    return prompt, suffix, None
        history = self._history(place)
        prompt, ids = await self._tokens.render(history, tools)
        # Templates that drop reasoning still show what came after the last user message.
        asked_at = max((index for index, item in enumerate(history) if item["role"] == "user"), default=0)
        prompt.has_reasoning = bool(with_reasoning(history[asked_at:]))
        return prompt, ids, why

    def _shown(self, tools: list[ToolSchema]) -> list[ToolSchema]:
        """The APIs let a tool have no description. It gets an empty one only if the template needs one."""
        if all("description" in tool["function"] for tool in tools):
            return tools
        bare = {key: value for key, value in PROBE_TOOL["function"].items() if key != "description"}
        try:
            self._tokens.chat.render([QUESTION], [{**PROBE_TOOL, "function": bare}])
        except TemplateFailure:
            return [{**tool, "function": {"description": "", **tool["function"]}} for tool in tools]
        return tools

    def _history(self, place: Place) -> list[Message]:
        if place.parent is None:
            return place.inputs
        return (
            place.parent.history() + place.inputs if self._keeps_reasoning else as_stored(self._sent(place))
        )

    def _sent(self, place: Place) -> list[Message]:
        return place.sent or (place.parent.history() if place.parent else []) + place.inputs

    def _group_max_tokens(self) -> int:
        return self._tokens.group.options.max_tokens

    def _options(self, call: AgentCall, place: Place) -> TurnOptions:
        _, max_tokens, settings = self._tokens.group.options
        if call.stop:
            settings = settings | {"stop": list(dict.fromkeys([*settings.get("stop", ()), *call.stop]))}
        return TurnOptions(place.tools, min(call.max_tokens or max_tokens, max_tokens), settings)

    def _stop_sequence(self, record: TurnRecord, call: AgentCall) -> str | None:
        chat, ids = self._tokens.chat, record.generation_ids
        if not call.stop or record.finish_reason != "stop" or int(ids[-1]) in chat.stop_ids:
            return None
        text = chat.tokenizer.decode(ids)
        return min((stop for stop in call.stop if stop in text), key=text.find, default=None)

    def _show_malformed_calls(self, turn: Turn) -> None:
        """They become text, which every client can take and send back. Many crash on a call without JSON."""
        if not (malformed := [call for call in turn.calls if call.problem]):
            return
        message = turn.record.messages[0]
        written = (f"{call.name} {call.arguments}".strip() for call in malformed)
        message["content"] = "\n".join(filter(None, [message["content"], *written]))
        del message["tool_calls"]
        if calls := [as_chat_call(call) for call in turn.calls if not call.problem]:
            message["tool_calls"] = calls
        for call in malformed:
            turn.record.tool_calls.append(
                ToolCallRecord(
                    tool_call_id=call.call_id,
                    name=call.name,
                    arguments=call.arguments,
                    result="",
                    failed=True,
                    duration_s=0.0,
                    failure="bad_call",
                )
            )
            self._emit(
                ToolCalled(UNKNOWN_TOOL, "bad_call", 0.0, self._tokens.group.spec.group_id, None, True)
            )
