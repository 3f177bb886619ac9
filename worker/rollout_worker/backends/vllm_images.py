"""vLLM's `/inference/v1/generate`, for a prompt with images.

The server is sent one placeholder for each image, and says what it has expanded them to. It would expand
those ids again, so a prompt is kept in both forms: one to send, and one to record.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from rollout_schemas.records import ImageSpan, Int32Array
from rollout_worker.backends.exchange import (
    NO_PENALTIES,
    BackendError,
    ChoiceLogprobs,
    Exchange,
    Generation,
    ServerSpan,
    Target,
    TokenRequest,
    cached_count,
    checked_ids,
    checked_tokens,
    decode_reply,
)
from rollout_worker.backends.image_body import body_with_images

PATH = "/inference/v1/generate"


class ExpandedPrompt:
    """A prompt as the model sees it. What is added with images stays open until a server has expanded it."""

    def __init__(self, ids: Int32Array, spans: Sequence[ImageSpan] = ()) -> None:
        self.ids, self.spans = ids, list(spans)
        self.last_expansion: tuple[Int32Array, Int32Array] | None = None  # as sent, and as seen
        self._open_ids: Int32Array | None = None
        self._open_hashes: Sequence[str] = ()

    @property
    def hashes(self) -> list[str]:
        return [*(span.sha256 for span in self.spans), *self._open_hashes]

    def add(self, ids: Int32Array, hashes: Sequence[str] = ()) -> None:
        if hashes:
            self._open_ids, self._open_hashes = ids, hashes
        elif len(ids):
            assert self._open_ids is None
            self.ids = np.concatenate([self.ids, ids])

    def problem_with(self, seen: Int32Array, places: list[tuple[int, int]]) -> str | None:
        """Why the server's prompt, with these offsets and lengths of images, is not this one."""
        known, hashes = len(self.ids), self.hashes
        if len(places) != len(hashes):
            return f"the server placed {len(places)} images, but {len(hashes)} were sent"
        earlier, later = places[: len(self.spans)], places[len(self.spans) :]
        if not np.array_equal(seen[:known], self.ids) or earlier != [
            (span.offset, span.length) for span in self.spans
        ]:
            return "the server's prompt does not begin with the ids of the earlier turns"
        end, texts = known, []
        for offset, length in later:
            if offset < end or length < 1 or offset + length > len(seen):
                return "the server placed an image outside the new part of the prompt"
            texts.append(seen[end:offset])
            end = offset + length
        sent = self.ids[:0] if self._open_ids is None else self._open_ids
        if not _is_same_text(sent, [*texts, seen[end:]]):
            return "the server changed the prompt's text around the images"
        return None

    def confirm(self, seen: Int32Array, places: Sequence[tuple[int, int]]) -> None:
        if self._open_ids is not None:
            self.last_expansion = self._open_ids, seen[len(self.ids) :].copy()
        self.spans = [ImageSpan(sha256, *place) for sha256, place in zip(self.hashes, places, strict=True)]
        self.ids, self._open_ids, self._open_hashes = seen, None, ()


def _is_same_text(sent: Int32Array, texts: list[Int32Array]) -> bool:
    """Whether `sent` is these texts with a placeholder between each two.

    A token that touches an image may differ: Gemma 3 joins its own line breaks to those that it finds there.
    """
    starts = {0}  # where in `sent` the next text may start
    for number, text in enumerate(texts):
        is_first, is_last = number == 0, number == len(texts) - 1
        inner = text[(not is_first) : max(0, len(text) - (not is_last))]
        ends = {at + len(inner) for at in starts if np.array_equal(sent[at : at + len(inner)], inner)}
        starts = ends if is_last else {end + skipped for end in ends for skipped in (1, 2, 3)}
    return len(sent) in starts


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: ChoiceLogprobs | None = None
    weight_versions: list[ServerSpan] | None = None


class _Place(msgspec.Struct, gc=False):
    offset: int
    length: int


class _Reply(msgspec.Struct, gc=False):
    choices: list[_Choice]
    prompt_token_ids: list[int] | None = None
    mm_placeholders: dict[str, list[_Place]] | None = None
    usage: dict[str, Any] | None = None


_DECODER = msgspec.json.Decoder(_Reply)


def exchange(
    request: TokenRequest, target: Target, prompt: ExpandedPrompt, images: Mapping[str, bytes]
) -> Exchange:
    """The generation has `prompt_ids` and `image_places`, unless it was aborted before it began."""
    if target.kind != "vllm":
        raise BackendError("rejected", f'a backend of kind = "{target.kind}" cannot take images')
    settings = {**NO_PENALTIES, **request.settings, "max_tokens": request.max_tokens, "logprobs": 0}
    body = {
        "model": target.model,
        "token_ids": msgspec.Raw(request.prompt_json),
        "sampling_params": settings | {"seed": request.seed} if target.takes_seed else settings,
        "return_token_ids": True,
    }
    if target.cache_salt:
        body["cache_salt"] = target.cache_salt
    return Exchange(
        PATH,
        body_with_images(body, prompt.hashes, images),
        lambda payload: _read(payload, request, prompt, target.max_context),
        target.rank_header(),
        request.asked_tokens,
    )


def _read(payload: bytes, request: TokenRequest, prompt: ExpandedPrompt, context: int | None) -> Generation:
    reply = decode_reply(_DECODER, payload)
    if len(reply.choices) != 1:
        raise BackendError("protocol", f"the reply has {len(reply.choices)} choices, not 1")
    choice, usage = reply.choices[0], reply.usage or {}
    entries = choice.logprobs.content if choice.logprobs else None
    ids, logprobs = checked_tokens(
        choice.token_ids, (entries and [item.logprob for item in entries]) or None, None
    )
    generation = Generation(ids, logprobs, str(choice.finish_reason), len(ids), choice.weight_versions)
    generation.cached_tokens = cached_count(usage.get("prompt_tokens_details"))
    request.check(generation, None)
    if generation.finish_reason == "abort" and not generation.tokens:
        return generation
    if reply.prompt_token_ids is None:
        raise BackendError("protocol", "the reply has no prompt_token_ids; upgrade vLLM", generation.tokens)
    seen = checked_ids(reply.prompt_token_ids)
    places = [(place.offset, place.length) for place in (reply.mm_placeholders or {}).get("image", ())]
    if problem := prompt.problem_with(seen, places):
        raise BackendError("protocol", problem, generation.tokens)
    generation.prompt_ids, generation.prompt_tokens, generation.image_places = seen, len(seen), places
    if context is not None and len(seen) + generation.tokens > context:
        _cut_to_fit(generation, context - len(seen), context)
    return generation


def _cut_to_fit(generation: Generation, room_tokens: int, context: int) -> None:
    """A new image's size is known only now, and the server's own context may be the larger."""
    if room_tokens <= 0:
        problem = (
            f"with its images the prompt has {context - room_tokens} tokens; the context holds {context}"
        )
        raise BackendError("context_limit", problem, generation.tokens)
    generation.ids, generation.logprobs = generation.ids[:room_tokens], generation.logprobs[:room_tokens]
    generation.tokens, generation.finish_reason = room_tokens, "length"
    generation.server_spans = generation.server_spans and [
        ServerSpan(span.version, span.start, min(span.end, room_tokens))
        for span in generation.server_spans
        if span.start < room_tokens
    ]
