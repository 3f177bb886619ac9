"""The keys of push delivery."""

from rollout_worker.config.values import ApiKey, HttpUrl, Section


class PushConfig(Section):
    url: HttpUrl
    api_key: ApiKey | None = None
