"""What the turn loop's rollouts and agents' have in common."""

import contextlib
import logging
from collections.abc import Iterator

from rollout_schemas.records import TRUNCATING_STOPS, RolloutCompletion, StopReason, Timing, TurnRecord
from rollout_worker.failures import describe
from rollout_worker.isolation.outcomes import Score
from rollout_worker.logs import Redactor
from rollout_worker.timing import RolloutClock

logger = logging.getLogger(__name__)


class BaseRollout:
    """A rollout's record: its completion, its clock, and the score from its environment or agent."""

    def __init__(self, turns: list[TurnRecord], clock: RolloutClock, redact: Redactor) -> None:
        # It stands as cancelled until it has ended in some other way.
        self.completion = RolloutCompletion(
            turns=turns, stop_reason="cancelled", truncated=False, total_duration_s=0.0, timing=Timing()
        )
        self.clock, self._redact = clock, redact
        self.own_score: Score = None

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
            self.completion.error = self._redact(error)
