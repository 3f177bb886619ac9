"""The keys of push delivery."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rollout_worker.config.values import ApiKey, Count, HttpUrl, Seconds, Section

_ONLY_FOR = {"http": {"max_concurrency"}, "atropos": {"weight", "group_size", "max_queued_batches"}}


class PushConfig(Section):
    kind: Literal["http", "atropos"] = "http"
    url: HttpUrl
    api_key: ApiKey | None = None
    timeout_s: Seconds = 60
    compress: bool = True
    max_concurrency: int = Field(default=1, ge=1, le=64)
    weight: float = Field(default=1.0, gt=0, le=1e12)
    group_size: int | None = Field(default=None, ge=1, le=2**16)
    max_queued_batches: Count = 3

    @model_validator(mode="after")
    def _has_only_its_kinds_keys(self) -> Self:
        for kind, keys in _ONLY_FOR.items():
            if kind != self.kind and (given := keys & self.model_fields_set):
                raise ValueError(f'{min(given)} needs kind = "{kind}"')
        return self
