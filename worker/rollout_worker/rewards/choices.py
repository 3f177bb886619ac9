"""Finds which option of a multiple-choice question an answer names."""

import re

_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|\\[()\[\] ,;]|[*_`${}\"]")
_LETTER = re.compile(r"(?<![\w'\u2019\u00b0-])[A-Z](?![\w'\u2019-])")
# "A" and "I" are words too, unless what follows fits only a label.
_WORD = re.compile(r"\b(?:A|I) (?!(?:and|or|is|was|seems|because|since|as)\b)(?=[a-z])")
_ONLY_LABEL = re.compile(
    r"(?:(?:option|choice) )?[(\[]?([a-z])[)\]]?[.:]?|\(?([a-z])\) [^()]*", re.IGNORECASE
)
_LEADING_LABEL = re.compile(r"(?:[Oo]ption |[Cc]hoice )?[(\[]?([A-Z])(?:[)\].:]| [-\u2013\u2014(]|\n)")
# In an option's own text, such as "Vitamin D", a letter names a second option only in these forms.
_OTHER_LABEL = re.compile(
    r"\b(?i:or|maybe|perhaps|possibly|also) (?:(?i:option|choice) )?\(?([A-Z])\b"
    r"|(?:^(?![A-Z]\. (?!and |the )[a-z]{3})|\n|[.,;] )([A-Z])\."  # but "E. coli" is a name
    r"|(?<![\w\u00b0])([A-Z])(?:\)(?! (?:is|are|was|does|would))|:)"
)
_REASON = re.compile(r"\b(?:because|since|not|rather than|instead of|whereas|while)\b|n't\b")
# After any other word, a bare letter is part of a name, as in "vitamin D".
_LEAD_IN = re.compile(
    r"(?i)option|choice|answer|letter|is|was|be|.+['\u2019]s|so|thus|hence|therefore|then|\w+ly|maybe|perhaps"
    r"|(?:choose|chose|pick|select|say|think|believe|guess|leave|get|give)(?:s|ed|ing)?|with|for|to|that|but"
)


def gold_letter(gold: str) -> str | None:
    """The letter of a gold such as `C`, `(c)` or `C. the cell wall`."""
    text = _MARKUP.sub("", gold).strip()
    found = _ONLY_LABEL.fullmatch(text) or _LEADING_LABEL.match(text)
    return "".join(found.groups("")).upper() if found else None


def chosen_letter(answer: str, last_option: str) -> str | None:
    """None if the answer names no option, or more than one. Letters past `last_option` are not options."""
    text = _WORD.sub("", _MARKUP.sub("", answer).strip())
    if (only := _ONLY_LABEL.fullmatch(text)) and (only[1] or only[2].islower()):
        return (only[1] or only[2]).upper()
    if leading := _LEADING_LABEL.match(text):
        rest = _REASON.split(text[leading.end() :])[0].strip()
        is_list = not re.search(r"\w\w", re.sub(r"\b(?:and|or)\b", "", rest))
        others = _LETTER.findall(rest) if is_list else map("".join, _OTHER_LABEL.findall(rest))
        named = {leading[1], *others}
    else:
        # "C, not B" names C, and "it is not C" names none.
        sentences = re.split(r"(?<=[.!?;])\s|\n", text)
        named = {letter for item in sentences for letter in _claimed(item)}
    named = {letter for letter in named if letter <= last_option}
    return named.pop() if len(named) == 1 else None


def is_only_in_names(letter: str, answer: str) -> bool:
    """Whether the answer has the letter only at the end of names, such as "Vitamin D"."""
    text = _MARKUP.sub("", answer.replace(f"*{letter}*", f"({letter})"))
    uses = re.findall(rf"(?:\b([a-zA-Z'\u2019]+) +)?\b{letter}\b(\)?)", text)
    return bool(uses) and all(word and not (bracket or _LEAD_IN.fullmatch(word)) for word, bracket in uses)


def _claimed(sentence: str) -> list[str]:
    sentence = re.split(r"\b(?:because|since)\b", sentence)[0]
    if re.search(r"\b[A-Z]\)? (?:is|are) ?(?:not|n't|wrong|incorrect|false)\b", sentence):
        return []
    return _LETTER.findall(_REASON.split(sentence)[0])
