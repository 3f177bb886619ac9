"""Measures how late this process's event loop is."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator

from rollout_metrics.instruments import WorkerMetrics

_INTERVAL_S = 0.1
_WINDOW_S = 15


@contextlib.contextmanager
def watching_loop_lag(metrics: WorkerMetrics) -> Iterator[Callable[[], float]]:
    """Yields a function that gives the worst recent delay, in seconds."""
    lags_s = deque([0.0], maxlen=int(_WINDOW_S / _INTERVAL_S))

    async def watch() -> None:
        while True:
            due = time.monotonic() + _INTERVAL_S
            await asyncio.sleep(_INTERVAL_S)
            lags_s.append(max(0.0, time.monotonic() - due))
            metrics.loop_late_s += lags_s[-1]

    task = asyncio.create_task(watch())
    try:
        yield lambda: max(lags_s)
    finally:
        task.cancel()
