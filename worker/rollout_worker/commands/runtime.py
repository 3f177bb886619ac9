"""Runs a command's coroutine in a process that is the worker's own."""

import asyncio
import faulthandler
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

# An orderly stop needs less than this to close environments, connections and the store.
_CLOSING_S = 10
_STDERR_FD = 2


def run_main(main: Coroutine[Any, Any, T]) -> T:
    """Unlike `asyncio.run`, this does not wait for tasks of users' code that ignore cancellation."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(main)
    on_stop_signal(loop, task.cancel)
    return loop.run_until_complete(task)


def on_stop_signal(
    loop: asyncio.AbstractEventLoop, callback: Callable[[], object], grace_s: float = 0
) -> None:
    """If the process has not closed soon after `grace_s`, it prints where each thread is stuck and exits.

    This is not `loop.add_signal_handler`, which never fires while users' async code blocks the loop.
    """

    def handle(*_: object) -> None:
        faulthandler.dump_traceback_later(grace_s + _CLOSING_S, file=_STDERR_FD, exit=True)
        for number in numbers:  # a signal that is sent again must not put the deadline off
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))
        loop.call_soon_threadsafe(callback)

    numbers = (signal.SIGINT, signal.SIGTERM)
    for number in numbers:
        signal.signal(number, handle)
