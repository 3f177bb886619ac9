"""The keys of the embedded model server."""

from rollout_worker.config.values import Section


class LocalModelConfig(Section):
    pass
