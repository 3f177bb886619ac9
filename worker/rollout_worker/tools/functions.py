"""Tools, and the running of one call."""

import copy
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from rollout_schemas.records import ToolCallRecord, ToolFailure
from rollout_worker.failures import CallError, Failure, FailureKind, was_cut
from rollout_worker.images import Parts
from rollout_worker.isolation.calls import Call
from rollout_worker.isolation.outcomes import as_shown
from rollout_worker.isolation.threads import OwnThread, Threads

# Takes a call's arguments; returns the result as the model reads it, and whether that was cut.
Invoke = Callable[[dict[str, Any]], Awaitable[tuple[str | Parts, bool]]]

# A record has fewer kinds. All the others are its "error".
_RECORDED_AS: Mapping[FailureKind, ToolFailure] = {
    "bad_call": "bad_call",
    "unknown_tool": "unknown_tool",
    "timeout": "timeout",
}


class Tool(NamedTuple):
    """Something that the model can call. `invoke` raises `CallError`.

    `metrics_label` stands in for a name that came with a task, and so could be anything.
    """

    schema: dict[str, Any]
    invoke: Invoke
    metrics_label: str | None = None
    timeout_is_model_fault: bool = True

    def blames_model(self, kind: FailureKind) -> bool:
        """A tool that raises has been run on what the model wrote, and has turned that down."""
        return kind in ("raised", "bad_call") or (kind == "timeout" and self.timeout_is_model_fault)


def own_copy(fields: dict[str, Any]) -> dict[str, Any]:
    """For users' code, so that the record stays as it was. A plain deep copy is many times slower."""
    return {key: copy.deepcopy(item) if type(item) in (list, dict) else item for key, item in fields.items()}


def start_tool(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    max_chars: int,
    takes_images: bool,
    threads: Threads | OwnThread | None,
) -> Call[tuple[str | Parts, bool]]:
    own = own_copy(arguments)
    return Call(lambda: function(**own), lambda result: as_shown(result, max_chars, takes_images), threads)


def cut_to_fit(record: ToolCallRecord, room_chars: int) -> None:
    """Cut a result to what is left of its turn's output limit, unless the mark would make it longer."""
    size_chars, shown = len(record.result), max(room_chars, 0)
    mark = f"\n[truncated: {shown} of {size_chars} characters shown; this turn's output is at its limit]"
    if size_chars > shown + len(mark):
        record.result, record.result_truncated = record.result[:shown] + mark, True


async def call_tool(
    tools: Mapping[str, Tool], call_id: str, name: str, arguments: dict[str, Any] | str, problem: str | None
) -> tuple[ToolCallRecord, Parts | None, Failure | None]:
    """A failure of any kind becomes the record's result. Only one that is `by_model` is for the model.

    A result with images is returned beside the record, whose own is then still empty.
    """
    started_at = time.perf_counter()
    failure: Failure | None = None
    result: str | Parts = ""
    is_cut = False
    if problem or isinstance(arguments, str):
        failure = Failure("bad_call", str(problem), by_model=True)
    elif name not in tools:
        failure = Failure(
            "unknown_tool", f"there is no tool {name!r}. Tools: {', '.join(tools)}", by_model=True
        )
    else:
        try:
            result, is_cut = await tools[name].invoke(arguments)
        except CallError as error:
            failure = error.failure._replace(by_model=tools[name].blames_model(error.kind))
            is_cut = was_cut(failure.message)
    record = ToolCallRecord(
        tool_call_id=call_id,
        name=name,
        arguments=arguments,
        result=f"Error: {failure.message}" if failure else result if isinstance(result, str) else "",
        failed=failure is not None,
        duration_s=time.perf_counter() - started_at,
        failure=_RECORDED_AS.get(failure.kind, "error") if failure else None,
        result_truncated=is_cut,
    )
    return record, None if isinstance(result, str) else result, failure
