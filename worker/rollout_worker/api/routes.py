"""The table of routes, from which both the application and its OpenAPI document are made."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from rollout_schemas import GroupRequest, RolloutGroup
from rollout_schemas.replies import (
    Accepted,
    Health,
    Lease,
    LeaseReceipt,
    PauseState,
    Policy,
    RunResult,
    SampleList,
)
from rollout_schemas.requests import (
    AckRequest,
    Body,
    EmptyRequest,
    LeaseRequest,
    PolicyRequest,
    RunRequest,
    ScoreRequest,
)
from rollout_worker.api.handlers import Handlers


class Endpoint(NamedTuple):
    """`replies` gives a type for each status that is not an error; `str` is plain text."""

    method: str
    path: str
    handler: Callable[[Handlers, Request], Awaitable[Response]]
    replies: Mapping[int, Any]
    body: type[Body] | None = None


ENDPOINTS = (
    Endpoint(
        "POST",
        "/v1/groups",
        Handlers.submit,
        {202: Accepted | list[Accepted], 200: RolloutGroup | list[RolloutGroup]},
        GroupRequest,
    ),
    Endpoint("POST", "/v1/leases", Handlers.lease, {200: Lease}, LeaseRequest),
    Endpoint("POST", "/v1/leases/{lease_id}/ack", Handlers.ack, {200: LeaseReceipt}, AckRequest),
    Endpoint("POST", "/v1/leases/{lease_id}/renew", Handlers.renew, {200: LeaseReceipt}, EmptyRequest),
    Endpoint("POST", "/v1/leases/{lease_id}/release", Handlers.release, {200: LeaseReceipt}, EmptyRequest),
    Endpoint("GET", "/v1/groups/{group_id}", Handlers.read_group, {200: RolloutGroup}),
    Endpoint("DELETE", "/v1/groups/{group_id}", Handlers.cancel_group, {200: RolloutGroup}),
    Endpoint("GET", "/v1/groups/{group_id}/samples", Handlers.read_samples, {200: SampleList}),
    Endpoint("POST", "/v1/score", Handlers.score, {200: RolloutGroup}, ScoreRequest),
    Endpoint("POST", "/run", Handlers.run, {200: RunResult}, RunRequest),
    Endpoint("GET", "/v1/policy", Handlers.read_policy, {200: Policy}),
    Endpoint("PUT", "/v1/policy", Handlers.set_policy, {200: Policy}, PolicyRequest),
    Endpoint("POST", "/v1/pause", Handlers.pause, {200: PauseState}, EmptyRequest),
    Endpoint("POST", "/v1/resume", Handlers.resume, {200: PauseState}, EmptyRequest),
    Endpoint("GET", "/v1/stats", Handlers.stats, {200: dict[str, Any]}),
    Endpoint("GET", "/metrics", Handlers.metrics, {200: str}),
    Endpoint("GET", "/healthz", Handlers.healthz, {200: Health}),
    Endpoint("GET", "/readyz", Handlers.readyz, {200: Health}),
)
