"""Chat Completions. The server renders the prompt, and gives ids in vLLM's fields or in NeMo RL's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollout_schemas.records import Int32Array, Message
from rollout_worker.backends.exchange import (
    NO_PENALTIES,
    BackendError,
    ChoiceLogprobs,
    Exchange,
    Generation,
    ServerSpan,
    Target,
    cached_count,
    checked_ids,
    checked_tokens,
    decode_reply,
    reported_count,
)
from rollout_worker.backends.responses import Item, arguments_text, plain_settings

_TOKEN_FIELDS = {
    "logprobs": True,
    "top_logprobs": 0,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,  # NeMo RL's switch for its own fields
    "return_weight_versions": True,
}


class ChatRequest(NamedTuple):
    """A call to `/v1/chat/completions`. Without `wants_ids` it is for evaluation.

    `prefix` is the ids so far. Without `sends_limit`, only the end of the context cuts the reply.
    """

    messages: list[Item]
    tools: list[dict[str, Any]]
    max_tokens: int
    seed: int
    settings: dict[str, Any]
    template_kwargs: dict[str, Any]
    wants_ids: bool
    prefix: Int32Array | None = None
    sends_limit: bool = True


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Part(msgspec.Struct):
    text: str | None = None


class ParsedMessage(msgspec.Struct):
    """A reply as the server has parsed it, which is all that evaluation has to go on."""

    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text or "" for part in self.content)
        return self.content or self.refusal or ""


class _NemoTokens(msgspec.Struct, gc=False):
    prompt_token_ids: list[int] | None = None
    generation_token_ids: list[int] | None = None
    generation_log_probs: list[float | None] | None = None


class _Choice(msgspec.Struct, gc=False):
    message: msgspec.Raw
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: ChoiceLogprobs | None = None
    weight_versions: list[ServerSpan] | None = None


class _Usage(msgspec.Struct, gc=False):
    completion_tokens: int | None = None
    prompt_tokens: Any = None
    prompt_tokens_details: Any = None


class _Reply(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None


_REPLY, _NEMO_TOKENS = msgspec.json.Decoder(_Reply), msgspec.json.Decoder(_NemoTokens)
_PARSED, _ITEM = msgspec.json.Decoder(ParsedMessage), msgspec.json.Decoder(Item)


def exchange(request: ChatRequest, target: Target) -> Exchange:
    if target.takes_vllm_fields:
        body = NO_PENALTIES | request.settings
        body["top_k"] = body.get("top_k") or -1  # the only "off" that NeMo RL takes
        if target.takes_seed:
            body["seed"] = request.seed
    else:
        body = plain_settings(request.settings, target)
    body |= {"model": target.model, "messages": request.messages}
    if request.sends_limit:
        # Hosted reasoning models refuse the old name, and some other servers ignore the new one.
        body["max_tokens" if target.takes_sampling else "max_completion_tokens"] = request.max_tokens
    if request.tools:
        body["tools"] = request.tools
    if request.template_kwargs:
        body["chat_template_kwargs"] = request.template_kwargs
    if request.wants_ids:
        body |= _TOKEN_FIELDS
        if request.tools:  # they stay in the prompt, and the server needs no parser for calls
            body["tool_choice"] = "none"
        if target.cache_salt:
            body["cache_salt"] = target.cache_salt
        if request.prefix is not None:  # NeMo RL starts the prompt with it, and vLLM ignores it
            body["required_prefix_token_ids"] = request.prefix.tolist()
    return Exchange(
        "/v1/chat/completions",
        msgspec.json.encode(body),
        lambda payload: _read(payload, request),
        target.rank_header(),
    )


def input_messages(messages: list[Message]) -> Iterator[Item]:
    for message in messages:
        item = dict(message)
        if calls := item.pop("tool_calls", None):
            item["tool_calls"] = [_with_text_arguments(call) for call in calls]
        if reasoning := item.get("reasoning_content"):
            item["reasoning"] = reasoning  # vLLM's name for it from 0.16
        yield item


def _with_text_arguments(call: Item) -> Item:
    function = call["function"] | {"arguments": arguments_text(call["function"]["arguments"])}
    return {"id": "", "type": "function", **call, "function": function}


def _read(payload: bytes, request: ChatRequest) -> Generation:
    reply = decode_reply(_REPLY, payload)
    if len(reply.choices) != 1:
        raise BackendError("protocol", f"the reply has {len(reply.choices)} choices, not 1")
    choice, usage = reply.choices[0], reply.usage or _Usage()
    tokens = reported_count(usage.completion_tokens) or len(choice.token_ids or ())
    finish_reason = _finish_reason(choice.finish_reason, tokens)
    if request.wants_ids:
        generation = _with_ids(reply, usage, finish_reason, request.max_tokens)
    else:
        decode_reply(_PARSED, bytes(choice.message))
        generation = Generation(np.empty(0, np.int32), np.empty(0, np.float32), finish_reason, tokens)
        generation.items = [decode_reply(_ITEM, bytes(choice.message))]
        generation.prompt_tokens = reported_count(usage.prompt_tokens)
    generation.cached_tokens = cached_count(usage.prompt_tokens_details)
    return generation


def _finish_reason(given: str | None, tokens: int) -> str:
    if given in ("stop", "tool_calls"):
        return "stop"
    if given in ("length", "repetition"):
        return given
    if given == "abort":  # the server renders the prompt, so the turn cannot go on from these ids
        raise BackendError("aborted", "the server broke the reply off", tokens)
    problem = f"the reply's finish reason is {given!r}"
    raise BackendError("server_error" if given == "error" else "protocol", problem, tokens)


def _with_ids(reply: _Reply, usage: _Usage, finish_reason: str, max_tokens: int) -> Generation:
    (choice,) = reply.choices
    nemo = decode_reply(_NEMO_TOKENS, bytes(choice.message))
    prompt_ids, sampled = reply.prompt_token_ids, choice.token_ids
    if nemo.generation_token_ids is None:
        entries = choice.logprobs.content if choice.logprobs else None
        given = None if entries is None else [entry.logprob for entry in entries]
    else:
        prompt_ids, sampled = nemo.prompt_token_ids, nemo.generation_token_ids
        given = nemo.generation_log_probs
    ids, logprobs = checked_tokens(sampled, given, usage.completion_tokens)

    def unusable(problem: str) -> BackendError:
        return BackendError("protocol", problem, len(ids))

    if not prompt_ids:
        raise unusable("the reply has no prompt token ids")
    if choice.token_ids not in (None, sampled) or reply.prompt_token_ids not in (None, prompt_ids):
        raise unusable("the reply gives its token ids twice, and they differ")
    if usage.prompt_tokens not in (None, len(prompt_ids)):
        raise unusable(
            f"the reply has {len(prompt_ids)} prompt ids, but its usage says {usage.prompt_tokens}"
        )
    if len(ids) > max_tokens:
        raise unusable(f"the reply has {len(ids)} tokens, and max_tokens is {max_tokens}")
    if not len(ids):
        if finish_reason == "length":
            raise BackendError("context_limit", "the server had no room for a single token")
        raise unusable("the reply has no token ids, not even a stop token")
    generation = Generation(ids, logprobs, finish_reason, len(ids), choice.weight_versions)
    generation.prompt_ids, generation.prompt_tokens = checked_ids(prompt_ids), len(prompt_ids)
    return generation
