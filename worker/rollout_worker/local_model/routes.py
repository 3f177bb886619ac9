"""The local model's HTTP routes, with vLLM's paths and reply shapes."""

import asyncio
import hmac
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rollout_worker.local_model.completion import Completion
from rollout_worker.local_model.engine import Engine
from rollout_worker.local_model.model import Model
from rollout_worker.local_model.protocol import (
    CompletionRequest,
    LabelRequest,
    PauseQuery,
    ReloadRequest,
    StatusError,
    TokenizeRequest,
)
from rollout_worker.local_model.weights import Weights

_MAX_BODY_BYTES = 32 * 2**20


class Routes:
    def __init__(self, model: Model, weights: Weights, name: str, api_key: str | None) -> None:
        self._model = model
        self._name = name
        self._api_key = api_key
        self._weights = weights
        self._engine = Engine(model, weights)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/load", self._load)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/pause", self._pause)
        app.router.add_post("/resume", self._resume)
        app.router.add_get("/is_paused", self._is_paused)
        app.router.add_post("/collective_rpc", self._reload_weights)
        app.router.add_post("/update_weight_version", self._relabel_weights)
        app.router.add_get("/weight_info", self._weight_info)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_caller(request)
            return await handler(request)
        except StatusError as refusal:
            return _error(refusal.status, str(refusal))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return _error(400, str(error))
        except web.HTTPClientError as error:
            return _error(error.status, error.reason)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _load(self, _: web.Request) -> web.Response:
        return _json({"server_load": self._engine.rows_in_use})

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": self._name, "object": "model", "max_model_len": self._model.max_context}
        return _json({"object": "list", "data": [card]})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=TokenizeRequest)
        self._check_name(body.model)
        ids = self._model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens).ids
        return _json({"count": len(ids), "max_model_len": self._model.max_context, "tokens": ids})

    async def _complete(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=CompletionRequest)
        self._check_name(body.model)
        body.check(self._model.vocab_size, self._model.max_context)
        completion = Completion(body, self._model)
        self._engine.submit(completion)
        # A closed connection cancels this handler, and so the outcome.
        finish_reason = await asyncio.wrap_future(completion.outcome)

        read, written = len(body.prompt), len(completion.token_ids)
        choice = {
            "index": 0,
            "text": completion.text(),
            "finish_reason": finish_reason,
            "token_ids": completion.token_ids if body.return_token_ids else None,
            "logprobs": None if body.logprobs is None else {"token_logprobs": completion.logprobs},
            "weight_versions": completion.spans if body.return_weight_versions else None,
        }
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return _json({"object": "text_completion", "model": self._name, "choices": [choice], "usage": usage})

    async def _pause(self, request: web.Request) -> web.Response:
        query = msgspec.convert(dict(request.query), PauseQuery, strict=False)
        await asyncio.wrap_future(self._engine.pause(query.mode))
        return _json({"status": "paused"})

    async def _resume(self, _: web.Request) -> web.Response:
        await asyncio.wrap_future(self._engine.resume())
        return _json({"status": "resumed"})

    async def _is_paused(self, _: web.Request) -> web.Response:
        return _json({"is_paused": self._engine.pause_mode is not None})

    async def _reload_weights(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=ReloadRequest)
        await asyncio.wrap_future(self._engine.load_weights(Path(body.kwargs.weights_path)))
        return _json({"results": [None]})

    async def _relabel_weights(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=LabelRequest)
        await asyncio.wrap_future(self._engine.relabel_weights(body.new_version))
        return _json({"success": True, "new_version": body.new_version})

    async def _weight_info(self, _: web.Request) -> web.Response:
        return _json({"weight_version": self._weights.label})

    def _check_caller(self, request: web.Request) -> None:
        # A page in a browser can reach loopback, directly or under a DNS name that it has rebound.
        if "Origin" in request.headers or request.host.partition(":")[0] not in ("127.0.0.1", "localhost"):
            raise StatusError(403, "call 127.0.0.1 or localhost, and not from a web page")
        header = request.headers.get("Authorization", "")
        given, expected = (text.encode(errors="replace") for text in (header, f"Bearer {self._api_key}"))
        if self._api_key and not hmac.compare_digest(given, expected):
            raise StatusError(401, "the API key is missing or wrong")

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise StatusError(404, f"The model `{name}` does not exist. This server has `{self._name}`.")


def _json(body: dict[str, Any], status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return _json({"error": {"message": message, "code": status}}, status)
