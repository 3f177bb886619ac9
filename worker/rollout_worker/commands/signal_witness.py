"""Tells whether a stop signal was sent to the worker alone.

A terminal, systemd and Slurm send it to all of a job's processes. It then also ends the programs that tools,
agents and rewards have started, and their failures would be scored as the model's.
"""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator

# systemd and Slurm signal one process after another.
_SPREADING_S = 0.5


@contextlib.contextmanager
def signal_witness() -> Iterator[Callable[[], bool]]:
    """Keeps an idle child, and yields a function that says whether the signal has ended it.

    That function blocks, so that the event loop stores no result before the answer is known.
    """
    command = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:

        def was_signalled() -> bool:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SPREADING_S)
            return child.returncode is not None

        try:
            yield was_signalled
        finally:
            child.kill()  # a process that users' code has forked may hold its input open
