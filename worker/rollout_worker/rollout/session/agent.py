"""An agent's session: one attempt at one rollout, as the gateway's calls see it.

- A turn is sampled in a task of the session, so it outlives its connection, and a retry finds it.
- With a journal, no reply and no refusal that decides the rollout goes out before it is stored.
- Each sampled token ends in the completion's `turns` or in its `discarded_turns`.
"""

import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Iterable

from rollout_metrics.events import Emit
from rollout_schemas import to_json, to_msgpack
from rollout_schemas.records import RolloutCompletion, StopReason, TurnRecord
from rollout_worker.backends.exchange import BackendError
from rollout_worker.background import BackgroundTasks
from rollout_worker.chat.template import TemplateFailure
from rollout_worker.failures import describe
from rollout_worker.images import IMAGES_ARE_OFF, add_images, hashes_in
from rollout_worker.rollout.session.agent_turns import AgentTurns
from rollout_worker.rollout.session.calls import AgentCall, Refusal
from rollout_worker.rollout.session.chains import lay_out
from rollout_worker.rollout.session.deliveries import Deliveries
from rollout_worker.rollout.session.journal import (
    Delivered,
    Entry,
    GaveUp,
    Journal,
    Missed,
    Refused,
    Sampled,
    read_entry,
)
from rollout_worker.rollout.session.prompt import Prompt
from rollout_worker.rollout.session.retries import Answer, Answers, Connection
from rollout_worker.rollout.session.tokens import TokenSession
from rollout_worker.rollout.session.tree import Node, Place, Tree
from rollout_worker.shared_prompts import whole_size
from rollout_worker.timing import Span

logger = logging.getLogger(__name__)

# The most that a session may hold, in messages, ids and logprobs.
MAX_SESSION_BYTES = 2**28
# Calls that overflow use up no turn. A session may make this many of them beyond `max_turns`.
MAX_REFUSED_CALLS = 100
# An id, as a number and in the JSON that is sent.
_BYTES_PER_TOKEN = 12
_MAX_PROBLEM_CHARS = 500
_PAUSE_CHECK_S = 5.0
_CLOSED = "the rollout has ended"
# The cause can name a server, so it goes only to the record.
_FAILED = "a call to the model failed for good, and the rollout is left unscored; its record says why"
_GAVE_UP = (
    "the agent gave up on its last call while that waited for a model server, as in a pause or an outage; "
    "give its client a longer timeout"
)


