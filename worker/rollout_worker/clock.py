"""Time limits that count only the time in which this process's event loop ran.

A limit is waited out in steps. A step that ends late shows that the loop stood still, whether by SIGSTOP, a
suspended machine or blocking code, and the delay is not counted. Work that ends within the first step costs
one timer, as with `asyncio.timeout`.
"""

import asyncio
import math
import time
from collections.abc import Callable
from types import TracebackType

_STEPS = 20
_SHORTEST_STEP_S = 0.01
_USUAL_STEP_S = 1.0
# Thousands of rollouts wait under limits of many minutes, and a step each second would keep a core busy.
_MOST_STEPS = 100
_LATE_S = 0.05
# Nothing tells how much of a late step the loop ran. Some must count, or code that blocks the loop again
# and again would never time out.
_LATE_STEP_SHARE = 0.25


class Timer:
    """Calls `on_expiry` once the loop has run for `limit_s`, unless it is cancelled first.

    `excused_s` is a running total of other time that does not count.
    """

    __slots__ = ("_excused_s", "_handle", "_last_excused_s", "_left_s", "_on_expiry", "_step_s")

    def __init__(
        self, limit_s: float, on_expiry: Callable[[], object], excused_s: Callable[[], float] | None = None
    ) -> None:
        self._left_s, self._on_expiry, self._excused_s = limit_s, on_expiry, excused_s
        self._last_excused_s = excused_s() if excused_s else 0.0
        self._step_s = max(min(limit_s / _STEPS, _USUAL_STEP_S), limit_s / _MOST_STEPS, _SHORTEST_STEP_S)
        self._wait(self._step_s)

    @property
    def left_s(self) -> float:
        """As of the last step."""
        return self._left_s

    def cancel(self) -> None:
        self._handle.cancel()

    def _wait(self, step_s: float) -> None:
        self._handle = asyncio.get_running_loop().call_later(step_s, self._count, step_s, time.monotonic())

    def _count(self, step_s: float, started_at: float) -> None:
        elapsed_s = time.monotonic() - started_at
        is_late = elapsed_s > step_s + _LATE_S
        self._left_s -= step_s * _LATE_STEP_SHARE if is_late else min(step_s, elapsed_s)
        if self._excused_s:
            before_s, self._last_excused_s = self._last_excused_s, self._excused_s()
            self._left_s += self._last_excused_s - before_s
        # A result that came during a stall has not been read yet, so a late step is followed by another.
        if self._left_s <= (-self._step_s if is_late else 0):
            self._on_expiry()
        else:
            self._wait(self._step_s if is_late else min(self._step_s, max(self._left_s, _SHORTEST_STEP_S)))


class RunningTimeout:
    """`asyncio.timeout` on a `Timer`: `async with RunningTimeout(limit_s)` raises `TimeoutError`."""

    __slots__ = ("_excused_s", "_limit_s", "_scope", "_timer")

    def __init__(self, limit_s: float | None, excused_s: Callable[[], float] | None = None) -> None:
        self._limit_s, self._excused_s = limit_s, excused_s
        self._scope = asyncio.Timeout(None)
        self._timer: Timer | None = None

    @property
    def left_s(self) -> float:
        """Inside the block, the time that is left, to within a step."""
        return self._timer.left_s if self._timer else math.inf

    async def __aenter__(self) -> None:
        await self._scope.__aenter__()
        if self._limit_s is not None:
            self._timer = Timer(self._limit_s, self._expire, self._excused_s)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None  # it refers back to this, and a cycle would wait for the collector
        await self._scope.__aexit__(kind, error, trace)

    def _expire(self) -> None:
        self._scope.reschedule(asyncio.get_running_loop().time())
