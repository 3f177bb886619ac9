"""What every protocol has in common: a request to send, and a checked generation or an error in return."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np

from rollout_schemas.records import Float32Array, Int32Array, PolicySpan
from rollout_worker.streamed_body import StreamedBody

T = TypeVar("T")

BackendErrorKind: TypeAlias = Literal[
    "connection",
    "timeout",
    "server_error",
    "unavailable",  # 503: paused for a weight update, or overloaded
    "rate_limited",
    "aborted",  # cut off, with nothing to go on from
    "context_limit",
    "rejected",  # any other 4xx
    "protocol",  # a reply that cannot be trained on
    "wrong_dialect",  # a server that renders prompts, and does not take vLLM's extra fields
]

# vLLM sends this in place of minus infinity.
LOGPROB_FLOOR = -9999.0
LOGPROB_CEILING = 1e-3

# Sent unless `sampling.extra` has them, because a server fills them in from the model's own defaults.
NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}

NOT_FOR_TRAINING = (
    'so this server cannot give training data; to evaluate with it, set kind = "chat" or "responses", and '
    "eval_only = true on the backend"
)


class BackendError(Exception):
    """A model call that gave no generation. Code decides by its fields; the text is only for people.

    `tokens` counts those that the server sampled for nothing. `status` is the HTTP status, if one came.
    `excess_tokens` is by how much the call was too long, and `context_tokens` the limit, if the server said
    so. `lacks_model` means that the server says it has no such model or adapter, and `refuses_sampling` that
    the model takes no temperature, top_p or max_tokens. `is_open_circuit` means that a router has given up
    on its servers.
    """

    def __init__(
        self,
        kind: BackendErrorKind,
        problem: str,
        tokens: int = 0,
        *,
        status: int | None = None,
        retry_after_s: float = 0,
        was_sent: bool = True,
        excess_tokens: int = 0,
        context_tokens: int | None = None,
        lacks_model: bool = False,
        refuses_sampling: bool = False,
        is_open_circuit: bool = False,
        server: str | None = None,
    ) -> None:
        super().__init__(f"{server}: {problem}" if server else problem)
        self.kind = kind
        self.problem = problem
        self.tokens = tokens
        self.status = status
        self.retry_after_s = retry_after_s
        self.was_sent = was_sent
        self.excess_tokens = excess_tokens
        self.context_tokens = context_tokens
        self.lacks_model = lacks_model
        self.refuses_sampling = refuses_sampling
        self.is_open_circuit = is_open_circuit

    @property
    def by_model(self) -> bool:
        """Whether the conversation itself is the cause, and not a server or the network."""
        return self.kind == "context_limit"

    @property
    def asks_for_wait(self) -> bool:
        return self.kind in ("unavailable", "rate_limited")


class ServerSpan(msgspec.Struct, gc=False):
    """A run of a reply's tokens, with the server's label for the weights that sampled them."""

    version: str | int | None
    start: int
    end: int


class TokenLogprob(msgspec.Struct, gc=False):
    """A token's entry in a reply of OpenAI's form."""

    logprob: float | None = None


class ChoiceLogprobs(msgspec.Struct, gc=False):
    content: list[TokenLogprob] | None = None


class Generation(msgspec.Struct, gc=False):
    """One reply. A server that renders the prompt also gives `prompt_ids` and its output `items`."""

    ids: Int32Array
    logprobs: Float32Array
    finish_reason: str
    tokens: int
    server_spans: list[ServerSpan] | None = None
    prompt_ids: Int32Array | None = None
    items: list[dict[str, Any]] | None = None
    policy_spans: list[PolicySpan] = []
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    image_places: Sequence[tuple[int, int]] = ()  # each image's offset and length in `prompt_ids`

    def labels(self) -> list[str]:
        """The server's labels for the weights that sampled this, oldest first."""
        spans = self.server_spans or ()
        return [str(span.version) for span in spans if span.version is not None and span.start < span.end]


class Target(msgspec.Struct, frozen=True, gc=False):
    """The server and the policy that one attempt goes to, as far as they shape the request."""

    kind: str
    model: str
    base_model: str
    max_context: int | None
    cache_salt: str | None
    takes_vllm_fields: bool
    takes_sampling: bool = True
    takes_seed: bool = True
    rank: int | None = None  # of data parallelism

    def rank_header(self) -> dict[str, str] | None:
        return None if self.rank is None else {"X-data-parallel-rank": str(self.rank)}


