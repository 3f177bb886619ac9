"""The Responses API. The server renders the prompt, and gives ids in vLLM's fields or in NeMo Gym's."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollout_schemas.records import Int32Array, Message
from rollout_worker.backends.exchange import (
    NO_PENALTIES,
    NOT_FOR_TRAINING,
    BackendError,
    Exchange,
    Generation,
    Target,
    TokenLogprob,
    cached_count,
    checked_ids,
    checked_tokens,
    decode_reply,
    reported_count,
)

Item = dict[str, Any]

# A server that names one of these in a 4xx does not take vLLM's extra fields.
VLLM_ONLY_FIELDS = (
    "enable_response_messages", "cache_salt", "seed", "top_k", "min_p", "repetition_penalty", *NO_PENALTIES,
)  # fmt: skip
# Left out for other servers where they change nothing.
_NEUTRAL = (("top_k", 0), ("top_k", -1), ("min_p", 0), ("repetition_penalty", 1), *NO_PENALTIES.items())
# Left out too for a model that refuses them. Any other value is sent, so that it is never silently ignored.
_PLAIN_SAMPLING = (("temperature", 1), ("top_p", 1))


class ResponsesRequest(NamedTuple):
    """A call to `/v1/responses`. With no `is_finished`, no ids are expected: it is for evaluation."""

    items: list[Item]
    tools: list[dict[str, Any]]
    max_tokens: int
    seed: int
    settings: dict[str, Any]
    template_kwargs: dict[str, Any]
    is_finished: Callable[[Int32Array], bool] | None


class _Tokens(msgspec.Struct):
    tokens: list[int] | None = None


class _ResponseUsage(msgspec.Struct):
    output_tokens: int | None = None
    input_tokens: Any = None
    input_tokens_details: Any = None


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Part(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None
    logprobs: list[TokenLogprob] | None = None


class _Output(msgspec.Struct):
    type: str = "message"
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    prompt_token_ids: list[int] | None = None
    generation_token_ids: list[int] | None = None
    generation_log_probs: list[float | None] | None = None


class _Reply(msgspec.Struct):
    output: list[msgspec.Raw]
    status: str | None = None
    error: Any = None
    incomplete_details: _Incomplete | None = None
    usage: _ResponseUsage | None = None
    input_messages: list[_Tokens] | None = None
    output_messages: list[_Tokens] | None = None


_REPLY, _OUTPUT = msgspec.json.Decoder(_Reply), msgspec.json.Decoder(_Output)


def exchange(request: ResponsesRequest, target: Target) -> Exchange:
    body: dict[str, Any] = {"model": target.model, "input": request.items, "store": False}
    body["max_output_tokens"] = request.max_tokens
    if request.tools:
        body["tools"] = [_flat_tool(tool["function"]) for tool in request.tools]
    if target.takes_vllm_fields:
        body |= NO_PENALTIES | request.settings | {"enable_response_messages": True}
        if target.takes_seed:
            body["seed"] = request.seed
        body["include"] = ["message.output_text.logprobs"]
        # The tools stay in the prompt, but a call comes back as raw text, which alone has logprobs.
        body["tool_choice"] = "none"
        if target.cache_salt:
            body["cache_salt"] = target.cache_salt
        if request.template_kwargs:
            body["chat_template_kwargs"] = request.template_kwargs
    else:
        body |= plain_settings(request.settings, target)
    return Exchange(
        "/v1/responses",
        msgspec.json.encode(body),
        lambda payload: _read(payload, request),
        target.rank_header(),
    )


def plain_settings(settings: dict[str, Any], target: Target) -> dict[str, Any]:
    """The sampling fields for a server that does not take vLLM's."""
    left_out = _NEUTRAL if target.takes_sampling else (*_NEUTRAL, *_PLAIN_SAMPLING)
    return {key: value for key, value in settings.items() if (key, value) not in left_out}


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def input_items(messages: list[Message]) -> Iterator[Item]:
    for message in messages:
        if message["role"] == "tool":
            call_id = message.get("tool_call_id", "")
            yield {"type": "function_call_output", "call_id": call_id, "output": message["content"]}
            continue
        if message["content"] or not message.get("tool_calls"):
            yield {"role": message["role"], "content": message["content"]}
        for call in message.get("tool_calls", ()):
            name, text = call["function"]["name"], arguments_text(call["function"]["arguments"])
            yield {"type": "function_call", "call_id": call.get("id", ""), "name": name, "arguments": text}


