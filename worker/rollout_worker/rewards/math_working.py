"""Tells an answer from working that has the gold's value, such as the question's own sum."""

import math
import re
from collections.abc import Callable
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

from rollout_worker.rewards.math_notation import cleaned, formulas_in, undelimited
from rollout_worker.rewards.math_units import split_unit

_NUMBER = re.compile(r"[-+]?\d[\d.,']*(?:\\(?:times|cdot)10\^\{?-?\d+\}?)?")
_FRACTION = re.compile(r"[-+]?(?:\d*\\frac(\{-?\d+\}|\d)(\{-?\d+\}|\d)|(\d+)/(\d+))")
_POWER = re.compile(r"-?\d+\^(?:\d|\{\d+\})")
_ARITHMETIC = re.compile(r"[-(]*\d[\d.)]*(?:(?:[-+*/]|\\times|\\cdot|\\div)[-(]*\d[\d.)]*)+")
_ASKED_VARIABLE = re.compile(r"(?i:solve for|find|what is|what is the value of) ([a-z])(?:[.?:,]|$| if\b)")
# The answer to such a question can be one of its own expressions.
_COMPARISON = re.compile(r"(?i)\b(?:which (?:is|of|one)|(?:larg|small|great|bigg)e(?:r|st))\b")
_OPERAND = re.compile(r"\\[a-zA-Z]+|(\d+(?:\.\d+)?|[a-zA-Z])")


def is_unworked(gold: str, answer: str, question: str, equals_gold: Callable[[str], bool]) -> bool:
    """Whether an answer of the right value leaves the work that the question's own expression asks for.

    Where the gold is a whole number, the answer must be a number or a power. No answer may be a copy of that
    expression, in any order.
    """
    if any(map(_is_plain, _sides(answer))):
        return False
    gold, answer = _sides(gold)[-1], _sides(answer)[-1]
    is_whole = bool(re.fullmatch(r"-?\d[\d,]*(?:\.0+)?", gold))
    squeezed = answer.replace(" ", "")
    if is_whole and _ARITHMETIC.fullmatch(squeezed) and squeezed in cleaned(question).replace(" ", ""):
        return True  # also within markup, where no formula is found
    if _COMPARISON.search(question):
        return False
    sides = (side for formula in formulas_in(question) for side in _sides(formula))
    tasks = [side for side in dict.fromkeys(sides) if side and not _is_plain(side)]
    if not is_whole or _POWER.fullmatch(squeezed):
        tasks = [task for task in tasks if _operands(task) == _operands(answer) != _operands(gold)]
    return any(map(equals_gold, tasks))


def is_unsolved(answer: str, left: Any, question: str) -> bool:
    """Whether an equation, whose first side is `left`, is still to be solved for its one variable.

    `2x + 1 = 3` is, if it is the question's own equation, or the question asks for x and not for `2x + 1`.
    """
    is_expression = isinstance(left, sympy.Add | sympy.Mul | sympy.Pow)
    if not is_expression or left.has(AppliedUndef, sympy.MatrixBase) or len(left.free_symbols) != 1:
        return False
    if answer.count("=") != 1 or re.search(r"\d ?x ?\d", answer):
        return False  # a chain has been worked out, and `12 x 4` has no variable
    formulas = [_operands(formula) for formula in formulas_in(question)]
    if _operands(answer.partition("=")[0]) in formulas:
        return False
    asked = _ASKED_VARIABLE.findall(undelimited(question))
    return _operands(answer) in formulas or asked == [str(*left.free_symbols)]


def _sides(latex: str) -> list[str]:
    """The sides of an equation or approximation, without units and enclosing brackets."""
    sides = (side.strip(" *") for side in re.split(r"=|\\approx", latex.rstrip("=? ")))
    return [
        split_unit(re.sub(r"^\\?\{(.*?)\\?\}$|^[(\[]([^()]*)[)\]]$", r"\1\2", side).strip())[0]
        for side in sides
    ]


def _is_plain(latex: str) -> bool:
    """Whether it is a number in digits, or a fraction in lowest terms."""
    latex = latex.replace(" ", "")
    if found := _FRACTION.fullmatch(latex):
        above, below = (int(part.strip("{}")) for part in found.groups() if part)
        return math.gcd(above, below) == 1 < abs(below)
    return bool(_NUMBER.fullmatch(latex))


def _operands(latex: str) -> list[str]:
    return sorted(filter(None, _OPERAND.findall(re.sub(r"\\frac ?(\d)", r"\1 ", latex))))
