"""The config keys of the run log and of the traffic figures."""

from pydantic import Field

from rollout_worker.config.values import ConfigPath, Count, Seconds, Section


class RunLogConfig(Section):
    name: str = Field(default="run", pattern=r"^\w[\w .+=,@-]{0,63}$")
    dir: ConfigPath | None = None
    groups_per_line: Count = 32
    transcripts_every: int = Field(default=10, ge=0, le=2**31 - 1)
    wandb_project: str | None = Field(default=None, min_length=1)
    hub_repo: str | None = Field(default=None, pattern=r"^[\w.-]+/[\w.-]+$")
    upload_timeout_s: Seconds = 6


class TrafficConfig(Section):
    window_s: Seconds = 60
    slow_model_call_s: Seconds = 120
    slow_trainer_call_s: Seconds = 2
    compress_replies: bool = False
