"""Turns the ways in which people and models write a value into LaTeX that the parser reads rightly."""

import itertools
import re
from fractions import Fraction

from rollout_worker.rewards.math_units import is_unit_word

_CHARACTERS = str.maketrans(
    dict.fromkeys("\u00a0\u2007\u2009\u202f~\r\t", " ")
    | dict.fromkeys("\u2212\u2013", "-")
    | {"\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u22c5": r"\cdot ", "\u00f7": "/", "\u00b1": r"\pm "}
    | {"\u03c0": r"\pi ", "\u221e": r"\infty ", "\u221a": r"\sqrt", "\u00b0": r"^\circ", "\u222a": r"\cup "}
    | {"\u2264": r"\le ", "\u2265": r"\ge ", "\u2260": r"\ne ", "\u2248": r"\approx ", "\u3002": "."}
    | {"\u00bd": r"\frac{1}{2}", "\u00bc": r"\frac{1}{4}", "\u00be": r"\frac{3}{4}", "\u03b8": r"\theta "}
)
_SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b"
_RAISED = str.maketrans(_SUPERSCRIPTS, "0123456789-")
_FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|csc|log|ln|exp"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
        (r"\*\*|`|\\displaystyle|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\[,;: ]\s*)(?=\d{3}(?!\d))", ""),
        (r"\{,\}", ","),
        (r"(?<!\\)\\(?:[,;:! ]|q?quad)", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\varnothing", r"\\emptyset"),
        (r"\b(?:np|math)\.(?=[a-z])|(?<=\d)\.(?=[/*)])|[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]", ""),
        (r"(?<=\d)(?=-[a-z]{3,}-[a-z]{3}|[\u3001-\u9fff\uff0c])-?|(?<=[\u3001-\u9fff\uff0c])(?=-?\d)", " "),
        (r"(?<=[a-z]{3}:)(?=\d)", " "),
        (r"\\(?:mathbf|boldsymbol|bm)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
        (r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)\s*\{", r"\\text{"),
        (r"(?<=\d)(?:st|nd|rd|th)\b|\^\{?\\text\{(?:st|nd|rd|th)\}(?:(?<=\})\})?", ""),
        (r"(?:\\mu|[\u00b5\u03bc])\s*\\text\{\s*|\\text\{\s*(?:\\mu|[\u00b5\u03bc])\s*", r"\\text{u"),
        (r"(?<=\d) +(?:\\mu |[\u00b5\u03bc])([msgF])$", r" \\text{u\1}"),
        (r"(?<=\d) +(?:\\Omega|\u03a9)$", " ohm"),
        (r"\\AA\b|\u00c5", " angstrom"),
        (r"^\\text\{([a-zA-Z ]*(?: is|not|than|least|most|:)) ?\}(?=.)", r"\1 "),
        (r"\\text\{\s*([-+$\\\d.,/% ]*|[ei])\s*\}", r" \1"),
        (r"\\text\{\s*(-?[\d.,]*\d)\s+(?=[a-zA-Z])", r"\1 \\text{"),
        (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree", r"^\\circ"),
        (r"\\?%", r"\\%"),
        (r"(?i)(?<=[\d {])([ap])\.m\b\.?", r"\1m"),
        (r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]\+?(-?\d{1,3})(?![\d.])", r"\1 \\times 10^{\2}"),
        (r"(?<=\d) ?x ?(?=10\^)", r" \\times "),
        (r"\^(-\d+|\d\d+)", r"^{\1}"),
        (r"(?<![\d.])\.(?=\d)", "0."),
        (rf"(?<![\\a-zA-Z{{])({_FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
        (r"(?i)(?<![\\a-z])(?:\\text\{\s*infinity\s*\}|infinity|inf)(?![a-z])", r"\\infty"),
        (r"\\sqrt\s*(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}"),
        (r"(?<![\w./^])(\d+) (\d+)/(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),
        (r" {2,}", " "),
    ]
]
_DELIMITED = (
    r"\$\$(?s:.+?)\$\$|(?<!\\)\$(?!\d[\d,.]* [a-z]{2})(?:\\.|[^$\\\n])+\$(?!\d)|\\\(.+?\\\)|\\\[(?s:.+?)\\\]"
)
_PIECE = re.compile(rf"(?:{_DELIMITED}|\\(?:text|begin|end)\{{[^{{}}]*\}}|\S)+|\n")
_OPERATORS = ("+", "-", "=", "/")
_PUNCTUATION = ".,;:!?\"'"
# `#` stands for the value. Within a sentence, "at least" is too often a way to give the answer.
_BOUND = re.compile(r"(?i)(?:at least|at most|over|under|above|below|up to) #|# at (?:least|most)\W*$")


def cleaned(text: str) -> str:
    text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda found: f"^{{{found[0].translate(_RAISED)}}}", text)
    text = text.translate(_CHARACTERS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        text = re.sub(r"(\d+(?:\.\d+)?)\^\\circ", r"(\\frac{\1 \\pi}{180})", text)
    return re.sub(r"(\d+)\.(\d*)\\overline\{(\d+)\}", _repeating_decimal, text).strip()


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, period = found.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed)
    value = Fraction(numerator, int("9" * len(period) + "0" * len(fixed)))
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def undelimited(text: str) -> str:
    """Without the marks around formulas, and the punctuation of the sentence."""
    text = re.sub(_DELIMITED, lambda found: re.sub(r"^(?:\$+|\\.)|(?:\$\$?|\\[)\]])$", "", found[0]), text)
    return " ".join(text.split()).strip(' .,;:"').removeprefix("=").strip()


def as_words(text: str) -> str | None:
    """A text answer, in the form in which it is compared. None if the text is mathematics."""
    plain = re.sub(r"\\text\{|[{}*_]", "", undelimited(text)).strip(" .!\"'").casefold()
    if not re.fullmatch(r"[^\W\d](?:[^\W\d]|[ ,'.]|(?<=\w\w)-(?=\w\w))*", plain):
        return None
    is_word = re.search(r"(?<!\w)(?!abc)(?=\w*[aeiou])\w{3}|^no$", plain) or not plain.isascii()
    if not (len(plain) > 1 and (is_word or "\\text" in text)):
        return None
    return re.sub(r"^(?:the|an?) ", "", " ".join(plain.split()))


def formulas_in(text: str) -> list[str]:
    """What stands between a text's words, and between its sentences."""
    text = re.sub(r"(?<=\d) ?x ?(?=\d)", r" \\times ", cleaned(text))
    runs = itertools.groupby(_PIECE.findall(text), _is_prose)
    formulas = (undelimited(" ".join(run)) for is_prose, run in runs if not is_prose)
    return [part.strip("= ") for formula in formulas for part in re.split(r"[?:]|[.,;] ", formula)]


def value_in(text: str, is_marked: bool, may_be_bound: bool = True) -> str:
    """A cleaned text's value, with its unit: the last, or the one with which a marked answer starts.

    It is empty if the text denies the value, or opens with it as a bound ("at least 18") and may not.
    """
    if is_marked:
        text = text.replace("\n", " ")
        text = re.split(
            r"(?<=[^\s,(\[]) \((?=[^()]*(?<![\\a-z])[a-z]{3})|,? (?:because|since|where)\b", text
        )[0]
    pieces = _PIECE.findall(text)
    runs: list[list[int]] = []
    is_open = False
    for index, piece in enumerate(pieces):
        word = piece.strip(_PUNCTUATION)
        follows = pieces[index + 1] if index + 1 < len(pieces) else ""
        is_operand = follows in _OPERATORS and len(word) == 1
        if (
            _is_formula(piece)
            or is_operand
            or (_is_symbol(word) and (is_open or (not _is_prose(follows) and follows)))
        ):
            runs += [] if is_open else [[]]
        elif not is_open or not (
            (is_unit_word(word) and not pieces[index - 1].endswith(",") and (word != "in" or not follows))
            or (word in ("and", "or") and not _is_prose(follows))
            or word == "or"
        ):
            is_open = False
            continue
        runs[-1].append(index)
        is_open = not piece.endswith((".", ":", "?"))
    runs = [
        run
        for run in runs
        if any(_is_formula(pieces[index]) for index in run)
        or any(pieces[index] == "+" for index in run[1:-1])
    ]
    if not runs or not any(map(_is_prose, pieces)):
        return undelimited(text)
    run = runs[0] if is_marked and runs[0][0] == 0 else runs[-1]
    if run[0] and re.fullmatch(r"not|than|\w+n't", pieces[run[0] - 1]):
        return ""
    if not may_be_bound and _BOUND.match(" ".join([*pieces[: run[0]], "#", *pieces[run[-1] + 1 :]])):
        return ""
    if is_marked and run[0] == 0 and len(pieces) == len(run) + 1:
        return undelimited(text)  # the one word that follows may be a unit that we do not know
    value = undelimited(" ".join(pieces[index] for index in run)).rstrip("!?")
    return value.strip("()") if value.count("(") != value.count(")") and "," not in value else value


def _is_formula(piece: str) -> bool:
    return bool(re.search(r"[\d\\$]", piece))


def _is_symbol(word: str) -> bool:
    return word not in ("a", "I", "") and not _is_prose(word)


def _is_prose(piece: str) -> bool:
    word = piece.strip(_PUNCTUATION + "()*")
    is_word = re.fullmatch(r"[^\W\d_]{2,}(?:['\u2019-][^\W\d_]+)*", word) and word not in ("ab", "abc", "ax")
    return bool(re.match(r"[\n\u3001-\u9fff\uff0c]", piece)) or bool(
        is_word and re.search(r"[aeiouAEIOU]|^[bm]y$|[^\x00-\x7f]", word)
    )


def number_readings(value: str, decimal_comma: bool | None = None) -> list[str]:
    """The value with its numbers in plain digits. `3,5` has two readings, unless `decimal_comma` decides."""
    if found := re.fullmatch(
        r"([-+]?)([1-9]\d{0,2}(?:([ .'\u2019])\d{3})(?:\3\d{3})*|\d+)(?:,(\d+))?(.*)", value
    ):
        sign, whole, separator, fraction, rest = found.groups("")
        if not rest or rest.startswith(r" \times 10^"):
            decimal = sign + re.sub(r"\D", "", whole) + f".{fraction}" * bool(fraction) + rest
            is_certain = (separator and (fraction or whole.count(".") != 1)) or (
                whole == "0" and len(fraction) > 2
            )
            if decimal_comma or is_certain:
                return [decimal]
            if fraction and decimal_comma is None and (len(fraction) != 3 or len(whole) > 3):
                return (
                    [decimal]
                    if fraction[0] == "0" and fraction != "0"
                    else [decimal, value.replace(",", ", ")]
                )
    value = re.sub(r"(?<![\d.])\d{1,3}(?:[ ']\d{3})+(?!\d)", lambda found: re.sub(r"\D", "", found[0]), value)
    if re.fullmatch(r"-?[\d.]+(?: [\d.]+)+", value):
        return [value.replace(" ", ", ")]  # the parser would add them up
    if re.match(r"[(\[]|\\\{", value) and ", " not in value:
        return [value.replace(",", ", ")]  # (1,200) is a pair
    value = re.sub(
        r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", lambda found: found[0].replace(",", ""), value
    )
    return [re.sub(r"(?<![\d.])0+(?=\d)", "", value.replace(",", ", "))]
