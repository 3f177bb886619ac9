"""Keeps the worker busy from task files."""

from rollout_metrics.instruments import WorkerMetrics
from rollout_worker.config import Config
from rollout_worker.service.admission import Admission
from rollout_worker.service.part import Part
from rollout_worker.store.database import Database


class Feed(Part):
    def __init__(self, config: Config, store: Database, admission: Admission, metrics: WorkerMetrics) -> None:
        pass
