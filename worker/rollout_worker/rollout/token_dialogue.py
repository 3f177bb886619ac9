"""The turn loop's conversation in token ids, for servers that take ids and return ids.

Ids enter the record with the turn that was sampled after them, so it holds none that no server saw.
"""

import asyncio
import functools

from rollout_schemas.records import Int32Array, Message, TurnRecord
from rollout_worker.backends.exchange import BackendError
from rollout_worker.chat.begun_reply import Lead
from rollout_worker.chat.template import TemplateFailure
from rollout_worker.images import hashes_in
from rollout_worker.rollout.dialogue import Dialogue
from rollout_worker.rollout.session.prompt import Prompt
from rollout_worker.rollout.session.recording import Turn
from rollout_worker.rollout.session.tokens import TokenSession


class FirstPrompts:
    """Encodes a group's prompt once, however many rollouts start from it. With a `problem`, none can."""

    def __init__(self, problem: str | None = None) -> None:
        self._problem = problem
        self._lock = asyncio.Lock()
        self._last: tuple[list[Message], Int32Array | BackendError | TemplateFailure] | None = None

    async def ids_of(self, prompt: list[Message], session: TokenSession) -> Int32Array:
        if self._problem:
            raise TemplateFailure(self._problem)
        async with self._lock:
            if self._last is None or self._last[0] != prompt:
                self._last = prompt, await self._render(prompt, session)
            if isinstance(outcome := self._last[1], Exception):
                raise outcome.with_traceback(None)
            return outcome

    async def _render(
        self, prompt: list[Message], session: TokenSession
    ) -> Int32Array | BackendError | TemplateFailure:
        """A failure that is the prompt's own is returned, so that it is shared too."""
        chat, spec, tools = session.chat, session.group.spec, session.group.options.tools
        render = functools.partial(chat.render, prompt, tools, continues=spec.continue_final_message)
        if chat.raw_prompts and len(prompt) == 1 and not tools:
            text = spec.prompt[0]["content"]  # the rest is the environment's
            render = functools.partial(chat.render_raw, text, prompt[0]["content"][len(text) :])
        try:
            return await session.encoded(render, [prompt, tools])
        except TemplateFailure as failure:
            return TemplateFailure(str(failure))  # a new one, which holds no frames with rendered text
        except BackendError as error:
            if error.kind != "context_limit":
                raise
            return BackendError(error.kind, error.problem)


class TokenDialogue(Dialogue):
    """A `Dialogue` whose prompt the worker renders."""

    _ids: Prompt  # from `open` on
    _new_ids: Int32Array  # those before the next turn, not yet recorded

    def __init__(self, session: TokenSession, first_prompts: FirstPrompts) -> None:
        super().__init__(session)
        self._tokens, self._first_prompts = session, first_prompts
        self._starts_sample = True
        self._replies: list[Message] = []  # not yet encoded
        self._lead: Lead | None = None  # for a first turn that continues the prompt's last message

    async def open(self, prompt: list[Message]) -> None:
        self.prompt = prompt
        await self._wait_if_long([prompt, self._options.tools])
        ids = await self._first_prompts.ids_of(prompt, self._tokens)
        self._start_sample(Prompt(ids, hashes_in(prompt)), ids)
        if self._group.spec.continue_final_message:
            self._lead = self._tokens.chat.lead_of(prompt[-1])
            self._ids.has_reasoning = bool(prompt[-1].get("reasoning_content"))

    async def generate(self) -> Turn:
        if self._replies:
            await self._encode_replies()
        lead, self._lead = self._lead, None
        return await self._tokens.generate(self._ids, self._options, self._link, lead)

    def answer(self, replies: list[Message]) -> None:
        self.turns[-1].messages.extend(replies)
        self._replies = replies

    async def _encode_replies(self) -> None:
        replies, self._replies, tools = self._replies, [], self._options.tools
        suffix = await self._tokens.extend(self._ids, self.prompt, self.turns[-1], replies, tools)
        if suffix is None:
            self._start_sample(*await self._tokens.render(self.conversation(), tools))
        else:
            self._new_ids, self._starts_sample = suffix, False

    def _start_sample(self, prompt: Prompt, ids: Int32Array) -> None:
        self._ids, self._new_ids, self._starts_sample = prompt, ids, True

    def _link(self, record: TurnRecord) -> None:
        new_ids = self._ids.as_seen(self._new_ids)
        if not self._starts_sample:
            self.turns[-1].tool_response_ids = new_ids
        self._keep(record, new_ids if self._starts_sample else None)
