"""The config keys of the task feed and its curriculum."""

from typing import Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from rollout_schemas.requests import MAX_GROUP_SIZE
from rollout_worker.config.values import ConfigPath, Count, PluginName, Section


class TaskFileConfig(Section):
    path: ConfigPath
    weight: float = Field(default=1.0, gt=0, le=1e12)
    prompt_column: str | None = Field(default=None, min_length=1)
    data_columns: list[str] = []
    n: int | None = Field(default=None, ge=1, le=MAX_GROUP_SIZE)
    environment: PluginName | None = None
    tools: list[PluginName] | None = None
    rewards: list[PluginName] | None = None

    @property
    def row_defaults(self) -> dict[str, Any]:
        return self.model_dump(include={"n", "environment", "tools", "rewards"}, exclude_none=True)


class FeedConfig(Section):
    groups_per_step: Count = 8
    epochs: Count | Literal["endless"] = 1
    shuffle: bool = True
    seed: int = Field(default=0, ge=0, le=2**63 - 1)

    @field_validator("epochs", mode="wrap")
    @classmethod
    def _names_both_forms(cls, epochs: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(epochs)
        except ValidationError:
            raise ValueError('must be a whole number from 1, or "endless"') from None


class CurriculumConfig(Section):
    strategy: Literal["uniform", "easy_first", "competence_based", "frontier"] = "uniform"
    bins: int = Field(default=5, ge=1, le=100)
    average_rate: float = Field(default=0.3, gt=0, le=1)
    initial_competence: float = Field(default=0.01, gt=0, le=1)
    competence_steps: Count = 1000
