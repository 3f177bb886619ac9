"""What the worker records about a group, from the whole group down to one tool call."""

from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec
import numpy as np

Int32Array: TypeAlias = np.ndarray[Any, np.dtype[np.int32]]
Float32Array: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]
TokenIds: TypeAlias = Annotated[
    Int32Array, msgspec.Meta(extra_json_schema={"type": "array", "items": {"type": "integer"}})
]
Logprobs: TypeAlias = Annotated[
    Float32Array, msgspec.Meta(extra_json_schema={"type": "array", "items": {"type": "number"}})
]
Message: TypeAlias = dict[str, Any]

FinalStatus: TypeAlias = Literal["delivered", "failed", "filtered", "stale", "cancelled"]
Status: TypeAlias = Literal["queued", "running", "ready", "leased", FinalStatus]
StopReason: TypeAlias = Literal[
    "completed", "max_tokens", "max_turns", "context_limit", "timeout", "error", "cancelled"
]
ToolFailure: TypeAlias = Literal["error", "timeout", "bad_call", "unknown_tool"]

FORMAT_VERSION = 1
FINAL_STATUSES: tuple[FinalStatus, ...] = get_args(FinalStatus)
TRUNCATING_STOPS: tuple[StopReason, ...] = ("max_tokens", "max_turns", "context_limit")
UNKNOWN_TOOL = "unknown"


class Record(msgspec.Struct):
    """Compares by value, arrays included."""

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__struct_fields__)
        return all(
            np.array_equal(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else a == b
            for a, b in pairs
        )


class PolicySpan(Record, gc=False):
    """`generation_ids[start:end]` were sampled from the weights of `version`."""

    start: int
    end: int
    version: int


class ToolCallRecord(Record, kw_only=True, gc=False):
    """One call that the model asked for. `result` is the text that the model was shown.

    `arguments` is the model's raw text where that was not a JSON object.
    """

    tool_call_id: str
    name: str
    arguments: dict[str, Any] | str
    result: str
    failed: bool
    duration_s: float
    failure: ToolFailure | None = None
    result_truncated: bool = False


class TurnRecord(Record, kw_only=True, gc=False):
    """One model turn. `messages` holds the assistant's message and the replies to it.

    `prompt_ids` is set only on a turn that starts a sample. Any other turn's prompt was the previous
    turn's prompt + `generation_ids` + `tool_response_ids`.
    """

    messages: list[Message]
    prompt_ids: TokenIds | None
    generation_ids: TokenIds
    generation_logprobs: Logprobs
    generation_duration_s: float
    finish_reason: str
    policy_spans: list[PolicySpan]
    tool_calls: list[ToolCallRecord] = []
    tool_response_ids: TokenIds = msgspec.field(default_factory=lambda: np.empty(0, np.int32))
    tool_execution_duration_s: float = 0.0


class RolloutCompletion(Record, kw_only=True):
    """One rollout. Where it could not be run or scored, `reward` is null and `error` says why.

    `prompt` is set only where an environment's first observation changed the group's prompt. `rewards`
    holds each reward's raw value and each ensemble's, and `reward_errors` why any failed. `raw_reward` is
    what `reward` would be with no normaliser. `disagreement` is the widest gap between an ensemble's
    members. `metrics` holds the figures that the environment reported, and `info` all that a NeMo Gym
    verifier added to the task's row.
    """

    turns: list[TurnRecord]
    stop_reason: StopReason
    truncated: bool
    total_duration_s: float
    rewards: dict[str, float | None] = {}
    reward: float | None = None
    advantage: float | None = None
    error: str | None = None
    prompt: list[Message] | None = None
    raw_reward: float | None = None
    normalized_rewards: dict[str, float] = {}
    reward_errors: dict[str, str] = {}
    disagreement: float | None = None
    metrics: dict[str, float] = {}
    info: dict[str, Any] = {}

    @property
    def messages(self) -> list[Message]:
        """Everything said after the prompt."""
        return [message for turn in self.turns for message in turn.messages]


class RolloutGroup(Record, kw_only=True):
    """All rollouts of one prompt. `tools` and `rewards` name those that it was run with.

    An `eval_only` group came from a server that gives no token ids, and yields no sample.
    """

    format_version: int = FORMAT_VERSION
    group_id: str
    task_id: str | None
    status: Status
    reason: str | None
    prompt: list[Message]
    data: dict[str, Any]
    sampling: dict[str, Any]
    max_turns: int | None = None
    tools: list[str] = []
    rewards: list[str] = []
    environment: str | None = None
    eval_only: bool = False
    completions: list[RolloutCompletion]
    metrics: dict[str, float | None]


class RolloutSample(Record, kw_only=True):
    """One training row. The arrays have one length and are not shifted; the mask is 1 on sampled tokens."""

    group_id: str
    completion_index: int
    input_ids: TokenIds
    completion_mask: TokenIds
    old_log_probs: Logprobs
    advantage: float | None
    model_version: int
    metrics: dict[str, float]
