import re


def add(a: int, b: int) -> int:
    """Add two integers.

    Args:
        a: First.
        b: Second.
    """
    return a + b


def close(completions, answer, **_):
    """1 if the last number that the model says is the answer, and less the further off it is."""
    said = [re.findall(r"\d{1,9}", messages[-1]["content"] or "") for messages in completions]
    return [
        1 / (1 + abs(int(numbers[-1]) - right)) if numbers else 0.0
        for numbers, right in zip(said, answer, strict=True)
    ]
