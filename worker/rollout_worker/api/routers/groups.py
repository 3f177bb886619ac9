"""Submitting, scoring, reading and cancelling groups."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Body, Path, Query, Request, Response
from pydantic import BeforeValidator, Field, SkipValidation

from rollout_schemas import GroupRequest, RolloutGroup
from rollout_schemas.records import Purpose, Status
from rollout_schemas.replies import Accepted, GroupPage, SampleList
from rollout_schemas.requests import ScoreRequest
from rollout_worker.api.bodies import validated
from rollout_worker.api.group_replies import Choice, GroupReplies, watching_caller
from rollout_worker.api.replies import reply
from rollout_worker.api.routing import new_router
from rollout_worker.api.trace_header import TRACEPARENT_DOCS, caller_span
from rollout_worker.api.traffic import TrainerChannel, counted_as
from rollout_worker.errors import Refusal
from rollout_worker.service.admission import Admission
from rollout_worker.service.coordinator import Coordinator
from rollout_worker.service.handover import Handover
from rollout_worker.service.trace_context import TraceContext
from rollout_worker.store import listing
from rollout_worker.store.groups import Submission

T = TypeVar("T")

_ITEMS_AT_ONCE = 64
_PAGE_GROUPS = 100
_BLANK_IS_UNSET = BeforeValidator(lambda given: None if given == "" else given)
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_EXAMPLE = {"prompt": "What is 2 + 3?", "n": 4, "data": {"answer": "5"}}


def _flag(given: object) -> bool:
    if (flag := _FLAGS.get(str(given).lower())) is None:
        raise ValueError("must be true or false")
    return flag


def _submit_channel(request: Request) -> TrainerChannel:
    return "wait" if _FLAGS.get(request.query_params.get("wait", "").lower()) else "submit"


GroupId = Annotated[str, Path(description="The group's id.")]
Wait = Annotated[
    bool,
    BeforeValidator(_flag),
    Query(description="Answer with the finished groups. They then count as delivered, and are never leased."),
]
StatusFilter = Annotated[Status | None, _BLANK_IS_UNSET, Query(description="Only groups with this status.")]
TaskFilter = Annotated[str | None, _BLANK_IS_UNSET, Query(description="Only groups with this `task_id`.")]
PurposeFilter = Annotated[
    Purpose | None, _BLANK_IS_UNSET, Query(description="Only groups with this purpose.")
]
Limit = Annotated[
    Annotated[int, Field(ge=1, le=1000)] | None,
    _BLANK_IS_UNSET,
    Query(
        description=f"The most groups on the page; {_PAGE_GROUPS} by default. Large requests make it shorter."
    ),
]
After = Annotated[
    Annotated[str, Field(pattern="^[0-9]{1,18}$")] | None,
    _BLANK_IS_UNSET,
    Query(description="The `next` of the page before."),
]
# The handler validates it, so that a list is measured first and then read an item at a time.
OneOrMany = Annotated[SkipValidation[GroupRequest | list[GroupRequest]], Body(examples=[_EXAMPLE])]


def group_router(
    coordinator: Coordinator, replies: GroupReplies, admission: Admission, max_list_size: int
) -> APIRouter:
    router = new_router("Groups")

    def once_finished(request: Request, submissions: list[Submission]) -> Choice:
        async def wait(handover: Handover) -> None:
            with watching_caller(request) as caller_left:
                await coordinator.hand_over_finished(
                    handover, [item.spec for item in submissions], caller_left
                )

        return wait

    @router.post(
        "/v1/groups",
        response_model=RolloutGroup | list[RolloutGroup],
        response_description="With `wait=true`: the finished group, or a list of them.",
        responses={202: {"model": Accepted | list[Accepted], "description": "The groups are on disk."}},
        openapi_extra=TRACEPARENT_DOCS,
    )
    @counted_as(_submit_channel)
    async def submit(request: Request, body: OneOrMany, wait: Wait = False) -> Response:
        """Accept one group, or a list of them: all or none."""
        if is_list := isinstance(body, list):
            submissions = await _admit_all(body, caller_span(request), admission, max_list_size)
        else:
            submissions = [admission.admit(validated(body, GroupRequest), caller_span(request))]
        accepted = await coordinator.submit(submissions, is_direct=wait)
        if not wait:
            return reply(request, accepted if is_list else accepted[0], 202)
        finished = once_finished(request, submissions)
        if is_list:
            return replies.groups(request, finished, lambda _, groups: groups)
        return replies.group(request, finished)

    @router.get("/v1/groups", response_model=GroupPage)
    async def list_groups(
        request: Request,
        status: StatusFilter = None,
        task_id: TaskFilter = None,
        purpose: PurposeFilter = None,
        limit: Limit = None,
        after: After = None,
    ) -> Response:
        """List the stored groups a page at a time, without their completions."""
        wanted = listing.GroupFilter(status, task_id, purpose)
        page = await coordinator.store.run(listing.page, wanted, int(after or 0), limit or _PAGE_GROUPS)
        return reply(request, page)

    @router.get("/v1/groups/{group_id}", response_model=RolloutGroup)
    @counted_as("read")
    async def read_group(request: Request, group_id: GroupId) -> Response:
        """Read a group. Its completions are empty until it has finished."""
        return replies.group(request, _as_it_is(group_id))

    @router.delete("/v1/groups/{group_id}", response_model=RolloutGroup)
    async def cancel_group(request: Request, group_id: GroupId) -> Response:
        """Cancel a group. One that is already final stays as it is."""
        await coordinator.cancel(group_id)
        return replies.group(request, _as_it_is(group_id))

    @router.get("/v1/groups/{group_id}/samples", response_model=SampleList)
    @counted_as("samples")
    async def read_samples(request: Request, group_id: GroupId) -> Response:
        """Read a group's training samples. Only a ready, leased or delivered group has any."""
        return replies.samples(request, _as_it_is(group_id))

    @router.post("/v1/score", response_model=RolloutGroup, openapi_extra=TRACEPARENT_DOCS)
    @counted_as("score")
    async def score(request: Request, body: ScoreRequest) -> Response:
        """Score and store a group that was generated elsewhere. It is the caller's, and never leased."""
        submission = admission.admit_for_scoring(body, caller_span(request))
        await coordinator.submit([submission], is_direct=True)
        return replies.group(request, once_finished(request, [submission]))

    return router


