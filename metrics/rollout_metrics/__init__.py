"""What rollout-worker measures: Prometheus instruments, rolling windows and a group's figures."""

__all__: list[str] = []
