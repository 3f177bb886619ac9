"""The prompt is a run of digits, small letters or capitals. The reply should go on in the same kind.

A random model earns 0.08, and one that ignores the prompt at most 1/3.
"""

import random
import re
import string
from collections.abc import Iterator

KINDS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
REPLY_TOKENS = 8


def batches(steps: int, seed: int) -> Iterator[list[dict]]:
    """Two new prompts of each kind for each step."""
    chance = random.Random(seed)
    for _ in range(steps):
        yield [
            {
                "prompt": "".join(chance.choices(kind, k=12)),
                "n": 8,
                "sampling": {"max_tokens": REPLY_TOKENS, "seed": seed},
                "data": {"kind": kind},
            }
            for kind in KINDS * 2
        ]


def same_kind(completions: list[list[dict]], kind: list[str]) -> list[float]:
    # A sampled <|endoftext|> is spelled out in the text. Left in, one token would earn nine small letters.
    replies = [re.sub(r"<\|\w+\|>", "", messages[-1]["content"]) for messages in completions]
    return [
        sum(character in wanted for character in reply) / REPLY_TOKENS
        for reply, wanted in zip(replies, kind, strict=True)
    ]
