"""The config keys of the run log and of the traffic figures."""

from typing import Annotated

from pydantic import Field

from rollout_worker.config.values import ConfigPath, Count, Seconds, Section, matching

_RunName = Annotated[
    str, matching(r"\w[\w .+=,@-]{0,63}", "1 to 64 letters, digits or _, or after the first any of ' .+=,@-'")
]
_HubRepo = Annotated[str, matching(r"[\w.-]+/[\w.-]+", "like owner/name")]


class RunLogConfig(Section):
    name: _RunName = "run"
    dir: ConfigPath | None = None
    groups_per_line: Count = 32
    transcripts_every: int = Field(default=10, ge=0, le=2**31 - 1)
    wandb_project: str | None = Field(default=None, min_length=1)
    hub_repo: _HubRepo | None = None
    upload_timeout_s: Seconds = 6


class TrafficConfig(Section):
    window_s: Seconds = 60
    slow_model_call_s: Seconds = 120
    slow_trainer_call_s: Seconds = 2
    compress_replies: bool = False
