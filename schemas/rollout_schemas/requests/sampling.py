"""The sampling settings of a request or a config."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from pydantic import Field, field_validator, model_validator

from rollout_schemas import mistakes
from rollout_schemas.requests.body import MAX_INT, MOST_KEYS_CHECKED, Body, Items, Name

# Fields that would change what a reply means, or have the server load code or reach an address.
_OWNED_SERVER_FIELDS = frozenset({
    "model", "prompt", "input", "input_ids", "prompt_embeds", "suffix", "instructions", "tools",
    "tool_choice", "n", "best_of", "use_beam_search", "stream", "background", "echo", "logprobs",
    "include", "return_token_ids", "return_weight_versions", "enable_response_messages", "cache_salt",
    "truncate_prompt_tokens", "truncation", "previous_response_id", "max_new_tokens", "max_output_tokens",
    "sampling_seed", "chat_template", "logits_processors", "kv_transfer_params", "ec_transfer_params",
})  # fmt: skip


class Sampling(Body):
    """How each turn is sampled. A request's fields override the config's one by one."""

    max_tokens: int = Field(
        default=1024,
        ge=1,
        le=2**31 - 1,
        description="The most tokens that the model may generate in one turn.",
    )
    temperature: float = Field(
        default=1.0,
        ge=0,
        le=100,
        description="Higher values make sampling more random. 0 always takes the likeliest token.",
    )
    top_p: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Sample from the likeliest tokens whose probabilities sum to this. 1 turns it off.",
    )
    top_k: int = Field(
        default=0,
        ge=-1,
        le=2**31 - 1,
        description="Sample only from this many of the likeliest tokens. 0 and -1 turn it off.",
    )
    min_p: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="Leave out tokens less likely than this share of the likeliest one. 0 turns it off.",
    )
    repetition_penalty: float = Field(
        default=1.0,
        gt=0,
        le=100,
        description="Values above 1 make tokens that have already appeared less likely. 1 turns it off.",
    )
    stop: Items[Name] = Field(
        default=[], max_length=64, description="Strings that end a turn when the model writes one."
    )
    seed: int | None = Field(
        default=None,
        ge=0,
        le=MAX_INT,
        description="Makes sampling repeatable: each call to the model gets a seed derived from this one.",
    )
    extra: dict[str, Any] = Field(
        default={}, description="Further fields for the model server, passed on as they are."
    )

    @model_validator(mode="before")
    @classmethod
    def _has_no_misplaced_key(cls, value: Any) -> Any:
        return without_known_mistakes(value, cls, mistakes.sampling_advice)

    @field_validator("extra")
    @classmethod
    def _leaves_owned_fields_alone(cls, extra: dict[str, Any]) -> dict[str, Any]:
        for key in extra:
            if key in cls.model_fields:
                raise ValueError(f"set {key!r} as sampling.{key}, not in extra")
            if key == "continue_final_message":
                raise ValueError(f"set {key!r} at the top level of the request, not in extra")
            if key in _OWNED_SERVER_FIELDS:
                raise ValueError(f"{key!r} cannot be passed through: the worker controls it")
        stop_ids = extra.get("stop_token_ids", [])
        if not isinstance(stop_ids, list) or any(type(token) is not int for token in stop_ids):
            raise ValueError("'stop_token_ids' must be a list of whole numbers")
        return extra


def without_known_mistakes(
    value: Any, model: type[Body], advice_for: Callable[[str, Collection[str]], str | None]
) -> Any:
    """Says where a key belongs, which pydantic's "extra inputs are not permitted" does not."""
    fields = model.model_fields
    for key in islice(value, MOST_KEYS_CHECKED) if type(value) is dict else ():
        if key not in fields and (advice := advice_for(key, Sampling.model_fields)):
            raise mistakes.error_at(key, advice)
    return value
