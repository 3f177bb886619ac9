"""A request once the config has filled its gaps. This is what is stored, and what an executor runs."""

from collections.abc import MutableMapping
from typing import Any

import msgspec

from rollout_schemas.records import Message, Purpose, RolloutCompletion, RolloutGroup, Status


class GroupSpec(msgspec.Struct, frozen=True, kw_only=True):
    group_id: str
    task_id: str | None
    prompt: list[Message]
    n: int
    sampling: dict[str, Any]
    max_turns: int
    data: dict[str, Any]
    tools: list[str]  # the environment's too
    rewards: list[str]
    environment: str | None
    eval_only: bool  # it has no token ids
    given: list[RolloutCompletion] = []  # generated elsewhere, and only to be scored
    continue_final_message: bool = False
    agent: str | None = None
    traceparent: str | None = None  # a valid W3C header, which each call to a model server carries
    caller_traceparent: str | None = None  # the trainer's header, which is the parent of the group's span
    purpose: Purpose = "train"
    teacher: str | None = None
    # Files by hash: the prompt's, and those that a run adds. The store keeps them apart from the rest.
    images: MutableMapping[str, bytes] = {}

    @property
    def is_eval(self) -> bool:
        return self.purpose == "eval"

    @property
    def trace_id(self) -> str | None:
        return self.traceparent.split("-")[1] if self.traceparent else None

    def group(
        self,
        status: Status,
        reason: str | None,
        completions: list[RolloutCompletion],
        metrics: dict[str, float | None],
    ) -> RolloutGroup:
        return RolloutGroup(
            group_id=self.group_id,
            task_id=self.task_id,
            status=status,
            reason=reason,
            prompt=self.prompt,
            data=self.data,
            sampling=self.sampling,
            max_turns=self.max_turns or None,
            tools=self.tools,
            rewards=self.rewards,
            environment=self.environment,
            agent=self.agent,
            teacher=self.teacher,
            eval_only=self.eval_only or self.is_eval,
            purpose=self.purpose,
            completions=completions,
            metrics=metrics,
            trace_id=self.trace_id,
        )