def self_contained(items: list[Item]) -> list[Item]:
    """Output items, fit to be sent back to a server that has stored nothing.

    Hidden reasoning is only an id there, which it cannot look up; and the other items' ids refer to it.
    """
    kept = [
        item
        for item in items
        if item.get("type") != "reasoning" or item.get("content") or item.get("encrypted_content")
    ]
    if len(kept) == len(items):
        return items
    return [
        {key: value for key, value in item.items() if key != "id"}
        if item.get("type", "message") != "message"
        else {"role": "assistant", "content": texts_of([item], "message")}
        | ({"phase": item["phase"]} if item.get("phase") else {})
        for item in kept
    ]


def texts_of(items: list[Item], kind: str) -> str:
    """All the text in the output items of one type, such as `message` or `reasoning`."""
    chosen = (item for item in items if item.get("type", "message") == kind)
    parts = (part for item in chosen for part in item.get("content") or item.get("summary") or ())
    return "".join(str(part.get("text") or part.get("refusal") or "") for part in parts)


def _flat_tool(function: dict[str, Any]) -> dict[str, Any]:
    described = {key: function[key] for key in ("name", "description", "parameters")}
    return {"type": "function", **described, "strict": False}


def _read(payload: bytes, request: ResponsesRequest) -> Generation:
    reply = decode_reply(_REPLY, payload)
    generation, usage = _generation(reply, request), reply.usage or _ResponseUsage()
    prompt_ids = generation.prompt_ids
    generation.prompt_tokens = reported_count(usage.input_tokens) if prompt_ids is None else len(prompt_ids)
    generation.cached_tokens = cached_count(usage.input_tokens_details)
    return generation


def _generation(reply: _Reply, request: ResponsesRequest) -> Generation:
    claimed = reply.usage.output_tokens if reply.usage else None
    finish_reason = _finish_reason(reply, claimed or 0)
    outputs = [decode_reply(_OUTPUT, bytes(raw)) for raw in reply.output]
    from_gym = next((output for output in reversed(outputs) if output.generation_token_ids is not None), None)
    parts = [part for output in outputs for part in output.content or ()]
    has_call = any(output.type == "function_call" for output in outputs)
    if finish_reason == "length" and not claimed and all(map(_is_blank, outputs)):
        # This is how NeMo Gym answers a prompt that is too long.
        raise BackendError("context_limit", "the server had no room for a single token")
    is_raw_text = request.is_finished and reply.output_messages and not has_call
    items = None if is_raw_text else [msgspec.json.decode(raw) for raw in reply.output]
    if request.is_finished is None:
        if (claimed or 0) >= request.max_tokens:  # llama.cpp calls this "completed"
            finish_reason = "length"
        return Generation(
            np.empty(0, np.int32), np.empty(0, np.float32), finish_reason, claimed or 0, items=items
        )

    if from_gym:
        prompt_ids, sampled = from_gym.prompt_token_ids, from_gym.generation_token_ids
        given = from_gym.generation_log_probs
    elif reply.input_messages and reply.output_messages:
        prompt_ids, sampled = reply.input_messages[0].tokens, reply.output_messages[0].tokens
        given = [entry.logprob for part in parts for entry in part.logprobs or ()] or None
    else:
        raise BackendError("protocol", f"the reply has no token ids, {NOT_FOR_TRAINING}", claimed or 0)
    # vLLM calls an aborted request "completed". Only a stop token, or a whole call, shows that it was.
    was_cut = sampled is not None and not has_call and not request.is_finished(checked_ids(sampled))
    if finish_reason == "stop" and was_cut:
        raise BackendError("aborted", "the server broke the reply off", len(sampled or ()))
    if sampled and not from_gym and not any(output.type == "message" for output in outputs):
        raise BackendError(
            "protocol",
            'the turn has no text, and /v1/responses then gives no logprobs; kind = "vllm" does',
            len(sampled),
        )
    ids, logprobs = checked_tokens(sampled, given, claimed)
    if not prompt_ids:
        raise BackendError("protocol", "the reply has no prompt token ids", len(ids))
    return Generation(ids, logprobs, finish_reason, len(ids), prompt_ids=checked_ids(prompt_ids), items=items)


def _is_blank(output: _Output) -> bool:
    has_text = any(part.text for part in output.content or ())
    return output.type == "message" and not has_text and not output.generation_token_ids


def _finish_reason(reply: _Reply, tokens: int) -> str:
    cut_by = reply.incomplete_details.reason if reply.incomplete_details else None
    if cut_by == "max_output_tokens" or (cut_by is None and reply.status == "incomplete"):
        return "length"
    if cut_by:
        raise BackendError("protocol", f"the reply is incomplete: {cut_by}", tokens)
    if reply.status == "cancelled":
        raise BackendError("aborted", "the server broke the reply off", tokens)
    if reply.error or reply.status not in (None, "completed"):
        raise BackendError("server_error", f"the reply's status is {reply.status}: {reply.error}", tokens)
    return "stop"
