"""Readings of a completion that hold for an agent's too, whose turns need not be one conversation."""

import msgspec

from rollout_schemas.records import Message, RolloutCompletion, RolloutGroup, RolloutSample
from rollout_schemas.samples import sampled_runs


def conversation_of(group: RolloutGroup, sample: RolloutSample) -> tuple[list[Message], list[Message]]:
    """The prompt, and all that was said after it. For an agent, that is up to the sample's last turn."""
    completion = group.completions[sample.completion_index]
    if completion.last_turn is None:
        return completion.prompt or group.prompt, completion.messages
    run = sampled_runs(completion.turns)[sample.sample_index]
    ending_there = msgspec.structs.replace(completion, last_turn=run[-1])
    return ending_there.path[0].prompt_messages or [], ending_there.messages


def tool_call_counts(completion: RolloutCompletion) -> tuple[int, int]:
    """The calls, and those that failed. Of an agent's, only the malformed are known to have failed."""
    recorded = [call for turn in completion.turns for call in turn.tool_calls]
    count = len(recorded)
    if completion.last_turn is not None:
        count += sum(len(turn.messages[0].get("tool_calls", ())) for turn in completion.turns)
    return count, sum(call.failed for call in recorded)


def side_turn_count(completion: RolloutCompletion) -> int:
    """How many turns are trained, and are not in `completion.messages`."""
    return len(completion.turns) - len(completion.path)