class AgentSession:
    """A `CallHandler`. If a call has failed for good, `failure` says why, and the rollout is unscored."""

    def __init__(
        self,
        tokens: TokenSession,
        emit: Emit,
        keeps_reasoning: bool,
        why_no_tools: str | None,
        journal: Journal | None,
    ) -> None:
        self.failure: str | None = None
        self.on_call: Callable[[], None] = lambda: None
        self._tokens, self._keeps_reasoning, self._journal = tokens, keeps_reasoning, journal
        self._turns = AgentTurns(tokens, emit, keeps_reasoning, why_no_tools)
        self._tree, self._answers, self._tasks = Tree(), Answers(), BackgroundTasks()
        self._deliveries, self._pause_checks = Deliveries(), BackgroundTasks()
        self._unfinished: dict[int, TurnRecord] = {}  # sampled and not in the tree, by their calls' numbers
        self._journaled_images: set[str] = set()
        self._calls = self._calls_in_flight = self._size_bytes = 0
        self._last_overflow = 0  # that call's number
        self._given_up = GaveUp(number=0, problem="")  # the latest
        self._is_used_up = self._is_open = False
        self._agents_time, self._agent_name = contextlib.ExitStack(), tokens.group.spec.agent or ""

    @property
    def met_outage(self) -> bool:
        """Whether it failed because the agent did not wait for a pause or an outage to end."""
        return self.failure == _GAVE_UP

    @property
    def limit(self) -> StopReason | None:
        """The limit at which the agent stands. It has got past an overflow if a later call was answered."""
        if self._is_used_up:
            return "max_turns"
        return "context_limit" if self._last_overflow > self._deliveries.last_call() else None

    @property
    def stop_reason(self) -> StopReason:
        """Why the rollout ended, if its agent ended well."""
        order = self._deliveries.order
        return self.limit or (order[-1].turn.cut_by if order else None) or "completed"

    def restore(self, entries: Iterable[bytes]) -> None:
        """Go on from a journal's entries, before `running`."""
        stored = [read_entry(entry) for entry in entries]
        turns = sorted((item for item in stored if isinstance(item, Sampled)), key=lambda item: item.number)
        for turn in turns:
            self._tokens.group.spec.images.update(turn.images)
            answer = Answer(turn.number, turn.body_digest, turn.idempotency_key)
            answer.end(self._add(turn, None))
            self._answers.add(answer)
            self._tokens.group.route.adopt(turn.record)
            self._tokens.tool_call_count = max(self._tokens.tool_call_count, turn.tool_call_count)
            self._calls = turn.number
        used_seeds = sum(turn.record.attempts or 0 for turn in turns)
        self._tokens.seeds = itertools.islice(self._tokens.seeds, used_seeds, None)
        self._deliveries.restore(self._tree.nodes, stored)
        for refused in (item for item in stored if isinstance(item, Refused)):
            self._note(refused)
            self._calls = max(self._calls, refused.number)
        given_up = [self._given_up, *(item for item in stored if isinstance(item, GaveUp))]
        self._given_up = max(given_up, key=lambda item: item.number)
        self._calls = max(self._calls, self._given_up.number)

    @contextlib.asynccontextmanager
    async def running(self, completion: RolloutCompletion) -> AsyncIterator[None]:
        """Take calls within the block. However it ends, the completion has the turns afterwards."""
        clock = self._tokens.clock
        if self._tree.nodes:
            clock.backdate([node.turn.record for node in self._tree.nodes.values()])
            completion.started_at = clock.started_at
        self._is_open = True
        self._agents_time.enter_context(Span(clock, "agent", self._agent_name))
        try:
            yield
            for answer in self._answers.unanswered():
                if answer.connections:  # an agent's end can be seen before its hang-up
                    self._connection_closed(answer)
            self._is_open = False
            await self._pause_checks.wait(_PAUSE_CHECK_S)
        finally:
            self._is_open = False
            self._pause_checks.cancel()
            self._agents_time.close()
            try:
                await self._tasks.close()
            finally:
                self._answers.close(Refusal("closed", _CLOSED))
                self._deliveries.settle()
                if self._given_up.number > self._deliveries.last_call():
                    self.failure = self.failure or self._given_up.problem
                undelivered = [node for node in self._tree.nodes.values() if not node.is_delivered]
                lay_out(completion, self._deliveries.order, undelivered)
                completion.discarded_turns += self._unfinished.values()
                # The completion has all that is still needed, and the tree's cycles would hold the rest.
                for node in self._tree.nodes.values():
                    node.children, node.prompt = [], None

    def call(self, call: AgentCall) -> Connection:
        self._check_open()
        if problem := self._take_images(call):
            self.turned_away(problem)
            raise Refusal("invalid", problem)
        answer = self._answers.retried_by(call)
        if answer is None:
            place = self._tree.place(call, self._keeps_reasoning)
            if used := place.parent or place.quoted:
                self._deliver(used)
                used.is_followed = True
            if self.failure:
                raise Refusal("failed", _FAILED)
            if self._is_used_up:
                raise self._used_up()
            self._calls += 1
            answer = Answer(self._calls, call.body_digest, call.idempotency_key)
            self._answers.add(answer)
            self._tasks.start(self._answer(answer, call, place, self._has_room()), "an agent's call")
        elif isinstance(answer.outcome, Node):
            self._deliveries.asked_again(answer.outcome)
        return Connection(answer, self._deliver, self._connection_closed)

    def turned_away(self, problem: str) -> None:
        # Of several in a row the first is kept, so that they cannot fill the journal.
        if self._is_open and not 0 < self._given_up.number == self._calls:
            self._calls += 1
            problem = f"the gateway refused the agent's last call: {problem[:_MAX_PROBLEM_CHARS]}"
            self._give_up(GaveUp(number=self._calls, problem=problem))

    async def count_tokens(self, call: AgentCall) -> int:
        self._check_open()
        try:
            return await self._turns.count_tokens(self._tree.place(call, self._keeps_reasoning))
        except (BackendError, TemplateFailure) as error:
            raise Refusal("invalid", str(error)) from None

    def _check_open(self) -> None:
        if not self._is_open:
            raise Refusal("closed", _CLOSED)
        self.on_call()

    def _take_images(self, call: AgentCall) -> str | None:
        """Add the call's images to the group's, or say why not."""
        if call.images and not self._tokens.chat.placeholders:
            return f"an image cannot be shown to the model: {IMAGES_ARE_OFF}"
        try:
            add_images(self._tokens.group.spec.images, call.images)
        except ValueError as error:
            return str(error)
        return None

    def _has_room(self) -> bool:
        max_turns = self._tokens.group.spec.max_turns
        return (
            self._answers.count <= max_turns
            and self._calls <= max_turns + MAX_REFUSED_CALLS
            and self._size_bytes < MAX_SESSION_BYTES
        )

    def _used_up(self) -> Refusal:
        if self._size_bytes >= MAX_SESSION_BYTES:
            return Refusal("max_turns", f"the rollout holds {MAX_SESSION_BYTES >> 20} MiB, and may not grow")
        return Refusal(
            "max_turns", f"the rollout has used up max_turns = {self._tokens.group.spec.max_turns}"
        )

    async def _answer(self, answer: Answer, call: AgentCall, place: Place, has_room: bool) -> None:
        self._calls_in_flight += 1
        self._agents_time.close()
        try:
            outcome = await self._sample(answer, call, place) if has_room else self._used_up()
            if isinstance(outcome, Node):
                answer.end(outcome)
                self._note_if_missed(answer)
                return
            refused = Refused(kind=outcome.kind, message=outcome.message, number=answer.number)
            self._note(refused)
            await self._store_or_fail(refused)
            self._answers.refuse(answer, Refusal("failed", _FAILED) if outcome.kind == "failed" else outcome)
        finally:
            self._calls_in_flight -= 1
            if self._is_open and not self._calls_in_flight:
                self._agents_time.enter_context(Span(self._tokens.clock, "agent", self._agent_name))

    async def _sample(self, answer: Answer, call: AgentCall, place: Place) -> Node | Refusal:
        def keep(record: TurnRecord) -> None:
            self._unfinished[answer.number] = record

        try:
            turn, prompt = await self._turns.sample(call, place, answer.number, keep)
            if self._journal:
                turn.is_awaited = answer.connections > 0
                new = set(hashes_in(turn.inputs)) - self._journaled_images
                turn.images = {sha256: self._tokens.group.spec.images[sha256] for sha256 in new}
                await self._journal(to_msgpack(turn))
        except BackendError as error:
            if not error.by_model:
                return Refusal("failed", str(error))
            return Refusal("context_limit", _overflow_message(error))
        except TemplateFailure as failure:
            return Refusal("invalid", str(failure))
        except Exception as error:
            logger.exception("an agent's call failed unexpectedly")
            return Refusal("failed", describe(error))
        del self._unfinished[answer.number]
        return self._add(turn, prompt)

    def _add(self, turn: Sampled, prompt: Prompt | None) -> Node:
        node = self._tree.add(turn, prompt)
        self._journaled_images.update(turn.images)
        is_branch = node.parent and len(node.parent.children) > 1
        tokens = (turn.record.prompt_tokens or 0) if is_branch else whole_size(turn.ids)
        self._size_bytes += _BYTES_PER_TOKEN * (tokens + len(turn.record.generation_ids))
        self._size_bytes += len(to_json([turn.inputs, turn.tools, turn.record.messages]))
        return node

    def _note(self, refused: Refused) -> None:
        if refused.kind == "context_limit":
            self._last_overflow = max(self._last_overflow, refused.number)
        elif refused.kind == "max_turns":
            self._is_used_up = True
        else:  # a template's failure too: it is no more the model's doing than a server's
            self.failure = self.failure or refused.message

    def _deliver(self, node: Node) -> None:
        if self._is_open and not node.is_delivered:
            self._deliveries.add(node)
            if self._journal:
                mark = Delivered(id=node.turn.id, order=len(self._deliveries.order))
                self._tasks.start(self._store_or_fail(mark), "storing a turn's delivery")

    def _connection_closed(self, answer: Answer) -> None:
        if answer.outcome is None and self._is_open:
            call = GaveUp(number=answer.number, problem=_GAVE_UP)
            if any(span.part == "server_wait" for span in self._tokens.clock.open_spans):
                self._give_up(call)
            else:
                self._pause_checks.start(self._give_up_if_paused(call), "asking whether a server is paused")
        self._note_if_missed(answer)

    async def _give_up_if_paused(self, call: GaveUp) -> None:
        if await self._tokens.group.route.is_paused():
            self._give_up(call)

    def _give_up(self, call: GaveUp) -> None:
        if call.number > self._given_up.number:
            self._given_up = call
            if self._journal:
                self._tasks.start(self._store_or_fail(call), "storing a lost call")

    def _note_if_missed(self, answer: Answer) -> None:
        if not (self._is_open and isinstance(node := answer.outcome, Node)):
            return
        if node.turn.is_awaited and not (node.is_delivered or answer.connections):
            self._tasks.start(self._store_or_fail(Missed(id=node.turn.id)), "storing a missed turn")

    async def _store_or_fail(self, entry: Entry) -> None:
        try:
            if self._journal:
                await self._journal(to_msgpack(entry))
        except Exception as error:
            self.failure = self.failure or f"the session could not be stored: {describe(error)}"


def _overflow_message(error: BackendError) -> str:
    """Clients know an overflow by OpenAI's words."""
    size = f"{error.context_tokens} tokens" if error.context_tokens else "exceeded"
    return f"This model's maximum context length is {size}: {error.problem}. Shorten the messages."
