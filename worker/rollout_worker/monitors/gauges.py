"""Gauges of an executor's load and of its model servers. They are read only when Prometheus scrapes."""

import functools
from collections.abc import Callable, Sequence

from rollout_metrics.instruments import WorkerMetrics
from rollout_worker.executors.protocol import Executor


def show_load(executor: Executor, own_lag_s: Callable[[], float], metrics: WorkerMetrics) -> None:
    metrics.inflight.set_function(lambda: executor.load().inflight)
    metrics.scoring_queue_groups.set_function(lambda: executor.load().groups_to_score)
    metrics.loop_lag_s.set_function(lambda: max(own_lag_s(), executor.load().loop_lag_s))
    show_servers(metrics.backends, executor, metrics)


def show_servers(names: Sequence[str], executor: Executor, metrics: WorkerMetrics) -> None:
    def is_up(name: str) -> bool:
        server = executor.load().servers.get(name)
        return server is not None and server.state != "down"

    metrics.add_backends(names)
    metrics.backend_up.clear()
    for name in names:
        metrics.backend_up.labels(name).set_function(functools.partial(is_up, name))