class Exchange(NamedTuple):
    """One HTTP request to a model server, and the function that reads its reply.

    `asked_tokens` is the prompt and `max_tokens` together, or 0 if the server renders the prompt.
    """

    path: str
    body: bytes | StreamedBody
    read: Callable[[bytes], Generation]
    headers: dict[str, str] | None = None
    asked_tokens: int = 0


def decode_reply(decoder: msgspec.json.Decoder[T], payload: bytes) -> T:
    try:
        return decoder.decode(payload)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        if payload.startswith((b"data:", b"event:")):
            raise BackendError(
                "protocol", "the server streams its reply without being asked to, so it cannot be used"
            ) from None
        raise BackendError("protocol", f"the reply is not what this kind of backend sends: {error}") from None


def reported_count(value: object) -> int | None:
    """A count that is only for the record. One that makes no sense is unknown, and fails no call."""
    return value if type(value) is int and 0 <= value < 2**31 else None


def cached_count(details: object) -> int | None:
    """From a usage's `prompt_tokens_details` or `input_tokens_details`."""
    return reported_count(details.get("cached_tokens")) if isinstance(details, dict) else None


def checked_ids(ids: Sequence[int]) -> Int32Array:
    try:
        array = np.frombuffer(struct.pack(f"{len(ids)}i", *ids), np.int32)  # the quickest way from a list
        if not len(array) or array[array.argmin()] >= 0:  # argmin is five times quicker than min
            return array
    except struct.error:
        pass
    raise BackendError("protocol", "the reply holds a token id that no vocabulary has")


def checked_tokens(
    ids: Sequence[int] | None, logprobs: Sequence[float | None] | None, claimed: int | None
) -> tuple[Int32Array, Float32Array]:
    """`claimed` is the count in the reply's usage. Nothing is ever put in a missing value's place."""

    def unusable(problem: str) -> BackendError:
        return BackendError("protocol", problem, tokens=max(claimed or 0, len(ids or ())))

    if ids is None:
        raise unusable(f"the reply has no token ids, {NOT_FOR_TRAINING}")
    if claimed is not None and claimed != len(ids):
        raise unusable(f"the reply has {len(ids)} token ids, but its usage says {claimed}")
    if logprobs is None and ids:
        raise unusable(f"the reply has no logprobs, {NOT_FOR_TRAINING}")
    if len(logprobs or ()) != len(ids):
        raise unusable(f"the reply has {len(logprobs or ())} logprobs for {len(ids)} token ids")
    try:
        values = np.frombuffer(struct.pack(f"{len(ids)}f", *logprobs or ()), np.float32)
        if not ids or (
            values[values.argmin()] > LOGPROB_FLOOR and values[values.argmax()] <= LOGPROB_CEILING
        ):
            return checked_ids(ids), values
    except (struct.error, OverflowError):
        pass
    given = np.array(logprobs, np.float64)  # null becomes NaN, which fails both bounds
    index = int(np.argmin((given > LOGPROB_FLOOR) & (given <= LOGPROB_CEILING)))
    shown = "null" if np.isnan(given[index]) else f"{given[index]:g}"
    raise unusable(f"the logprob of sampled token {index} is {shown}")


class TokenRequest(NamedTuple):
    """An ids-in, ids-out call. `settings` holds the sampling fields, under vLLM's names."""

    prompt_json: bytearray
    prompt_size: int
    max_tokens: int
    seed: int
    settings: dict[str, Any]

    @property
    def asked_tokens(self) -> int:
        return self.prompt_size + self.max_tokens

    def check(self, generation: Generation, prompt_tokens: int | None) -> Generation:
        """`prompt_tokens` is the prompt's size by the reply's usage."""
        reason, problem = generation.finish_reason, None
        if prompt_tokens is not None and prompt_tokens != self.prompt_size:
            problem = f"the server saw {prompt_tokens} prompt tokens, but {self.prompt_size} were sent"
        elif reason not in ("stop", "length", "abort", "repetition"):
            problem = f"the reply's finish reason is {reason!r}"
        elif not generation.tokens and reason == "stop":
            problem = "the reply has no token ids, not even a stop token"
        if problem:
            raise BackendError("protocol", problem, generation.tokens)
        generation.prompt_tokens = self.prompt_size
        return generation
