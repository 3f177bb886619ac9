"""Gets a teacher's logprob of each sampled token, for on-policy distillation.

A completion gets them on all its turns, or else on none and an `error`. No ids are sent to a server before
its tokenizer has been compared with the policy's, and it is compared again after an outage.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence

import msgspec
import numpy as np

from rollout_metrics.events import MAX_ERROR_CHARS, Emit, TeacherCalled
from rollout_schemas.records import Float32Array, Int32Array, RolloutCompletion
from rollout_worker.backends.exchange import BackendError, decode_reply
from rollout_worker.backends.given_ids import score_ids
from rollout_worker.backends.sequences import TokenSequence, sequences_of
from rollout_worker.backends.transport import Transport
from rollout_worker.backoff import Backoff
from rollout_worker.chat.format import ChatFormat
from rollout_worker.chat.probe_text import probe_text
from rollout_worker.clock import RunningTimeout
from rollout_worker.config import Config
from rollout_worker.errors import SetupError
from rollout_worker.logs import RareWarnings, Redactor

logger = logging.getLogger(__name__)

_RETRY_BACKOFF = Backoff(first_s=0.1, longest_s=5)
_RETRIES_OF_AN_ERROR = 2
_FIRST_CHECK_S = 20


class _Tokenized(msgspec.Struct):
    tokens: list[int]
    max_model_len: int | None = None


_TOKENIZED = msgspec.json.Decoder(_Tokenized)


class _Retries:
    """Which failures of one call are tried again, and when. A server that is away has until the `limit`."""

    def __init__(self, limit: RunningTimeout) -> None:
        self._limit, self._delays_s = limit, _RETRY_BACKOFF.delays_s()
        self._errors_left = _RETRIES_OF_AN_ERROR
        self.waiting_out: BackendError | None = None  # None during an attempt

    async def wait_after(self, error: BackendError) -> None:
        """Raises `error` if it is final, and `TimeoutError` if the wait would outlast the limit."""
        if not _is_away(error):
            if error.kind != "server_error" or not self._errors_left:
                raise error
            self._errors_left -= 1
        self.waiting_out = error
        delay_s = max(next(self._delays_s), error.retry_after_s)
        if delay_s >= self._limit.left_s:
            raise TimeoutError
        await asyncio.sleep(delay_s)
        self.waiting_out = None


class Teacher:
    """One teacher's server, with a bound on the calls that it gets at once."""

    def __init__(self, name: str, config: Config, chat: ChatFormat, emit: Emit) -> None:
        self.name, self._config = name, config.teachers[name]
        self._max_context: int | None = None
        self._chat, self._emit, self._redact = chat, emit, Redactor(config.secrets)
        self._transport = Transport(self._config.server, self._config.timeout_s, self._redact)
        self._calls = asyncio.Semaphore(self._config.max_concurrency)
        self._is_checked = False
        self._warnings = RareWarnings(logger)

    async def aclose(self) -> None:
        await self._transport.close()

    async def check(self) -> None:
        """Raises `BackendError` unless the server has the policy's tokenizer, and scores given ids."""
        text = probe_text(self._chat)
        ours = self._chat.tokenizer.encode(text)
        if self._config.check_tokenizer:
            theirs = await self._tokenize(text)
            self._max_context = theirs.max_model_len
            if theirs.tokens != ours.tolist():
                raise BackendError(
                    "protocol",
                    f"its tokenizer differs from {self._chat.tokenizer.name}, so the policy's ids mean other "
                    "text to it; choose a teacher with the same tokenizer",
                )
        await score_ids(self._transport, self._config.kind, ours[:8], self._config.model)
        self._is_checked = True

    def context_warning(self, policy_context: int | None) -> str | None:
        """After a `check`. vLLM wants room for one more token than it scores."""
        if not (self._max_context and policy_context) or self._max_context > policy_context:
            return None
        return (
            f"its context is {self._max_context} tokens, and a sample can have {policy_context}. Samples "
            f"that do not fit are not trained on; set model.max_context = {self._max_context - 1}"
        )

    async def teach(self, completions: Sequence[RolloutCompletion]) -> dict[str, float]:
        """Set each completion's `teacher_logprobs`, or its `error`. Return the group's figures."""
        started_at = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for completion in completions:
                tasks.create_task(self._teach_one(completion))
        figures = {"teacher_time_ms": 1000 * (time.perf_counter() - started_at)}
        gaps = [
            turn.generation_logprobs - turn.teacher_logprobs
            for completion in completions
            for turn in completion.turns
            if turn.teacher_logprobs is not None and len(turn.teacher_logprobs)
        ]
        return figures | {"teacher_kl": float(np.concatenate(gaps).mean())} if gaps else figures

    async def _teach_one(self, completion: RolloutCompletion) -> None:
        """An agent's samples go one after another, so that a failure spares the rest."""
        taught = []
        try:
            async with self._calls:
                for sequence in sequences_of(completion.turns):
                    logprobs = await self._logprobs(sequence)
                    taught += [(turn, logprobs[place].copy()) for turn, place in sequence.places]
        except BackendError as error:
            completion.error = self._redact(f"teacher {self.name}: {error}")
            return
        for turn, logprobs in taught:
            turn.teacher_logprobs = logprobs

    async def _logprobs(self, sequence: TokenSequence) -> Float32Array:
        if not sequence.sampled_tokens:
            return np.empty(0, np.float32)
        timeout_s = self._config.timeout_s
        limit = RunningTimeout(timeout_s)
        retries = _Retries(limit)
        with contextlib.suppress(TimeoutError):
            async with limit:
                return await self._keep_trying(sequence.ids, retries)
        if (error := retries.waiting_out) is None:  # the limit ended a call
            self._note_failure(error := BackendError("timeout", "no answer"))
        raise BackendError(error.kind, f"{error} (gave up within {timeout_s:g} s)")

    async def _keep_trying(self, ids: Int32Array, retries: _Retries) -> Float32Array:
        while True:
            try:
                return await self._attempt(ids)
            except BackendError as error:
                self._note_failure(error)
                await retries.wait_after(error)

    async def _attempt(self, ids: Int32Array) -> Float32Array:
        if not self._is_checked:
            await self.check()
        scored = await score_ids(self._transport, self._config.kind, ids, self._config.model)
        self._emit(TeacherCalled(self.name, "ok", len(ids)))
        return scored.logprobs

    def _note_failure(self, error: BackendError) -> None:
        self._emit(TeacherCalled(self.name, error.kind, 0, self._redact(str(error))[:MAX_ERROR_CHARS]))
        if _is_away(error):
            self._is_checked &= error.asks_for_wait  # it may come back with another model
            self._warnings.warn("away", "teacher %s does not answer (%s)", self.name, error)

    async def _tokenize(self, text: str) -> _Tokenized:
        body = {"model": self._config.model, "prompt": text, "add_special_tokens": False}
        try:
            return decode_reply(
                _TOKENIZED, await self._transport.post("/tokenize", msgspec.json.encode(body))
            )
        except BackendError as error:
            if error.lacks_model or error.status not in (404, 405):
                raise
            raise BackendError(
                "protocol",
                "it has no /tokenize, so its tokenizer cannot be compared with the policy's; check its url, "
                f"or if the two are the same, set teachers.{self.name}.check_tokenizer = false",
            ) from None


