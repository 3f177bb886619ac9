"""The bodies that the worker answers with, besides the records themselves."""

from typing import Any, TypedDict

from rollout_schemas.records import Record, RolloutGroup, RolloutSample, Status
from rollout_schemas.samples import to_samples


class Accepted(Record):
    group_id: str
    status: Status


class SampleList(Record):
    samples: list[RolloutSample]


class Lease(Record):
    """Groups on loan until they are acknowledged. With nothing ready, `lease_id` is null.

    `done` says that the task feed has ended, and that no group is left.
    """

    lease_id: str | None
    groups: list[RolloutGroup]
    done: bool = False

    def samples(self) -> list[RolloutSample]:
        return [sample for group in self.groups for sample in to_samples(group)]


class LeaseReceipt(Record):
    """The groups that an ack, renewal or release applied to: not those that went stale or were cancelled."""

    lease_id: str
    group_ids: list[str]


class RunResult(TypedDict):
    """A NeMo Gym result, beside the row's other keys. With `mask_sample`, `reward` only holds the place."""

    responses_create_params: dict[str, Any]
    response: dict[str, Any]
    reward: float
    mask_sample: bool
    failure_kind: str | None
    failure_reason: str | None


class Policy(Record):
    version: int
    model: str


class PauseState(Record):
    paused: bool


class Health(Record):
    status: str


class ErrorDetail(Record):
    code: str
    message: str
    field: str | None


class ErrorReply(Record):
    error: ErrorDetail
