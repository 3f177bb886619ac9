"""Starts the real vLLM server for a test, and changes its weights as a trainer would."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

SERVE = Path(__file__).resolve().parent / "vllm" / "serve.sh"
VENV = Path(__file__).resolve().parents[2] / ".peers" / "vllm"
START_TIMEOUT_S = 480


@contextlib.contextmanager
def serve_vllm(model_folder, *extra_args):
    """Yields the URL of a vLLM that serves the folder as "tiny"."""
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    command = [SERVE, VENV, str(port), "--served-model-name", "tiny"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", *extra_args]
    # vLLM puts Unix sockets in TMPDIR, and a path under the checkout can be too long for them.
    with tempfile.TemporaryDirectory(prefix="vllm-", dir="/tmp") as scratch:
        log = Path(scratch) / "log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env=os.environ | {"MODEL": str(model_folder), "TMPDIR": scratch, "HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            _wait_until_healthy(url, process, log)
            yield url
        finally:
            _stop_group(process)


def reload_weights(url, folder, label, mode="keep", clear_cache=True):
    """`mode` says what becomes of requests in flight: `abort`, `wait` or `keep`.

    Without `clear_cache`, a kept request goes on from keys and values that the old weights computed.
    """
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        client.post("/pause", params={"mode": mode, "clear_cache": clear_cache}).raise_for_status()
        try:
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            client.post("/collective_rpc", json=call).raise_for_status()
            client.post("/update_weight_version", json={"new_version": str(label)}).raise_for_status()
        finally:
            client.post("/resume").raise_for_status()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_healthy(url, process, log):
    deadline = time.monotonic() + START_TIMEOUT_S
    with httpx.Client(base_url=url, trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    return
            time.sleep(0.25)
    status = process.poll()
    what = f"was not up in {START_TIMEOUT_S} s" if status is None else f"ended with status {status}"
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-40:])
    raise RuntimeError(f"vLLM {what}. Its log ends:\n{tail}")


def _stop_group(process):
    # Asking first lets vLLM remove its shared memory. Its engine is another process of the same group.
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
