import contextlib
import os

import pytest
from prometheus_client import ProcessCollector

from rollout_metrics.process import ProcessView


def series(families):
    return {(family.type, sample.name): sample.value for family in families for sample in family.samples}


def test_the_series_are_those_of_prometheus_clients_own_collector():
    view = ProcessView()
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.callback(os.close, os.dup(0))
        ours, theirs = series(view()), series(ProcessCollector(registry=None).collect())
    start = "gauge", "process_start_time_seconds"
    assert ours.pop(start) == pytest.approx(theirs.pop(start), abs=2)
    assert ours == pytest.approx(theirs, rel=0.05, abs=0.5)
