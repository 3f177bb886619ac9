"""The OpenAPI document: FastAPI describes the routes and requests, and msgspec the replies."""

import json
from collections.abc import Collection, Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter
from fastapi.openapi.utils import get_openapi

from rollout_schemas.records import Record
from rollout_schemas.replies import ErrorReply
from rollout_worker.api.auth import OPEN_PATHS
from rollout_worker.api.replies import MSGPACK
from rollout_worker.api.routing import RecordRoute

Json = dict[str, Any]

_DESCRIPTION = """\
Collects scored rollouts for reinforcement learning. A *rollout* is one attempt by the model at a prompt, \
and a *group* is all rollouts of one prompt. A trainer submits groups, *leases* those that are ready, and \
acknowledges the lease once it has them.

Request bodies are JSON, whatever their content type says, and may be gzipped. No body counts as `{}`. With \
`Accept: application/msgpack` a reply has the same fields, but token ids, masks and logprobs are \
little-endian int32 or float32 bytes.
"""

# The request fields that were released with a `default`. Any other's is given in its description.
_RELEASED_DEFAULTS = {
    "ChatFunction": ("arguments",),
    "GivenCompletion": ("model_version",),
    "GroupRequest": ("data", "n"),
    "LeaseRequest": ("max_groups", "min_groups", "wait_s", "ttl_s"),
    "Sampling": (
        "max_tokens",
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "repetition_penalty",
        "stop",
        "extra",
    ),
    "ScoreRequest": ("data",),
}


def openapi_document(routers: Sequence[APIRouter]) -> Json:
    routes = [route for router in routers for route in router.routes if isinstance(route, RecordRoute)]
    document = get_openapi(
        title="rollout-worker", version=version("rollout-worker"), description=_DESCRIPTION, routes=routes
    )
    kinds = [ErrorReply, *(kind for route in routes for kind in route.reply_types.values())]
    schemas, replies = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    reply_schemas = dict(zip(kinds, schemas, strict=True))
    for route in routes:
        for method in route.methods or ():
            _complete(document["paths"][route.path][method.lower()], route, reply_schemas)
    for record in Record.__subclasses__():
        if schema := replies.get(record.__name__):
            schema["required"] = _always_sent(record, schema["properties"])
    requests = document["components"]["schemas"]
    del requests["HTTPValidationError"], requests["ValidationError"]  # FastAPI's form of error is never sent
    for name, schema in requests.items():
        _describe_defaults(schema.get("properties", {}), kept=_RELEASED_DEFAULTS.get(name, ()))
    document["components"] = {
        "schemas": dict(sorted({**requests, **replies}.items())),
        "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
    }
    return document


def _describe_defaults(properties: Json, kept: Collection[str]) -> None:
    """Generated clients must send each field with a `default`, so a new one would break their programs."""
    for name, field in properties.items():
        if "default" in field and name not in kept:
            field["description"] += f" Default: `{json.dumps(field.pop('default'))}`."


def _always_sent(record: type[Record], properties: Json) -> list[str]:
    """A record's defaults are for old data. Only `omit_defaults` leaves a field out, while it is empty."""
    if not record.__struct_config__.omit_defaults:
        return list(properties)
    optional = [name for name, field in properties.items() if field.get("default", 0) in (None, {}, [])]
    for name in optional:
        del properties[name]["default"]  # generated clients take a field with a default to be there
    return [name for name in properties if name not in optional]


def _complete(operation: Json, route: RecordRoute, reply_schemas: dict[Any, Json]) -> None:
    responses = operation["responses"]
    responses.pop("422", None)
    for status, kind in route.reply_types.items():
        form = {"schema": reply_schemas[kind]}
        responses[str(status)]["content"] = {"application/json": form, MSGPACK: form}
    responses["default"] = {
        "description": "The request was refused.",
        "content": {"application/json": {"schema": reply_schemas[ErrorReply]}},
    }
    operation["security"] = [] if route.path in OPEN_PATHS else [{"apiKey": []}, {}]
    if model := route.body_model:
        operation["requestBody"]["required"] = any(item.is_required() for item in model.model_fields.values())
