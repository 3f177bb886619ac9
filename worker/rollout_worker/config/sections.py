"""Every config key, with its default and its bounds. docs/configuration.md explains them."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollout_schemas.records import UNKNOWN_TOOL
from rollout_schemas.requests import Sampling


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


def _folder_or_hub_id(name: str, info: ValidationInfo) -> str:
    folder = _beside_config(Path(name), info)
    return str(folder) if folder.is_dir() or name.startswith((".", "~", "/")) else name


def _target(target: str, info: ValidationInfo) -> str:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise ValueError("must be 'file.py:name' or 'package.module:name'")
    return f"{_beside_config(Path(source), info)}:{name}" if source.endswith(".py") else target


def _header_safe(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()  # a key that was read from a file ends in a newline
    if not text or not text.isascii() or not text.isprintable():
        raise ValueError("must be printable ASCII, and not empty")
    return SecretStr(text)


ConfigPath = Annotated[Path, AfterValidator(_beside_config)]
Target = Annotated[str, AfterValidator(_target)]
ApiKey = Annotated[SecretStr, AfterValidator(_header_safe)]
Seconds = Annotated[float, Field(gt=0, le=30 * 86400)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
PluginName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)

    @field_validator("*", mode="before")
    @classmethod
    def _takes_no_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("cannot be true or false")
        return value


class ServerConfig(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8100, ge=0, le=65535)
    data_dir: ConfigPath = Path("rollout-data")
    max_inflight: Count = 256
    max_pending_groups: Count = 4096
    max_attempts: Count = 3
    keep_settled_mb: float = Field(default=1024, ge=0, le=2**40)
    shutdown_grace_s: float = Field(default=20, ge=0, le=86400)
    api_key: ApiKey | None = None
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"


class ModelConfig(Section):
    name: str = Field(min_length=1)
    tokenizer: Annotated[str, AfterValidator(_folder_or_hub_id)] | None = None
    chat_template: ConfigPath | None = None
    chat_template_kwargs: dict[str, Any] = {}
    tool_format: str = "hermes"
    max_context: Count | None = None


class BackendConfig(Section):
    kind: Literal["vllm", "responses", "sglang"] = "vllm"
    url: str
    name: str | None = Field(default=None, min_length=1)
    api_key: ApiKey | None = None
    eval_only: bool = False

    @field_validator("url")
    @classmethod
    def _without_v1(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must look like http://host:8000")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("must hold no credentials or query; give a key as api_key")
        return parts.geturl().rstrip("/").removesuffix("/v1")

    @property
    def label(self) -> str:
        return self.name or self.url.partition("://")[2]


class RolloutConfig(Section):
    max_turns: Count = 16
    request_timeout_s: Seconds = 600
    deadline_s: Seconds = 3600
    max_retries: int = Field(default=3, ge=0, le=100)
    max_tool_output_chars: Count = 65536
    cache_salt: bool = True


class ToolConfig(Section):
    target: Target
    timeout_s: Seconds = 60
    processes: int = Field(default=0, ge=0, le=1024)


class EnvironmentConfig(Section):
    target: Target
    options: dict[str, Any] = {}
    weight: float = 1.0
    timeout_s: Seconds = 60


class RewardConfig(Section):
    target: Target | None = None
    builtin: Literal["math", "exact_match", "regex", "length_penalty"] | None = None
    options: dict[str, Any] = {}
    weight: float = 1.0
    timeout_s: Seconds = 60

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.target is None) == (self.builtin is None):
            raise ValueError("set either target or builtin")
        return self


class ScoringConfig(Section):
    advantage: Literal["grpo", "dr_grpo", "rloo", "none"] = "grpo"
    processes: int = Field(default=2, ge=1, le=1024)
    concurrency: Count = 32
    max_queued_groups: Count = 64


class DeliveryConfig(Section):
    max_staleness: int = Field(default=4, ge=0, le=2**53)


class Config(Section):
    version: int = Field(default=1, ge=1, le=1)
    server: ServerConfig = Field(default_factory=dict)  # type: ignore[assignment]
    model: ModelConfig
    backends: list[BackendConfig] = []
    sampling: Sampling = Sampling()
    rollout: RolloutConfig = RolloutConfig()
    tools: dict[PluginName, ToolConfig] = {}
    environments: dict[PluginName, EnvironmentConfig] = {}
    rewards: dict[PluginName, RewardConfig] = {}
    scoring: ScoringConfig = ScoringConfig()
    delivery: DeliveryConfig = DeliveryConfig()
    _folder: Path

    @field_validator("backends", mode="before")
    @classmethod
    def _is_array_of_tables(cls, backends: Any) -> Any:
        if isinstance(backends, dict):
            raise ValueError("write each as [[backends]], with two brackets")
        return backends

    @field_validator("sampling")
    @classmethod
    def _can_be_sent(cls, sampling: Sampling) -> Sampling:
        try:
            json.dumps(sampling.extra, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("sampling.extra: a date, NaN or infinity cannot be sent as JSON") from None
        return sampling

    @model_validator(mode="after")
    def _fits_together(self, info: ValidationInfo) -> Self:
        self._folder = _beside_config(Path(), info)
        if not self.rewards and not self.environments:
            raise ValueError('no reward is configured; add one, such as [rewards.correct] builtin = "math"')
        if shared := self.rewards.keys() & self.environments.keys():
            raise ValueError(f"{min(shared)!r} names both a reward and an environment; rename one")
        if UNKNOWN_TOOL in self.tools:
            raise ValueError(f"tools.{UNKNOWN_TOOL}: that name is kept for tools that the model makes up")
        if len({backend.label for backend in self.backends}) < len(self.backends):
            raise ValueError("backends: two have the same address; remove one, or give each a name")
        if len({(backend.kind == "responses", backend.eval_only) for backend in self.backends}) > 1:
            raise ValueError("backends: 'responses' and eval_only must each hold for all servers or for none")
        if self.eval_only and not self.server_renders:
            raise ValueError('backends: eval_only needs kind = "responses"')
        if self.eval_only and any(reward.builtin == "length_penalty" for reward in self.rewards.values()):
            raise ValueError("rewards: length_penalty counts token ids, and an eval_only server gives none")
        return self

    @property
    def folder(self) -> Path:
        """Where the config file is."""
        return self._folder

    @property
    def model_source(self) -> str:
        """`model.name` as a folder, if there is one beside the config, or else as a hub id."""
        folder = self._folder / Path(self.model.name).expanduser()
        return str(folder) if folder.is_dir() else self.model.name

    @property
    def server_renders(self) -> bool:
        return any(backend.kind == "responses" for backend in self.backends)

    @property
    def eval_only(self) -> bool:
        return any(backend.eval_only for backend in self.backends)

    @property
    def secrets(self) -> list[str]:
        keys = [self.server.api_key, *(backend.api_key for backend in self.backends)]
        return [key.get_secret_value() for key in keys if key]
