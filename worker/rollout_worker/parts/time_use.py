"""Where the time goes, and what holds the run back."""

from rollout_metrics.instruments import WorkerMetrics
from rollout_worker.config import Config
from rollout_worker.service.part import Part
from rollout_worker.store.database import Database


class TimeUse(Part):
    def __init__(self, config: Config, store: Database, metrics: WorkerMetrics) -> None:
        pass
