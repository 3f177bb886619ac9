"""Decides whether two parsed values are equal.

math-verify does the algebra. It compares numbers to six decimal places, by which all small numbers are equal,
so numbers are compared here, wherever they stand in a tuple, set, interval or matrix.
"""

import re
import zlib
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from math_verify.grader import (
    is_equation,
    is_relation,
    should_treat_as_complex,
    take_first_relation,
    take_last_relation,
)

# A decimal stands for a value of which it is a rounding, if it is at least this near.
_ROUNDING_TOLERANCE = 1e-5
_FLOAT_NOISE = 1e-14
_DIGITS = 60
# The parser takes a whole number before any other for a mixed number, and so reads 2(3) as 5.
_FACTOR = re.compile(r"(?<![\w.^])(\d+\)?) ?(?=\(|\\binom)")
# The parser takes these variables for constants or functions, so each is given a name that nobody uses.
_STAND_INS = {
    r"\\gamma(?![a-z])": r"\\omicron ",
    r"\\Gamma(?![a-z]| ?\()": r"\\Upsilon ",
    r"(?<![\\a-zA-Z])I(?![a-z])": r"\\Xi ",
    r"(?<![\\a-zA-Z])e(?=_)": r"\\varpi",
    r"(?<![\\a-zA-Z])i(?=_)": r"\\iota",
}
_NORMALIZATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none", equations=False
)


def parse(latex: str) -> Any:
    """None if it cannot be read. Of a chain of equations that cannot, the end is read."""
    renamed = latex
    for pattern, stand_in in _STAND_INS.items():
        renamed = re.sub(pattern, stand_in, renamed).replace(" _", "_")
    try:
        return latex2sympy(
            _FACTOR.sub(r"\1 \\cdot ", normalize_latex(renamed, _NORMALIZATION)),
            is_real=not should_treat_as_complex(latex),
            normalization_config=None,
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except MemoryError:
        raise
    except Exception:
        return parse(latex.rpartition("=")[2]) if "=" in latex and "," not in latex else None


def are_equal(gold: Any, answer: Any, rel_tol: float | None) -> bool:
    def all_equal(golds: Any, answers: Any) -> bool:
        pairs = zip(golds, answers, strict=False)
        return len(golds) == len(answers) and all(are_equal(*pair, rel_tol) for pair in pairs)

    if is_equation(answer) and not is_relation(gold):
        answer = take_last_relation(answer).rhs
    elif _is_assignment(gold) and not is_relation(answer):
        gold = gold.rhs
    elif _is_assignment(gold) and _is_assignment(answer) and str(gold.lhs) == str(answer.lhs):
        gold, answer = gold.rhs, answer.rhs
    gold, answer = _unwrapped(gold), _unwrapped(answer)

    if isinstance(gold, sympy.MatrixBase) and isinstance(answer, sympy.MatrixBase):
        return gold.shape == answer.shape and all_equal(gold.flat(), answer.flat())
    if isinstance(gold, sympy.Interval) and isinstance(answer, sympy.Interval):
        return gold.args[2:] == answer.args[2:] and all_equal(gold.args[:2], answer.args[:2])
    if type(gold) is type(answer) and _is_bound(gold) and str(gold.lhs) == str(answer.lhs):
        return are_equal(gold.rhs, answer.rhs, rel_tol)
    if any(isinstance(gold, kind) and isinstance(answer, kind) for kind in (sympy.FiniteSet, sympy.Union)):
        matches = [[are_equal(one, other, rel_tol) for other in answer.args] for one in gold.args]
        return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))
    if (golds := _in_order(gold)) and (answers := _in_order(answer)):
        return all_equal(golds, answers)
    if _is_scalar(gold) and _is_scalar(answer):
        is_near = _are_near(gold, answer, rel_tol)
        is_constant = not (gold.free_symbols or answer.free_symbols)
        if is_near is False or (
            is_near and (is_constant or gold.has(sympy.Float) or answer.has(sympy.Float))
        ):
            return is_near
    return bool(verify(gold, answer, float_rounding=15, allow_set_relation_comp=True, timeout_seconds=None))


def first_side(value: Any) -> Any:
    """The left of an equation, or of a chain of them. None for anything else."""
    return take_first_relation(value).lhs if is_equation(value) else None


def are_set_and_sequence(one: Any, other: Any) -> bool:
    """Whether `one` has several items in no order, and `other` is a tuple, an interval or a matrix."""
    is_set = isinstance(_unwrapped(one), sympy.FiniteSet)
    return is_set and isinstance(_unwrapped(other), sympy.Tuple | sympy.Interval | sympy.MatrixBase)


def _is_assignment(value: Any) -> bool:
    return isinstance(value, sympy.Eq) and isinstance(value.lhs, sympy.Symbol)


def _is_bound(value: Any) -> bool:
    return isinstance(value, sympy.Rel) and isinstance(value.lhs, sympy.Symbol) and not value.rhs.free_symbols


def _is_scalar(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix


def _unwrapped(value: Any) -> Any:
    if isinstance(value, sympy.MatrixExpr):
        return value.doit()
    return value.args[0] if isinstance(value, sympy.FiniteSet) and len(value.args) == 1 else value


def _in_order(value: Any) -> list[Any]:
    """The items of what can be meant as a tuple: the parser takes `(1, 2)` for an interval."""
    if isinstance(value, sympy.Interval):
        return list(value.args[:2]) if value.left_open and value.right_open else []
    if isinstance(value, sympy.MatrixBase):
        return list(value.flat()) if 1 in value.shape else []
    if isinstance(value, sympy.FiniteSet):
        return list(getattr(value, "_unsorted_args", value.args))
    return list(value.args) if isinstance(value, sympy.Tuple) else []


def _are_near(gold: Any, answer: Any, rel_tol: float | None) -> bool | None:
    """Variables get values, at two points. None where that gives no number."""
    decimals = gold.atoms(sympy.Float) | answer.atoms(sympy.Float)
    exact = {item: sympy.Rational(str(item)) for item in decimals}
    tolerance = _tolerance(decimals) if rel_tol is None else rel_tol
    symbols = gold.free_symbols | answer.free_symbols
    for sign in (1, -1) if symbols and decimals else (1,):
        values = {item: _value_of(item, sign) for item in symbols}
        try:
            one, other = (item.xreplace(exact).doit().subs(values) for item in (gold, answer))
            if one == other:
                continue
            if one.is_Rational and other.is_Rational and not tolerance:
                return False
            one, other = (item.evalf(_DIGITS) for item in (one, other))
            gap, size = abs(one - other), abs(one)
            if not (gap.is_Number and gap.is_finite) or (not one * other and gap < 1e-100):
                return None
            if gap > max(tolerance, 10.0 ** (10 - _DIGITS)) * size:
                return False
        except MemoryError:
            raise
        except Exception:
            return None
    return True


def _value_of(symbol: Any, sign: int) -> Any:
    if symbol.name == "i":
        return sympy.I
    return sign * sympy.Rational(1000 + zlib.crc32(symbol.name.encode()) % 9973, 7919)


def _tolerance(decimals: set[Any]) -> float:
    """Less than one unit of the last digit written, so 12345.67 is not 12345.68. Whole numbers are exact."""
    written = [Decimal(str(item)).normalize() for item in decimals]
    last_digits = [
        float(Decimal(1).scaleb(int(item.as_tuple().exponent)) / abs(item))
        for item in written
        if item != item.to_integral_value()
    ]
    return min(_ROUNDING_TOLERANCE, max(0.99 * max(last_digits), _FLOAT_NOISE)) if last_digits else 0
