"""The config keys that decide how a group is scored."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rollout_worker.config.values import ApiKey, Count, PluginName, Seconds, Section, Target


class ScoredConfig(Section):
    """What rewards and environments have in common."""

    options: dict[str, Any] = {}
    weight: float = 1.0
    normalize: Literal["zscore", "minmax"] | None = None
    timeout_s: Seconds = 60


class EnvironmentConfig(ScoredConfig):
    target: Target | None = None
    builtin: Literal["nemo_gym"] | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.target is None) == (self.builtin is None):
            raise ValueError("set either target or builtin")
        return self


class RewardConfig(ScoredConfig):
    target: Target | None = None
    builtin: Literal["math", "exact_match", "regex", "length_penalty", "judge", "http"] | None = None
    api_key: ApiKey | None = None
    inline_reasoning: bool = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.target is None) == (self.builtin is None):
            raise ValueError("set either target or builtin")
        if self.api_key and self.builtin not in ("judge", "http"):
            raise ValueError("api_key is only for the built-in judge and http rewards")
        return self


class EnsembleConfig(Section):
    members: list[PluginName] = Field(min_length=2)
    method: Literal["mean", "median", "min", "majority_vote"] = "mean"
    weight: float = 1.0
    min_members: Count = 1
    vote_threshold: float = 0.5
    level: Literal["nominal", "ordinal", "interval", "ratio"] = "interval"
    window_groups: int = Field(default=128, ge=1, le=4096)

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if len(set(self.members)) < len(self.members):
            raise ValueError("members: one is named twice")
        if self.min_members > len(self.members):
            raise ValueError("min_members is more than there are members")
        return self


class ScoringConfig(Section):
    advantage: Literal["grpo", "dr_grpo", "rloo", "none"] = "grpo"
    processes: int = Field(default=2, ge=1, le=1024)
    concurrency: Count = 32
    max_queued_groups: Count = 64
    drop_zero_variance: bool = False
    solved_at: float = 1.0
    normalize_warmup: int = Field(default=100, ge=0)
    normalize_clip: float = Field(default=5.0, gt=0, le=1e30)


class HealthConfig(Section):
    window_groups: int = Field(default=64, ge=2, le=4096)
    collapse_share: float = Field(default=0.9, gt=0, le=1)
    max_reward: float = Field(default=1000.0, gt=0)
    max_length_correlation: float = Field(default=0.8, gt=0, le=1)
    max_offset_stds: float = Field(default=100.0, gt=0)
    max_advantage: float = Field(default=100.0, gt=0)
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    max_rounding_error: float = Field(default=0.01, gt=0)
