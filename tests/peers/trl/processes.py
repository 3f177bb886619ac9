"""Starts the functions of `on_cpu`. TRL takes seconds to import, so all runs fork from one process."""

import asyncio
import importlib
import multiprocessing
import os

_MODULE = "tests.peers.trl.on_cpu"
_TIMEOUT_S = 600


async def exit_code_of(function, **arguments):
    os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_TELEMETRY="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_MODULE])
    process = context.Process(target=_call, args=(function, arguments))
    await asyncio.to_thread(process.start)
    try:
        await asyncio.to_thread(process.join, _TIMEOUT_S)
    finally:
        process.kill()
    return process.exitcode


def _call(function, arguments):
    # The process that this one forks from writes to the first test's captured output.
    with (arguments["folder"] / "output").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    getattr(importlib.import_module(_MODULE), function)(**arguments)
