"""Tells a retry from a call for a second sample, and gives each connection its turn."""

import asyncio
from collections.abc import Callable

from rollout_worker.rollout.session.calls import AgentCall, AgentReply, AgentToolCall, Refusal
from rollout_worker.rollout.session.tree import Node


class Answer:
    """The outcome of one call, once it is known. The call's retries share it."""

    __slots__ = ("body_digest", "connections", "ended", "idempotency_key", "number", "outcome")

    def __init__(self, number: int, body_digest: bytes, idempotency_key: str | None) -> None:
        self.number, self.body_digest, self.idempotency_key = number, body_digest, idempotency_key
        self.connections = 0
        self.outcome: Node | Refusal | None = None
        self.ended = asyncio.Event()

    @property
    def is_delivered(self) -> bool:
        return isinstance(self.outcome, Node) and self.outcome.is_delivered

    def end(self, outcome: Node | Refusal) -> None:
        self.outcome = outcome
        self.ended.set()


class Answers:
    """The calls of one session that have a turn or are getting one."""

    def __init__(self) -> None:
        self.count = 0
        self._by_body: dict[bytes, list[Answer]] = {}

    def add(self, answer: Answer) -> None:
        self._by_body.setdefault(answer.body_digest, []).append(answer)
        self.count += 1

    def refuse(self, answer: Answer, refusal: Refusal) -> None:
        self._by_body[answer.body_digest].remove(answer)
        self.count -= 1
        answer.end(refusal)

    def unanswered(self) -> list[Answer]:
        return [answer for answers in self._by_body.values() for answer in answers if answer.outcome is None]

    def close(self, refusal: Refusal) -> None:
        for answer in self.unanswered():
            answer.end(refusal)

    def retried_by(self, call: AgentCall) -> Answer | None:
        if not (equal := self._by_body.get(call.body_digest)):
            return None
        undelivered = [answer for answer in equal if not answer.is_delivered]
        key = call.idempotency_key
        candidates = [answer for answer in equal if key and answer.idempotency_key == key]
        candidates += [answer for answer in undelivered if not answer.connections]
        if call.retry_count > 0:
            candidates += [*undelivered, equal[-1]]
        return next(iter(candidates), None)


class Connection:
    """A `PendingReply`: one connection's wait for an answer."""

    __slots__ = ("_answer", "_deliver", "_on_close")

    def __init__(
        self, answer: Answer, deliver: Callable[[Node], None], on_close: Callable[[Answer], None]
    ) -> None:
        self._answer, self._deliver, self._on_close = answer, deliver, on_close

    def __enter__(self) -> "Connection":
        self._answer.connections += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._answer.connections -= 1
        self._on_close(self._answer)

    async def reply(self) -> AgentReply:
        await self._answer.ended.wait()
        if isinstance(outcome := self._answer.outcome, Refusal):
            raise Refusal(outcome.kind, outcome.message)
        assert outcome
        record, message = outcome.turn.record, outcome.reply
        calls = [
            AgentToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in message.get("tool_calls", ())
        ]
        return AgentReply(
            id=outcome.turn.id,
            created_at=record.started_at or 0.0,
            content=message["content"],
            reasoning=message.get("reasoning_content"),
            tool_calls=calls,
            finish_reason="length" if record.finish_reason != "stop" else "tool_calls" if calls else "stop",
            stop_sequence=outcome.turn.stop_sequence,
            prompt_tokens=record.prompt_tokens or 0,
            cached_tokens=record.cached_tokens or 0,
            completion_tokens=len(record.generation_ids),
        )

    def delivered(self) -> None:
        if isinstance(self._answer.outcome, Node):
            self._deliver(self._answer.outcome)
