"""A reward is called once for each group, and returns a number, or None, for each completion.

It also gets `prompts`, `completion_ids`, and each key of the task, such as `answer`, as a list.
"""

from typing import Any


def brief(completions: list[list[dict[str, Any]]], **_: Any) -> list[float | None]:
    """1 for an empty reply, falling to 0 at 100 characters."""
    return [max(0.0, 1 - len(messages[-1]["content"]) / 100) for messages in completions]
