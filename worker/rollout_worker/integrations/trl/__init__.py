"""A worker's rollouts for TRL's trainers. Importing this imports neither TRL, torch nor server code."""

from rollout_worker.integrations.trl.async_grpo import AsyncGRPORollouts
from rollout_worker.integrations.trl.grpo import GRPORollouts

__all__ = ["AsyncGRPORollouts", "GRPORollouts"]
