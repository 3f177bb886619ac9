"""Tells an answer from working that has the gold's value, such as the question's own sum."""

import math
import re
from collections.abc import Callable
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

from rollout_worker.rewards.math_notation import formulas_in
from rollout_worker.rewards.math_units import split_unit

_NUMBER = re.compile(r"[-+]?\d[\d.,']*(?:\\(?:times|cdot)10\^\{?-?\d+\}?)?")
_FRACTION = re.compile(r"[-+]?(?:\d*\\frac(\{-?\d+\}|\d)(\{-?\d+\}|\d)|(\d+)/(\d+))")
_OPERAND = re.compile(r"\\[a-zA-Z]+|(\d+(?:\.\d+)?|[a-zA-Z])")


def is_unworked(gold: str, answer: str, question: str, equals_gold: Callable[[str], bool]) -> bool:
    """Whether an answer of the right value leaves the work that the question's own expression asks for.

    Where the gold is a plain number, the answer must be one too. Otherwise it must be no copy of that
    expression, in any order.
    """
    gold, answer = _last_side(gold), _last_side(answer)
    if _is_plain(answer):
        return False
    sides = (_last_side(side) for formula in formulas_in(question) for side in formula.split("="))
    tasks = [side for side in dict.fromkeys(sides) if side and not _is_plain(side)]
    if not _is_plain(gold):
        tasks = [task for task in tasks if _operands(task) == _operands(answer) != _operands(gold)]
    return any(map(equals_gold, tasks))


def is_unsolved(answer: str, left: Any, question: str) -> bool:
    """Whether an equation, whose first side is `left`, is still to be solved for its one variable.

    `2x + 1 = 3` is, unless the question asks for `2x + 1`.
    """
    is_expression = isinstance(left, sympy.Add | sympy.Mul | sympy.Pow)
    if not is_expression or left.has(AppliedUndef, sympy.MatrixBase) or len(left.free_symbols) != 1:
        return False
    asked = [_operands(formula) for formula in formulas_in(question) if "=" not in formula]
    return _operands(answer.partition("=")[0]) not in asked


def _last_side(latex: str) -> str:
    side = latex.partition("\\approx")[0].rstrip("=? ").rpartition("=")[2].strip()
    return split_unit(re.sub(r"^\{(.*)\}$", r"\1", side))[0]


def _is_plain(latex: str) -> bool:
    """Whether it is a number in digits, or a fraction in lowest terms."""
    latex = latex.replace(" ", "")
    if found := _FRACTION.fullmatch(latex):
        above, below = (int(part.strip("{}")) for part in found.groups() if part)
        return math.gcd(above, below) == 1 < abs(below)
    return bool(_NUMBER.fullmatch(latex))


def _operands(latex: str) -> list[str]:
    return sorted(filter(None, _OPERAND.findall(re.sub(r"\\frac ?(\d)", r"\1 ", latex))))