def _is_away(error: BackendError) -> bool:
    """Whether the server is down, paused or overloaded. 502 and 504 are a proxy's words for that."""
    return (
        error.asks_for_wait
        or error.kind in ("connection", "timeout", "aborted")
        or error.status in (502, 504)
    )


async def _first_check(teacher: Teacher, policy_context: int | None) -> str | None:
    """Raises `SetupError` if the teacher can never serve. Returns a warning if it may not always."""
    try:
        await asyncio.wait_for(teacher.check(), _FIRST_CHECK_S)
    except TimeoutError:
        return f"it does not answer within {_FIRST_CHECK_S} s; its groups wait for it"
    except BackendError as error:
        if _is_away(error) or error.kind == "server_error":
            return f"it does not answer ({error}); its groups wait for it"
        raise SetupError(f"teachers.{teacher.name}: {error}") from None
    return teacher.context_warning(policy_context)


@contextlib.asynccontextmanager
async def open_teachers(
    config: Config, chat: ChatFormat | None, policy_context: int | None, emit: Emit
) -> AsyncIterator[dict[str, Teacher]]:
    async with contextlib.AsyncExitStack() as stack:
        teachers = {}
        for name in config.teachers:
            assert chat  # the config refuses a teacher with servers that give no ids
            teachers[name] = Teacher(name, config, chat, emit)
            stack.push_async_callback(teachers[name].aclose)
            if warning := await _first_check(teachers[name], policy_context):
                logger.warning("teachers.%s: %s", name, warning)
        yield teachers
