"""The config keys that say where groups run."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollout_worker.config.values import Seconds, Section


class ExecutorConfig(Section):
    kind: Literal["local", "ray"] = "local"
    address: str | None = None
    actors: int | None = Field(default=None, ge=1, le=4096)
    resources: dict[str, Annotated[float, Field(ge=0)]] = {}
    runtime_env: dict[str, Any] = {}
    ship_folder: bool = True
    silence_timeout_s: Seconds = 60

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.address is not None and self.address != "auto":
            host, _, port = self.address.rpartition(":")
            if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 65536):
                raise ValueError("address must be 'auto', or the head's host and port, like 10.0.0.1:6379")
        if self.address and not self.actors:
            raise ValueError("with an address, set actors to the number that the cluster is to run")
        if self.kind == "local" and "kind" not in self.model_fields_set and self.model_fields_set:
            raise ValueError(f'{min(self.model_fields_set)} needs kind = "ray"')
        return self

    @property
    def ships_files(self) -> bool:
        return self.address is not None and self.ship_folder
