"""The built-in rewards. They have the shape of any user's reward, and run as one does."""

import math
import re
from decimal import Decimal
from typing import Any

from rollout_worker.failures import CallError, describe
from rollout_worker.rewards.choices import chosen_letter, gold_letter, is_only_in_names
from rollout_worker.rewards.final_answer import after_reasoning, final_answer
from rollout_worker.rewards.time_limits import TimedGrader

Conversation = list[dict[str, Any]]
Value = float | Exception | None


def final_text(completion: Conversation) -> str:
    """The model's last words. A tool's output never counts as its answer."""
    said = (message["content"] for message in reversed(completion) if message["role"] == "assistant")
    return next(said, "")


def _question(prompt: Conversation) -> str:
    return next((str(message["content"]) for message in reversed(prompt) if message["role"] == "user"), "")


def _questions(prompts: list[Conversation] | None, count: int) -> list[str]:
    return list(map(_question, prompts)) if prompts else [""] * count


def _gold(answer: Any) -> str:
    text = str(answer).strip()
    return f"{Decimal(text).normalize():f}" if isinstance(answer, float) else text


def _golds(answer: Any) -> list[str]:
    """A list holds several answers, each of which is right."""
    if isinstance(answer, dict) or answer == []:
        raise ValueError("data.answer must be text, a number, or a list of them")
    return [_gold(item) for item in answer] if isinstance(answer, list) else [_gold(answer)]


def _require(answers: list[Any] | None) -> list[Any]:
    if answers is None:
        raise CallError(describe(ValueError("the request has no data.answer")), "missing_data")
    return answers


class Math:
    """1 if the final answer equals `data.answer` as mathematics, else 0."""

    def __init__(
        self, group_timeout_s: float = 60, rel_tol: float | None = None, decimal_comma: bool | None = None
    ) -> None:
        from rollout_worker.rewards.math_grader import MathGrader  # here, as the others can do without sympy

        self._grader = MathGrader(rel_tol, decimal_comma)
        # The first calls build the parser, which must not count against a limit.
        self._grade(r"\frac{\sqrt{4}}{2} + x^2", r"\boxed{(x - 1)(x + 1) + 2}")
        self._grade("18", "It is 3/4.")
        self._grade_each = TimedGrader(self._grade, group_timeout_s)

    def __call__(
        self,
        completions: list[Conversation],
        answer: list[Any] | None = None,
        prompts: list[Conversation] | None = None,
    ) -> list[Value]:
        questions = _questions(prompts, len(completions))
        cases = list(zip(_require(answer), map(final_text, completions), questions, strict=True))
        grades = iter(self._grade_each([case for case in cases if case[0] is not None]))
        return [None if gold is None else next(grades) for gold, _, _ in cases]

    def _grade(self, answer: Any, text: str, question: str = "") -> float:
        # A number's own text has a decimal point, whatever the option says of golds that are text.
        items = answer if isinstance(answer, list) else [answer]
        golds = [
            f"{{{gold}}}" if isinstance(item, float) and math.isfinite(item) else gold
            for item, gold in zip(items, _golds(answer), strict=True)
        ]
        # All are graded, so that a bad gold always shows.
        grades = [self._grader.is_right(gold, text, question) for gold in golds]
        return float(any(grades))


class Choice:
    """1 if the final answer names the option `data.answer` and no other, else 0."""

    def __init__(self, first_number: int | None = None) -> None:
        if first_number not in (None, 0, 1):
            raise ValueError("first_number must be 0 or 1")
        self._first_number = first_number

    def __call__(
        self,
        completions: list[Conversation],
        answer: list[Any] | None = None,
        prompts: list[Conversation] | None = None,
    ) -> list[Value]:
        questions = _questions(prompts, len(completions))
        return [
            None if gold is None else self._grade(gold, final_text(said), question)
            for said, gold, question in zip(completions, _require(answer), questions, strict=True)
        ]

    def _grade(self, answer: Any, text: str, question: str = "") -> float:
        letters = [self._letter(gold) for gold in _golds(answer)]
        said = final_answer(text)[0]
        letter = chosen_letter(said, max("J", *letters))
        return float(
            letter is not None and letter in letters and not is_only_in_names(letter, said, question)
        )

    def _letter(self, gold: str) -> str:
        if gold.isdecimal() and self._first_number is not None and 0 <= int(gold) - self._first_number < 26:
            return chr(ord("A") + int(gold) - self._first_number)
        if letter := gold_letter(final_answer(gold)[0]):
            return letter
        advice = ". Set options.first_number to the number that stands for A" if gold.isdecimal() else ""
        raise ValueError(f"data.answer is not an option's letter: {gold[:100]!r}{advice}")


class ExactMatch:
    """1 if the last message equals `data.answer`, reasoning and white space at the ends aside, else 0."""

    def __init__(self, ignore_case: bool = False) -> None:
        self._fold = str.casefold if ignore_case else str

    def __call__(self, completions: list[Conversation], answer: list[Any] | None = None) -> list[Value]:
        return [
            None if gold is None else self._grade(gold, final_text(said))
            for said, gold in zip(completions, _require(answer), strict=True)
        ]

    def _grade(self, answer: Any, text: str) -> float:
        golds = set(map(self._plain, _golds(answer)))
        return float(self._plain(text) in golds or (self._plain(after_reasoning(text)) or None) in golds)

    def _plain(self, text: str) -> str:
        """Spreadsheets write no-break spaces, which look like any other."""
        return self._fold(re.sub("[\u00a0\u202f]", " ", text).strip())


class Regex:
    """1 if `pattern` is found in the last message, else 0."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)

    def __call__(self, completions: list[Conversation]) -> list[Value]:
        return [float(self._pattern.search(final_text(said)) is not None) for said in completions]


class LengthPenalty:
    """0 up to `free_tokens` sampled tokens, then falling evenly to -1 at `max_tokens`."""

    def __init__(self, max_tokens: int = 1024, free_tokens: int = 0) -> None:
        if not 0 <= free_tokens < max_tokens:
            raise ValueError("free_tokens must be at least 0 and below max_tokens")
        self._free, self._span = free_tokens, max_tokens - free_tokens

    def __call__(self, completion_ids: list[list[int]]) -> list[Value]:
        return [max(-1.0, min(0, self._free - len(ids)) / self._span) for ids in completion_ids]
