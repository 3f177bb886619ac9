"""Rolling figures of the calls to model servers and the hand-overs to the trainer."""

from starlette.types import ASGIApp

from rollout_metrics.instruments import WorkerMetrics
from rollout_worker.config import Config
from rollout_worker.service.part import Part
from rollout_worker.store.database import Database


class Traffic(Part):
    def __init__(self, config: Config, store: Database, metrics: WorkerMetrics) -> None:
        pass

    def wrap(self, application: ASGIApp) -> ASGIApp:
        return application