def _as_it_is(group_id: str) -> Choice:
    async def fetch(handover: Handover) -> None:
        handover.groups = [await handover.fetch(group_id)]

    return fetch


async def _admit_all(
    items: Any, caller: TraceContext | None, admission: Admission, max_list_size: int
) -> list[Submission]:
    if len(items) > max_list_size:
        raise Refusal(
            "too_large",
            f"a list holds at most server.max_pending_groups = {max_list_size} requests, "
            f"and this has {len(items)}; send it in parts",
        )
    submissions: list[Submission] = []
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        if start:
            await asyncio.sleep(0)  # a long list must not hold the rollouts up
        # A step at a time for them all, which suits the processor's caches far better than an item at a time.
        requests, invalid = _until_refused(
            lambda item: validated(item, GroupRequest), items[start : start + _ITEMS_AT_ONCE], start
        )
        admitted, refused = _until_refused(lambda request: admission.admit(request, caller), requests, start)
        if first := refused or invalid:  # admission saw only the items before the invalid one
            raise first
        submissions += admitted
    return submissions


def _until_refused(step: Callable[[Any], T], items: list[Any], start: int) -> tuple[list[T], Refusal | None]:
    """The results before the first refusal, and that refusal. It names its item, counted from `start`."""
    results: list[T] = []
    for index, item in enumerate(items, start):
        try:
            results.append(step(item))
        except Refusal as refusal:
            field = f"{index}.{refusal.field}" if refusal.field else str(index)
            return results, Refusal(refusal.code, f"item {index}: {refusal}", field)
    return results, None
