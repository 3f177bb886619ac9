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
# Words such as "compound" and "type" are left out, since they also label options.
_NAME_WORDS = "vitamin|hepatitis|influenza|ha?emophilia|immunoglobulin|cytochrome|coenzyme|chlorophyll"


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


def is_only_in_names(letter: str, answer: str, question: str) -> bool:
    """Whether the answer has the letter only in a name, such as "Vitamin D", that option D does not have."""
    name = rf"\b(?i:{_NAME_WORDS}) {letter}\b"
    rest, count = re.subn(name, "", _MARKUP.sub("", answer))
    if not count or re.search(rf"\b{letter}\b", rest):
        return False
    own_option = rf"\b{letter}[)\].:](?:(?!\b[A-Z][)\].:]).){{0,200}}{name}"
    return not re.search(own_option, _MARKUP.sub("", question))


def _claimed(sentence: str) -> list[str]:
    sentence = re.split(r"\b(?:because|since)\b", sentence)[0]
    if re.search(r"\b[A-Z]\)? (?:is|are) ?(?:not|n't|wrong|incorrect|false)\b", sentence):
        return []
    return _LETTER.findall(_REASON.split(sentence)[0])
