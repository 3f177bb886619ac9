"""Grades a reply against a gold answer, as mathematics. It has no time limit of its own."""

import functools
import logging
import re
from typing import Any, NamedTuple

import sympy

from rollout_worker.rewards.choices import chosen_letter
from rollout_worker.rewards.final_answer import final_answer
from rollout_worker.rewards.math_equality import are_equal, are_set_and_sequence, first_side, parse
from rollout_worker.rewards.math_notation import as_words, cleaned, number_readings, undelimited, value_in
from rollout_worker.rewards.math_units import Unit, split_unit, units_agree
from rollout_worker.rewards.math_working import is_unsolved, is_unworked

_OPTION = re.compile(r"\\text\{ ?\(?([A-J])\)? ?\}|\(([A-J])\)|([A-E])")
# Contests' answers give an option's letter and then its value, as in `\textbf{(C)}\ 12`.
_LABELLED = re.compile(r"\\text\{ ?(?:\(([A-E])\)|([A-E]):) ?\} ?(\S.*)|\(([A-E])\) ([-\d\\].*)")
_CLOCK = re.compile(r"0?(\d\d?:[0-5]\d)(?![\d:])")
# To a question about an extreme, or about what is needed or possible, "at least 18" is an answer.
_INVITES_A_BOUND = re.compile(
    r"(?i)\b(?:least|most|m(?:in|ax)(?:imum|imal)?|(?:few|small|low|larg|great|high|long|short|bigg)est"
    r"|need\w*|requir\w*|necessary|must|should|ha(?:ve|s) to|take|until|enough|can|could|able|possible)\b"
)
_ANGLE = re.compile(r"(?i)\bangles?\b")
_SIZE = re.compile(r"(?i)\b(?:area|length|perimeter|circumference|volume|distance)")
_NO_VALUE = ("", "nan", "n/a", "null")
_PERCENT, _DEGREES, _RADIANS = ("%^1",), ("deg^1",), ("rad^1",)
# Of a reply that marks no answer, only the end is read.
_MAX_ANSWER_CHARS = 4000


class _Value(NamedTuple):
    """One way to read an answer."""

    parsed: Any
    unit: Unit
    is_set: bool


