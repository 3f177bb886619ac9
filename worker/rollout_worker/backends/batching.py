"""Lets replies that arrive at nearly the same time be worked on together.

With thousands of slow calls open, replies come one by one, and each finds the processor's caches cold.
"""

import asyncio

# With fewer calls open, too few replies come within a hold to make a batch.
_LEAST_OPEN_CALLS = 1024
_SHARE_OF_CALL = 0.005
_LONGEST_HOLD_S = 0.05


class ReplyBatches:
    def __init__(self) -> None:
        self.open_calls = 0
        self._released = asyncio.Event()
        self._timer: asyncio.Handle | None = None
        self._due = 0.0

    async def join(self, call_s: float) -> None:
        """Wait for the next batch, but for no more than a small share of the time that the call took."""
        if self.open_calls < _LEAST_OPEN_CALLS:
            return
        loop = asyncio.get_running_loop()
        due = loop.time() + min(_LONGEST_HOLD_S, _SHARE_OF_CALL * call_s)
        if self._timer is None or due < self._due:
            if self._timer:
                self._timer.cancel()
            self._due, self._timer = due, loop.call_at(due, self._release)
        await self._released.wait()

    def _release(self) -> None:
        self._released.set()
        self._released, self._timer = asyncio.Event(), None
