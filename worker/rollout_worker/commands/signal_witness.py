"""Notices a signal that is sent to the worker's children as well as to the worker.

A terminal, systemd and Slurm signal all of a job's processes. That ends the programs that tools, agents and
rewards have started, and their failures would be scored as the model's.
"""

import asyncio
import contextlib
import socket
import subprocess
from collections.abc import Callable

_ECHO = ["/bin/sh", "-c", "while read line; do echo; done"]
_ANSWER_TIMEOUT_S = 1.0


class SignalWitness:
    """Keeps one idle child. Whenever a signal ends that, it calls `on_signal` and starts another."""

    def __init__(self, on_signal: Callable[[], object]) -> None:
        self._on_signal, self._loop = on_signal, asyncio.get_running_loop()
        self._start()

    def ask(self) -> None:
        """Settle now whether the worker's signal reached the child too: if so, it cannot answer.

        This blocks, so that the event loop stores no result meanwhile.
        """
        with contextlib.suppress(OSError):
            self._link.send(b"\n")
        self._read()

    def close(self) -> None:
        self._loop.remove_reader(self._link)
        self._link.close()
        self._child.kill()
        self._child.wait()

    def _start(self) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(_ANSWER_TIMEOUT_S)
        with theirs:
            self._child = subprocess.Popen(_ECHO, stdin=theirs.fileno(), stdout=theirs.fileno())
        self._loop.add_reader(self._link, self._read)

    def _read(self) -> None:
        try:
            has_ended = not self._link.recv(1)
        except OSError as error:
            has_ended = isinstance(error, ConnectionError)
        if has_ended:
            self._on_signal()
            self.close()
            self._start()