class MathGrader:
    """Compares a reply's final answer with a gold. Raises ValueError for a gold that it cannot read."""

    def __init__(self, rel_tol: float | None = None, decimal_comma: bool | None = None) -> None:
        if rel_tol is not None and not 0 <= rel_tol < 1:
            raise ValueError("rel_tol must be at least 0 and below 1")
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)
        self._rel_tol, self._decimal_comma = rel_tol, decimal_comma
        self._parse = functools.lru_cache(maxsize=256)(parse)

    def is_right(self, gold: str, reply: str, question: str = "") -> bool:
        # GSM8K and MATH put the working first.
        wanted, is_gold_marked = final_answer(gold.rpartition("####")[2])
        wanted = cleaned(wanted)
        answer, is_marked = final_answer(reply)
        answer, question = answer[-_MAX_ANSWER_CHARS:], question[-_MAX_ANSWER_CHARS:]
        if wanted.casefold() in _NO_VALUE:
            raise _unreadable(gold)
        if option := _OPTION.fullmatch(undelimited(wanted)):
            if is_marked and re.match(r"\$?(?:[-\d]|[A-J] ?[+^/])", answer):
                return False  # a formula, such as -C
            return chosen_letter(answer, "J") == "".join(option.groups(""))
        wanted_letter, wanted = _split_label(wanted)
        letter, value = _split_label(cleaned(answer))
        if letter:
            if wanted_letter not in (None, letter):
                return False
            answer = value
        elif wanted_letter and (option := _OPTION.fullmatch(undelimited(value))):
            return wanted_letter == "".join(option.groups(""))
        if words := as_words(wanted):
            return any(
                as_words(cleaned(item)) == words for item in (answer, _stated_words(answer, is_marked))
            )
        answer = cleaned(answer)

        is_prose = not is_gold_marked and "$" not in wanted and "\\" not in wanted
        if is_prose and len(re.findall(r"\b[a-zA-Z]{4,}\b", wanted)) > 3:
            raise _unreadable(gold)  # a worked solution that does not say which value is its answer
        may_be_bound = (
            not is_marked
            or bool(_INVITES_A_BOUND.search(question))
            or not value_in(wanted, True, may_be_bound=False)
        )
        wanted, answer = value_in(wanted, True), value_in(answer, is_marked, may_be_bound)
        golds = self._values(wanted, self._decimal_comma)
        if not golds:
            raise _unreadable(gold)
        if _squeezed(wanted) == _squeezed(answer) and not self._decimal_comma:
            return True
        if re.fullmatch(r"\d{4}-\d\d-\d\d", wanted):
            return False  # a date is no subtraction
        times = [found[1] for found in map(_CLOCK.match, (wanted, answer)) if found]
        if len(set(times)) > 1:
            return False  # 4:30 is not 2:15, though the ratios are equal

        def equals_gold(latex: str) -> bool:
            return self._equals_any(golds, latex, question, is_marked)

        return equals_gold(answer) and not is_unworked(wanted, answer, question, equals_gold)

    def _equals_any(self, golds: list[_Value], answer: str, question: str, is_marked: bool) -> bool:
        try:
            return not as_words(answer) and any(
                self._are_equal(one, other, question)
                and (
                    not is_marked
                    or other.unit
                    or one.parsed.free_symbols
                    or not is_unsolved(answer, first_side(other.parsed), question)
                )
                for other in self._values(answer, None)
                for one in golds
            )
        except MemoryError:
            raise
        except Exception:
            return False  # what cannot be compared as mathematics is a wrong answer

    def _values(self, latex: str, decimal_comma: bool | None) -> list[_Value]:
        exact, _, rounded = latex.partition("\\approx")
        is_name = not re.search(r"\d|\\pi", re.sub(r"_\{?\d+", "", exact))
        value, unit = split_unit((rounded if rounded and is_name else exact).strip())
        if rounded and not unit:
            unit = split_unit(rounded.strip())[1]
        is_set = "\\{" in value and "=" not in value  # named values can stand for a tuple
        readings = [self._parse(item) for item in number_readings(value, decimal_comma) if item]
        return [_Value(item, unit, is_set) for item in readings if item is not None]

    def _are_equal(self, gold: _Value, answer: _Value, question: str) -> bool:
        if any(
            one.is_set and are_set_and_sequence(one.parsed, other.parsed)
            for one, other in ((gold, answer), (answer, gold))
        ):
            return False
        if (angles := _in_radians(gold, answer, question)) and are_equal(*angles, self._rel_tol):
            return True
        if not units_agree(gold.unit, answer.unit):
            return False
        if are_equal(gold.parsed, answer.parsed, self._rel_tol):
            return True
        if (gold.unit, answer.unit) == (_PERCENT, ()):
            return are_equal(gold.parsed, getattr(answer.parsed, "rhs", answer.parsed) * 100, self._rel_tol)
        if (gold.unit, answer.unit) == ((), _PERCENT):
            return are_equal(gold.parsed, getattr(answer.parsed, "rhs", answer.parsed) / 100, self._rel_tol)
        # `5 m` was read as metres, and `5m` as a product.
        for with_unit, other in ((gold, answer), (answer, gold)):
            if len(with_unit.unit) == 1 and not other.unit and re.fullmatch(r"\w\^\d", with_unit.unit[0]):
                return are_equal(
                    with_unit.parsed * self._parse(with_unit.unit[0]), other.parsed, self._rel_tol
                )
        return False


def _split_label(latex: str) -> tuple[str | None, str]:
    """The letter of the one option that stands before a value, and the value."""
    found = _LABELLED.fullmatch(undelimited(latex))
    if not found or re.search(r"\([A-E]\)", value := found[3] or found[5]):
        return None, latex
    return found[1] or found[2] or found[4], value


def _stated_words(answer: str, is_marked: bool) -> str:
    """The part of a sentence that is its answer: an opening yes or no, or what it alone sets off."""
    if (opening := re.match(r"(?i)(yes|no)[,.] ", answer)) and not re.search(
        r"(?i)\b(?:yes|no)\b", answer[3:]
    ):
        return opening[1]
    if is_marked:
        return re.split(r"\. |,? (?:because|since)\b", answer)[0]
    set_off = re.findall(r"\*\*[^*\n]+\*\*|\$[^$\n]+\$", answer.rpartition("\n")[2])
    return set_off[0] if len(set_off) == 1 else ""


def _in_radians(gold: _Value, answer: _Value, question: str) -> tuple[Any, Any] | None:
    """Both angles, if one is in degrees, the other has pi, and the question leaves the unit open."""
    if (gold.unit == _DEGREES) == (answer.unit == _DEGREES):
        return None
    if not gold.unit and (not _ANGLE.search(question) or _SIZE.search(question)):
        return None  # the gold may be no angle
    radians, name = (answer, "deg(?:ree)?") if gold.unit == _DEGREES else (gold, "rad(?:ian)?")
    is_unit_asked = re.search(rf"(?i)\b(?:convert|{name}s?)\b", question)
    if is_unit_asked or radians.unit not in ((), _RADIANS) or not radians.parsed.has(sympy.pi):
        return None
    one, other = (
        getattr(item.parsed, "rhs", item.parsed) * (1 if item is radians else sympy.pi / 180)
        for item in (gold, answer)
    )
    return one, other


def _squeezed(latex: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", latex)


def _unreadable(gold: str) -> ValueError:
    return ValueError(
        f"data.answer cannot be read as mathematics: {gold[:100]!r}. Give the value alone, or in \\boxed{{}}"
    )
