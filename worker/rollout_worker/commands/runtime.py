"""Runs a command's coroutine in a process that is the worker's own."""

import asyncio
import gc
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

# Rollouts make many short-lived objects and next to no cycles, so the default of 700 only costs time.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def run_main(main: Coroutine[Any, Any, T]) -> T:
    """Unlike `asyncio.run`, this does not wait for tasks of users' code that ignore cancellation."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(main)
    on_stop_signal(loop, task.cancel)
    return loop.run_until_complete(task)


def on_stop_signal(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, callback)


def tune_garbage_collector() -> None:
    """Call once everything is loaded."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
