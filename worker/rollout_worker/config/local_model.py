"""The keys of the embedded model server."""

from pydantic import Field

from rollout_worker.config.values import Section


class LocalModelConfig(Section):
    port: int | None = Field(default=None, ge=1, le=65535)
