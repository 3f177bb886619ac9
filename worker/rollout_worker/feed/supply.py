"""Notices when the feed's groups do not reach the trainer."""

import asyncio
import contextlib
import logging
from collections import Counter

from rollout_worker.backoff import Backoff
from rollout_worker.logs import RareWarnings

logger = logging.getLogger(__name__)

_LEAST_LOSSES_TO_STARVE = 16
_BACKOFF = Backoff(first_s=0.05, longest_s=2, jitter=0)
_OUTAGE_BACKOFF = Backoff(first_s=0.05, longest_s=15, jitter=0)


class Supply:
    """A count of the groups and rows that the feed has lost since a group was last ready."""

    def __init__(self, groups_per_step: int) -> None:
        self._limit = max(_LEAST_LOSSES_TO_STARVE, 2 * groups_per_step)
        self._losses: Counter[str] = Counter()
        self._failures = 0  # in a row
        self._backoff, self._delays = _BACKOFF, 0
        self._has_recovered = asyncio.Event()
        self._warnings = RareWarnings(logger)

    @property
    def is_starved(self) -> bool:
        return self._losses.total() >= self._limit

    @property
    def is_failing(self) -> bool:
        """A failure can take no time at all, so at full speed these would use up the tasks in moments."""
        return self._failures >= self._limit

    async def slow_down(self) -> None:
        """Wait longer each time, or until a group is scored."""
        delay_s, self._delays = self._backoff.delay_s(self._delays), self._delays + 1
        self._has_recovered.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(delay_s):
                await self._has_recovered.wait()

    def note(self, outcome: str, is_outage: bool = False) -> None:
        if outcome in ("ready", "filtered"):
            self._failures = self._delays = 0
            self._has_recovered.set()
        elif outcome in ("failed", "refused"):
            self._failures += 1
            self._backoff = _OUTAGE_BACKOFF if is_outage else _BACKOFF
        if outcome == "ready":
            self._losses.clear()
        elif outcome in ("filtered", "failed", "refused"):
            self._losses[outcome] += 1
            if self.is_starved:
                causes = ", ".join(f"{count} {cause}" for cause, count in self._losses.most_common())
                self._warnings.warn(
                    "starved",
                    f"the task feed is starved: none of its last {self._losses.total()} tasks gave the "
                    f"trainer a group ({causes}). A group is filtered when all its rewards are equal; the "
                    "reason for a failure is in the log",
                )
