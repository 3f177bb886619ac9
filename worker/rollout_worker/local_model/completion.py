"""One request's tokens so far, and the rules that end it."""

import contextlib
from concurrent.futures import Future, InvalidStateError

from rollout_worker.local_model.model import Model
from rollout_worker.local_model.protocol import CompletionRequest
from rollout_worker.local_model.sampling import Logits, Sampler


class Completion:
    """The engine's thread writes to it until `outcome` is done. Cancelling `outcome` stops it."""

    def __init__(self, request: CompletionRequest, model: Model) -> None:
        self.prompt = request.prompt
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        # The finish reason.
        self.outcome: Future[str] = Future()
        self._sampler = Sampler(request)
        self._tokenizer = model.tokenizer
        self._stop_strings = request.stop_strings
        self._stop_ids = {*(request.stop_token_ids or ()), *(() if request.ignore_eos else model.eos_ids)}
        room = model.max_context - len(request.prompt)
        self._max_tokens = min(request.max_tokens or room, room)

    def extend(self, logits: Logits) -> None:
        token, logprob = self._sampler.sample(logits)
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token in self._stop_ids or self._has_stop_string():
            self._finish("stop")
        elif len(self.token_ids) == self._max_tokens:
            self._finish("length")

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):  # it may be cancelled at any moment
            self.outcome.set_exception(error)

    def text(self) -> str:
        """As in vLLM, what stopped the completion stays in its ids, but is not in its text."""
        text = self._decoded()
        return text[: min((text.index(stop) for stop in self._stop_strings if stop in text), default=None)]

    def _finish(self, reason: str) -> None:
        with contextlib.suppress(InvalidStateError):
            self.outcome.set_result(reason)

    def _has_stop_string(self) -> bool:
        if not self._stop_strings:
            return False
        text = self._decoded()
        return any(stop in text for stop in self._stop_strings)

    def _decoded(self) -> str:
        ids = self.token_ids[:-1] if self.token_ids[-1] in self._stop_ids else self.token_ids
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))
