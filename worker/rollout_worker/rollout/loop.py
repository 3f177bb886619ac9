"""The turn loop. Whatever goes wrong in a rollout is caught here and kept as data."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

from rollout_metrics.events import MAX_ERROR_CHARS, ToolCalled
from rollout_schemas.records import UNKNOWN_TOOL, Message, StopReason, TurnRecord
from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.exchange import BackendError
from rollout_worker.chat.template import TemplateFailure
from rollout_worker.clock import RunningTimeout
from rollout_worker.failures import CallError, Failure
from rollout_worker.images import Parts, flattened, parts_of
from rollout_worker.rollout.base import BaseRollout, RolloutServices
from rollout_worker.rollout.dialogue import Dialogue
from rollout_worker.rollout.session.recording import Turn
from rollout_worker.timing import Span
from rollout_worker.tools.functions import Tool, call_tool, cut_to_fit
from rollout_worker.tools.protocol import Episode

T = TypeVar("T")

# How long a rollout that was broken off waits for its environment to close. The closing goes on regardless.
_HURRIED_CLOSE_S = 2.0
# An environment's reward that fails in any other way is only a reward error.
_MACHINERY_FAILURES = ("unavailable", "timeout", "still_running")


class Rollout(BaseRollout):
    """One conversation of the model with its tools and environment, from the prompt to a stop reason.

    `completion` is whole at every moment, so what was recorded before a cancellation is kept.
    """

    def __init__(
        self,
        spec: GroupSpec,
        dialogue: Dialogue,
        tools: Mapping[str, Tool],
        episode: Episode | None,
        services: RolloutServices,
    ) -> None:
        super().__init__(spec, dialogue.turns, dialogue.clock, services)
        self._dialogue, self._episode = dialogue, episode
        self._tools = {**tools, **episode.tools} if episode else tools

    async def _converse(self) -> StopReason:
        await self._dialogue.open(await self._first_prompt())
        for turns_left in reversed(range(self.spec.max_turns)):
            turn = await self._dialogue.generate()
            if turn.cut_by:
                replies = []
            elif turn.calls:
                replies = await self._call_tools(turn) if turns_left else []
            else:
                replies = await self._ask_environment(turn.record)
            if self._episode and self._episode.score_turn:
                await self._watched(self._episode.score_turn())
            if turn.cut_by or not (turn.calls or replies):
                return turn.cut_by or "completed"
            if turns_left:
                self._dialogue.answer(replies)
        return "max_turns"

    async def run(self) -> None:
        """Fill in `completion`. Only cancellation is raised."""
        try:
            with self._running():
                await self._play_within_deadline()
        finally:
            await self._close_environment()

    async def _play_within_deadline(self) -> None:
        try:
            async with RunningTimeout(self._services.deadline_s, self._services.unavailable_s):
                stop_reason = await self._converse_within_context()
                if self._episode and self._dialogue.turns:
                    await self._score_episode(self._episode, stop_reason)
                self._stop(stop_reason)
        except TimeoutError:
            problems = self._services.server_problems()
            deadline = f"not finished within rollout.deadline_s = {self._services.deadline_s:g}"
            self._stop("timeout", f"{deadline} ({problems})" if problems else deadline)
        except BackendError as error:
            self._stop("timeout" if error.kind == "timeout" else "error", str(error))
        except (CallError, TemplateFailure) as error:
            self._stop("error", str(error))

    async def _converse_within_context(self) -> StopReason:
        try:
            return await self._converse()
        except BackendError as error:
            if not error.by_model:
                raise
            if not self._dialogue.turns:
                self.completion.error = str(error)  # there is nothing to score
            return "context_limit"

    async def _first_prompt(self) -> list[Message]:
        """As in TRL, an environment's first observation is added to the end of the prompt's last message.

        A reply that the model is to continue does not count as that message.
        """
        prompt = self.spec.prompt
        if self._episode and (observation := await self._watched(self._episode.open(prompt, self.spec.data))):
            prompt, last = list(prompt), -2 if self.spec.continue_final_message else -1
            prompt[last] = prompt[last] | self._content(observation, parts_of(prompt[last], self.spec.images))
            self.completion.prompt = prompt
        return prompt

    async def _call_tools(self, turn: Turn) -> list[Message]:
        """Raises `CallError` at the first failure that is not the model's: it must not learn from one."""
        replies, room_chars = [], self._services.max_turn_output_chars
        for call in turn.calls:
            tool = self._tools.get(call.name)
            name = call.name if tool else UNKNOWN_TOOL
            label = (tool and tool.metrics_label) or name
            with Span(self.clock, "tools", label) as span:
                record, parts, failure = await call_tool(
                    self._tools, call.call_id, call.name, call.arguments, call.problem
                )
            record.started_at = self.clock.started_at + span.start_s
            redact = self._services.redact
            reply = self._content(
                [it if isinstance(it, bytes) else redact(it) for it in parts or [record.result]]
            )
            record.result = reply["content"]
            error = record.result[:MAX_ERROR_CHARS] if record.failure in ("error", "timeout") else None
            if len(record.result) > room_chars:
                cut_to_fit(record, room_chars)
                for image in reply.get("images", ()) if record.result != reply["content"] else ():
                    image["at"] = image["at"] if image["at"] <= room_chars else len(record.result)
            room_chars -= len(record.result)
            turn.record.tool_calls.append(record)
            turn.record.tool_execution_duration_s += record.duration_s
            outcome, by_model = record.failure or "ok", bool(failure and failure.by_model)
            self._services.emit(
                ToolCalled(label, outcome, record.duration_s, self.spec.group_id, error, by_model)
            )
            if failure and not failure.by_model:
                failure = failure.prefixed(f"tool {name}")
                self._report(label, failure)
                raise CallError(failure.message, failure.kind)
            replies.append(
                {
                    "role": "tool",
                    "name": name,
                    "tool_call_id": call.call_id,
                    **reply,
                    "content": record.result,
                }
            )
        return replies

    async def _ask_environment(self, record: TurnRecord) -> list[Message]:
        if self._episode is None:
            return []
        start_s = self.clock.elapsed_s()
        text = await self._watched(self._episode.user_message(self._dialogue.conversation))
        record.tool_execution_duration_s += self.clock.elapsed_s() - start_s
        return [] if text is None else [{"role": "user", **self._content(text)}]

    def _content(self, said: str | Parts, before: Sequence[str | bytes] = ()) -> Message:
        """A message's `content` and `images`. Their files go to the group's."""
        try:
            return flattened([*before, *([said] if isinstance(said, str) else said)], self.spec.images)
        except ValueError as error:
            raise CallError(str(error), "bad_result") from None

    async def _score_episode(self, episode: Episode, stop_reason: StopReason) -> None:
        with self._in_environment():
            self.own_score = score = await episode.score(self.completion, stop_reason)
        if isinstance(score, Failure) and score.kind in _MACHINERY_FAILURES:
            self._report(str(self.spec.environment), score)

    def _in_environment(self) -> Span:
        return Span(self.clock, "environment", str(self.spec.environment))

    async def _watched(self, environment_call: Awaitable[T]) -> T:
        try:
            with self._in_environment():
                return await environment_call
        except CallError as error:
            self._report(str(self.spec.environment), error.failure)
            raise

    async def _close_environment(self) -> None:
        if self._episode:
            is_hurried = self.completion.stop_reason in ("cancelled", "timeout", "error")
            closing = self._services.detach(self._episode.close())
            with self._in_environment():
                await asyncio.wait([closing], timeout=_HURRIED_CLOSE_S if is_hurried else None)
