"""The rollout service. Trainers use `rollout_worker.client`; the rest is reached by the command line."""

__all__: list[str] = []
