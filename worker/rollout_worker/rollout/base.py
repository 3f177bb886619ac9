"""What the turn loop's rollouts and agents' have in common."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from rollout_metrics.events import MAX_ERROR_CHARS, Emit, MachineryFailed
from rollout_schemas.records import TRUNCATING_STOPS, RolloutCompletion, StopReason, Timing, TurnRecord
from rollout_schemas.spec import GroupSpec
from rollout_worker.failures import OUTAGE_KINDS, Failure, describe
from rollout_worker.isolation.outcomes import Score
from rollout_worker.logs import RareWarnings, Redactor
from rollout_worker.timing import RolloutClock

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutServices:
    """What an executor lends to each of its rollouts."""

    deadline_s: float
    max_turn_output_chars: int
    emit: Emit
    redact: Redactor
    warnings: RareWarnings
    server_problems: Callable[[], str]
    # The total time so far in which calls were paused, or no server could serve. It extends the deadline.
    unavailable_s: Callable[[], float]
    # Runs a coroutine to its end, even if the rollout that started it is cancelled.
    detach: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    # Whether the model sees its earlier reasoning that an agent leaves out.
    keeps_reasoning: bool = True


class BaseRollout:
    """A rollout's record: its completion, its clock, and the score from its environment or agent."""

    def __init__(
        self, spec: GroupSpec, turns: list[TurnRecord], clock: RolloutClock, services: RolloutServices
    ) -> None:
        # It stands as cancelled until it has ended in some other way.
        self.completion = RolloutCompletion(
            turns=turns, stop_reason="cancelled", truncated=False, total_duration_s=0.0, timing=Timing()
        )
        self.spec, self.clock, self._services = spec, clock, services
        self.own_score: Score = None
        self.met_outage = False

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Times the block, and keeps an exception that nothing expected as the completion's error."""
        self.clock.start()
        self.completion.started_at = self.clock.started_at
        try:
            yield
        except Exception as error:
            logger.exception("a rollout failed unexpectedly")
            self._stop("error", describe(error))
        finally:
            self.completion.total_duration_s, self.completion.timing = self.clock.timing()

    def _stop(self, stop_reason: StopReason, error: str | None = None) -> None:
        self.completion.stop_reason = stop_reason
        self.completion.truncated = stop_reason in TRUNCATING_STOPS
        if error:
            self.completion.error = self._services.redact(error)

    def _report(self, source: str, failure: Failure) -> None:
        """Count and warn of a failure that is not the model's."""
        services, message = self._services, self._services.redact(failure.message)
        self.met_outage |= failure.kind in OUTAGE_KINDS
        services.emit(MachineryFailed(source, failure.kind, self.spec.group_id, message[:MAX_ERROR_CHARS]))
        services.warnings.warn((source, failure.kind), "a rollout is left unscored: %s", message)
