"""Continuous batching, on a thread of its own.

Completions start in the order of arrival, as soon as a row is free. Where the model's cache can be merged
they all share one batch. Otherwise each prompt has its own, and the batches take turns.
"""

import contextlib
import logging
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from rollout_worker.local_model.batch import Batch
from rollout_worker.local_model.completion import Completion
from rollout_worker.local_model.model import Model
from rollout_worker.local_model.protocol import StatusError

logger = logging.getLogger(__name__)

MAX_ROWS = 32
_MAX_WAITING = 16384


@dataclass
class _Running:
    """Row `i` of the batch is completion `i`, without its newest token."""

    batch: Batch
    completions: list[Completion]

    def sample(self) -> None:
        for completion, logits in zip(self.completions, self.batch.logits, strict=True):
            with _failing([completion]):
                completion.extend(logits)
        rows = [row for row, completion in enumerate(self.completions) if not completion.outcome.done()]
        if 0 < len(rows) < len(self.completions):
            self.batch.keep(rows)
        self.completions = [self.completions[row] for row in rows]

    @property
    def is_live(self) -> bool:
        return not all(completion.outcome.done() for completion in self.completions)


class Engine:
    def __init__(self, model: Model) -> None:
        self._network = model.network
        self._waiting: queue.Queue[Completion] = queue.Queue(_MAX_WAITING)
        self._running: list[_Running] = []
        # A group's requests come one by one, so the newest prefill is often wanted again.
        self._prefilled: tuple[tuple[int, ...], Batch] | None = None
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @property
    def rows_in_use(self) -> int:
        return sum(len(running.completions) for running in self._running)

    def submit(self, completion: Completion) -> None:
        try:
            self._waiting.put_nowait(completion)
        except queue.Full:
            raise StatusError(503, f"{_MAX_WAITING} requests are waiting already") from None

    def _run(self) -> None:
        with torch.inference_mode():
            while True:
                self._step()

    def _step(self) -> None:
        for prompt, completions in self._admit().items():
            with _failing(completions):
                self._start(prompt, completions)
        for running in self._running:
            with _failing(running.completions):
                running.batch.advance([completion.token_ids[-1] for completion in running.completions])
                running.sample()
        self._running = [running for running in self._running if running.is_live]

    def _admit(self) -> dict[tuple[int, ...], list[Completion]]:
        """Fill the free rows, by prompt. With nothing else to do, wait for a request."""
        admitted: dict[tuple[int, ...], list[Completion]] = {}
        rows = self.rows_in_use
        with contextlib.suppress(queue.Empty):
            while rows < MAX_ROWS:
                completion = self._waiting.get(block=rows == 0)
                if not completion.outcome.cancelled():
                    admitted.setdefault(completion.prompt, []).append(completion)
                    rows += 1
        return admitted

    def _start(self, prompt: tuple[int, ...], completions: list[Completion]) -> None:
        if self._prefilled is None or self._prefilled[0] != prompt:
            self._prefilled = prompt, Batch.prefill(self._network, prompt)
        started = _Running(self._prefilled[1].repeated(len(completions)), completions)
        started.sample()
        if not started.is_live:
            return
        if not (self._running and started.batch.can_merge):
            self._running.append(started)
            return
        host = self._running[0]
        host.completions += started.completions
        try:
            host.batch.merge(started.batch)
        except Exception as error:
            # Half a merge leaves the cache unusable.
            _fail(self._running.pop().completions, error)


@contextlib.contextmanager
def _failing(completions: list[Completion]) -> Iterator[None]:
    """An error ends these completions, and not the engine."""
    try:
        yield
    except Exception as error:
        _fail(completions, error)


def _fail(completions: list[Completion], error: Exception) -> None:
    logger.error("the local model failed %d request(s)", len(completions), exc_info=error)
    for completion in completions:
        completion.fail(StatusError(500, f"{type(error).__name__}: {error}"))
