"""Real Ray nodes on loopback, started as an operator would start them."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rollout_worker.cluster.connection import private_environment


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Node:
    def __init__(self, folder, *arguments):
        log_path = folder / f"node-{time.monotonic_ns()}.log"
        command = [Path(sys.executable).with_name("ray"), "start", "--block", *arguments]
        command += ["--node-ip-address=127.0.0.1", f"--object-store-memory={128 * 2**20}"]
        command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        # A dead node is noticed in 3 s, where Ray's defaults take 15 s or more.
        environ = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
        environ |= private_environment(folder) | {"PYTHONUNBUFFERED": "1"}
        with log_path.open("wb") as log:
            self.process = psutil.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | environ, cwd=folder
            )
        deadline = time.monotonic() + 200
        while "Ray runtime started" not in log_path.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(log_path.read_text())
            time.sleep(0.1)

    def processes(self):
        return self.process.children(recursive=True) if self.process.poll() is None else []

    def kill(self):
        for process in [*self.processes(), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Cluster:
    def __init__(self, folder, cpus):
        self._folder, port = folder, free_port()
        self.address = f"127.0.0.1:{port}"
        own = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        self.nodes = [Node(folder, *own, f"--num-cpus={cpus}")]

    def add_node(self, cpus):
        self.nodes.append(Node(self._folder, f"--address={self.address}", f"--num-cpus={cpus}"))
        return self.nodes[-1]


@contextlib.contextmanager
def ray_cluster(cpus):
    # Not under tmp_path: the paths of Ray's sockets must stay under 108 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder), cpus)
        try:
            yield cluster
        finally:
            for node in reversed(cluster.nodes):
                node.kill()
