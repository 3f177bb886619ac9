"""A session in token ids, for servers that take ids and return ids: messages in, one recorded turn out.

A prompt only grows: sampled ids are appended as they came, and only the text of later messages is encoded.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from rollout_schemas.records import Int32Array, Message, PolicySpan, TurnRecord
from rollout_worker.backends import sglang, vllm, vllm_images
from rollout_worker.backends.exchange import BackendError, Exchange, Generation, Target, TokenRequest
from rollout_worker.backends.policy import add_span
from rollout_worker.backends.turn_calls import TurnCalls
from rollout_worker.chat.begun_reply import Lead
from rollout_worker.chat.format import ChatFormat, NoRoom
from rollout_worker.chat.rendering import Rendering
from rollout_worker.chat.sizes import is_longer
from rollout_worker.chat.template import ToolSchema
from rollout_worker.images import hashes_in
from rollout_worker.rollout.context_size import CEILING_TOKENS, LONG_TEXT_CHARS, too_long
from rollout_worker.rollout.session.prompt import Prompt, Written
from rollout_worker.rollout.session.recording import GroupContext, Session, Turn, TurnOptions
from rollout_worker.timing import RolloutClock

T = TypeVar("T")

_PROTOCOLS = {"vllm": vllm.exchange, "sglang": sglang.exchange}
# Keeps a server that aborts everything at once from being asked in a tight loop.
_EMPTY_ABORT_PAUSE_S = 0.05
_SAMPLED_PLACEHOLDER = (
    "the model sampled an image's placeholder, which a server or a trainer would take for an image. If that "
    "is frequent, forbid the token with sampling.extra.logit_bias"
)


class TokenSession(Session):
    """A `Session` whose prompts the worker renders. A turn that the server aborts goes on from its ids.

    Its methods may run at the same time, each on a `Prompt` of its own. They raise `BackendError`.
    """

    def __init__(self, group: GroupContext, index: int, clock: RolloutClock, chat: ChatFormat) -> None:
        super().__init__(group, index, clock)
        self.chat = chat
        self._learned_context: int | None = None
        self._last_rendering: Rendering | None = None
        self._last_written = Written()

    async def encoded(self, encode: Callable[[int | None], T], source: Any, used_tokens: int = 0) -> T:
        """Run `encode` with the room that is left. If `source` is long, it runs on a thread."""
        context = self._learned_context
        try:
            if not is_longer(source, LONG_TEXT_CHARS):
                return encode(None)
            context = context or await self.server_context()
            return await asyncio.to_thread(encode, (context or CEILING_TOKENS) - used_tokens)
        except NoRoom:
            raise too_long(context) from None

    async def render(self, history: list[Message], tools: list[ToolSchema]) -> tuple[Prompt, Int32Array]:
        """The prompt and the ids of a whole conversation, for a turn that starts a sample."""
        ids, json = await self.encoded(functools.partial(self._render, history, tools), [history, tools])
        return Prompt(ids, hashes_in(history) if self.chat.placeholders else (), json), ids

    def _render(self, history: list[Message], tools: list[ToolSchema], room_tokens: int | None) -> Written:
        if self._last_rendering is None or self.chat.raw_prompts:
            self._last_rendering = Rendering()  # most sessions render once, so nothing is kept of the first
            return Written().changed_to(self.chat.render(history, tools, room_tokens, is_history=True))
        rendering = self.chat.render_again(self._last_rendering, history, tools, room_tokens)
        written = self._last_written.changed_to(rendering.encoding.ids)
        if room_tokens is None or len(written.ids) <= room_tokens:  # or it could grow unchecked
            self._last_rendering, self._last_written = rendering, written
        return written

    async def extend(
        self,
        prompt: Prompt,
        opening: list[Message],
        last_turn: TurnRecord,
        replies: list[Message],
        tools: list[ToolSchema],
    ) -> Int32Array | None:
        """Add the replies to a prompt that ends in `last_turn`, and return their ids.

        None means that the template rewrites history here. `opening` is the conversation's first messages.
        """
        last_id = int(last_turn.generation_ids[-1])
        encode = functools.partial(self.chat.suffix, opening, replies, tools, last_id, prompt.has_reasoning)
        # After another stop token, history may be rendered again, and be shorter than the ids so far.
        used_tokens = prompt.size if self.chat.closes_turn(last_id, replies) else 0
        if (suffix := await self.encoded(encode, replies, used_tokens)) is not None:
            prompt.add_suffix(suffix, hashes_in(replies))
        return suffix

    async def generate(
        self,
        prompt: Prompt,
        options: TurnOptions,
        keep: Callable[[TurnRecord], None],
        lead: Lead | None = None,
    ) -> Turn:
        """Sample a turn onto the prompt. `keep` gets its record, also if it is broken off after an abort."""
        calls, budget = TurnCalls(self.clock), options.max_tokens
        parts: list[Generation] = []

        def finish() -> Turn:
            generation = parts[0] if len(parts) == 1 else _joined(parts)
            reply = self.read(self.chat, generation, prompt.tail, options, lead)
            prompt.has_reasoning |= bool(reply.reasoning)
            turn = self.record(reply, generation, options, calls)
            if prompt.expanded:
                turn.record.images = prompt.expanded.spans
            keep(turn.record)
            return turn

        try:
            while not parts or parts[-1].finish_reason == "abort":
                parts.append(await self._generate_part(prompt, budget, options.settings, calls))
                budget -= parts[-1].tokens
                if self.chat.placeholders and self.chat.placeholders.are_in(parts[-1].ids):
                    raise BackendError("protocol", _SAMPLED_PLACEHOLDER)
        except BaseException as error:
            if budget < options.max_tokens:
                if isinstance(error, BackendError) and error.kind == "context_limit":
                    parts[-1].finish_reason = "length"
                finish()
            raise
        if budget == options.max_tokens:
            raise BackendError("context_limit", "the server had no room for a single token")
        return finish()

    async def _generate_part(
        self, prompt: Prompt, budget: int, settings: dict[str, Any], calls: TurnCalls
    ) -> Generation:
        part = await self._call(prompt, budget, settings, calls)
        if prompt.expanded and part.prompt_ids is not None:
            prompt.expanded.confirm(part.prompt_ids, part.image_places)
            prompt.size = len(part.prompt_ids)
        prompt.add(part.ids)
        if part.finish_reason == "abort":
            if not part.tokens:
                with calls.waiting():
                    await asyncio.sleep(_EMPTY_ABORT_PAUSE_S)
            elif int(part.ids[-1]) in settings.get("stop_token_ids", ()):
                part.finish_reason = "stop"
            elif part.tokens >= budget:
                part.finish_reason = "length"
        return part

    async def _call(
        self, prompt: Prompt, budget: int, settings: dict[str, Any], calls: TurnCalls
    ) -> Generation:
        size, max_tokens = prompt.size, budget

        def prepare(target: Target) -> Exchange:
            nonlocal max_tokens
            context = target.max_context if self._learned_context is None else self._learned_context
            max_tokens = budget if context is None else min(budget, context - size)
            if max_tokens <= 0 or (context is None and size > CEILING_TOKENS):
                raise too_long(context, size)
            request = TokenRequest(prompt.as_json(), size, max_tokens, next(self.seeds), settings)
            if prompt.expanded:
                target = msgspec.structs.replace(target, max_context=context)
                return vllm_images.exchange(request, target, prompt.expanded, self.group.spec.images)
            return _PROTOCOLS[target.kind](request, target)

        while True:
            try:
                return await self.group.route.call(prepare, calls)
            except BackendError as error:
                if not error.excess_tokens:
                    raise
                self._learned_context = size + max_tokens - error.excess_tokens


def _joined(parts: list[Generation]) -> Generation:
    spans: list[PolicySpan] = []
    offset = 0
    for part in parts:
        for span in part.policy_spans:
            add_span(spans, offset + span.start, offset + span.end, span.version)
        offset += part.tokens
    first = next(part for part in parts if part.tokens)  # the last to be sent the turn's prompt alone
    return Generation(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.logprobs for part in parts]),
        parts[-1].finish_reason,
        offset,
        policy_spans=spans,
        prompt_tokens=first.prompt_tokens,
        cached_tokens=first.cached_tokens,
    )
