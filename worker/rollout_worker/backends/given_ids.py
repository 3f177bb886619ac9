"""Asks vLLM or SGLang for the logprob of each of some given ids. Teachers and the audit use this.

These logprobs are the model's own in every logprob mode: no temperature, cut or grammar applies to a prompt.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollout_schemas.records import Float32Array, Int32Array
from rollout_worker.backends.exchange import (
    LOGPROB_CEILING,
    LOGPROB_FLOOR,
    BackendError,
    ServerSpan,
    decode_reply,
)
from rollout_worker.backends.transport import Transport


class Scored(NamedTuple):
    """`logprobs` has one for each id; the first is 0. `label` is the server's name for its weights."""

    logprobs: Float32Array
    label: str | None


class _Entry(msgspec.Struct, gc=False):
    logprob: float | None


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None
    prompt_logprobs: list[dict[int, _Entry] | None] | None = None
    weight_versions: list[ServerSpan] | None = None


class _VllmReply(msgspec.Struct, gc=False):
    choices: tuple[_Choice]


class _Meta(msgspec.Struct, gc=False):
    finish_reason: dict[str, Any] | None = None
    input_token_logprobs: list[tuple[float | None, int, str | None]] | None = None
    weight_version: str | int | None = None


class _SglangReply(msgspec.Struct, gc=False):
    meta_info: _Meta


_VLLM_DECODER = msgspec.json.Decoder(_VllmReply)
_SGLANG_DECODER = msgspec.json.Decoder(_SglangReply)


async def score_ids(
    transport: Transport, kind: str, ids: Int32Array, model: str, adapter: str | None = None
) -> Scored:
    """Makes one call. Raises `BackendError`: nothing is ever put in a missing value's place."""
    tokens: list[int] = ids.tolist()
    if kind == "sglang":
        values, label = await _ask_sglang(transport, tokens, adapter)
    else:
        values, label = await _ask_vllm(transport, tokens, adapter or model)
    logprobs = np.array([0.0, *values[1:]], np.float64)  # null becomes NaN, which fails both bounds
    is_usable = (logprobs > LOGPROB_FLOOR) & (logprobs <= LOGPROB_CEILING)
    if not is_usable.all():
        index = int(is_usable.argmin())
        shown = "missing" if values[index] is None else f"{values[index]:g}"
        raise BackendError("protocol", f"the logprob of token {index} is {shown}")
    return Scored(logprobs.astype(np.float32), None if label is None else str(label))


async def _ask_vllm(transport: Transport, ids: list[int], model: str) -> tuple[list[float | None], object]:
    body = {
        "model": model,
        "prompt": ids,
        "max_tokens": 1,
        "temperature": 0,
        "prompt_logprobs": 0,
        "return_weight_versions": True,
    }
    payload = await transport.post_in_turn("/v1/completions", msgspec.json.encode(body))
    (choice,) = decode_reply(_VLLM_DECODER, payload).choices
    entries = choice.prompt_logprobs or []
    _require_whole(choice.finish_reason, len(entries), len(ids))
    values = [
        entry[token].logprob if entry and token in entry else None
        for entry, token in zip(entries, ids, strict=True)
    ]
    return values, choice.weight_versions[-1].version if choice.weight_versions else None


async def _ask_sglang(
    transport: Transport, ids: list[int], adapter: str | None
) -> tuple[list[float | None], object]:
    body: dict[str, Any] = {
        "input_ids": ids,
        "sampling_params": {"max_new_tokens": 0, "temperature": 1.0},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    if adapter:
        body["lora_path"] = adapter
    payload = await transport.post_in_turn("/generate", msgspec.json.encode(body))
    meta = decode_reply(_SGLANG_DECODER, payload).meta_info
    triples = meta.input_token_logprobs or []
    _require_whole((meta.finish_reason or {}).get("type"), len(triples), len(ids))
    values = [
        value if echoed == token else None for (value, echoed, _), token in zip(triples, ids, strict=True)
    ]
    return values, meta.weight_version


def _require_whole(finish_reason: object, given: int, wanted: int) -> None:
    if finish_reason == "abort":
        raise BackendError("aborted", "the server aborted the call")
    if given != wanted:
        raise BackendError("protocol", f"the reply has {given} prompt logprobs for {wanted} token ids")
