"""Whether a reply gives an expected answer. docs/batch.md states the rule.

A sweep's replies may be long and degenerate, so no pattern here scans far from each place at which it might start.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # In these scripts, each character counts as a word.
WORD = rf"(?:(?<!\w)-)?\d+(?:[.,]\d+)*(?![^\W{_UNSPACED}])|[{_UNSPACED}]|[^\W{_UNSPACED}]+"
# Unlike punctuation, signs make another text of it: C, C# and C++ are three.
_TOKEN = re.compile(rf"(?:{WORD})(?:[+#]+(?![\w+#]))?|[-+×/^=<>&|@#%]|[^\w\s\x00-\x7f¡¿–—‘“”«»…。、「」]")
_HYPHEN = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d])")

# From Markdown and LaTeX to plain text, in this order.
_PLAIN = {
    r"[⁰¹²³⁴-⁹]+": r"^\g<0>",
    r"−": "-",
    r"’": "'",
    r"\\(?:text|math)[a-z]*\{([^{}]*)\}": r"\1",
    r"\\[dt]?frac\{([\w.]*)\}\{([\w.]*)\}": r"\1/\2",
    r"\^\{?\\circ\}?": "°",
    r"\{,\}|,\\!": ",",
    r"\\times|\\cdot|(?<=\d) \* (?=\d)|(?<=\d)\*(?=\d)": "×",
    r"\\[][()]|\\?\$|\\(?=%)|[*`]|\b_+|(?<!_)_++\b": "",
}

# Where a reply says what its answer is.
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>([^<]*)</answer>")
_ANSWER_IS = re.compile(
    r'(?:\banswer|\b(?:correct|right|best) (?:option|choice))"? ?(?:is\b:?|(?:would|must) be\b|[:=])\s*'
    r"|^#### (?=-?[\d,.]+$)",
    re.IGNORECASE | re.MULTILINE,
)
_IS_THE_ANSWER = re.compile(r" is (?:the (?:correct |right )?answer|correct)\b")
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])\.\s|[!?]\s|[\n。]")  # Not after "J." or "St."

# What a reply mentions without giving it as its answer.
_CLAUSE = r"(?:(?![,;:.!?]\s| but )[^\n])*"
_CONTRAST = "not(?! only)|never|neither|nor|than|instead of|unlike|although|though|whereas"
_DENIED = re.compile(
    rf"(?<!\S)\S++(?= is(?: wrong| incorrect| not(?! only)|n't)\b)|(?:\b(?:{_CONTRAST})|n't)\b{_CLAUSE}", re.IGNORECASE
)
_REASON = re.compile(rf"\b(?:because|since)\b{_CLAUSE}", re.IGNORECASE)
_ASIDE = re.compile(rf"\([^()]*\)|{_REASON.pattern}", re.IGNORECASE)
_ALTERNATIVES = re.compile(r"(?<!\S)(?:\S+, ){0,8}\S++(?: or (?:maybe |perhaps )?\S+)+")
_JOINT = re.compile(r"""[)"']?(?: ?[,/] ?|,? (?:or|and|to)(?: maybe| perhaps)? |[-–])[("']?""")
_OPERANDS = re.compile(
    r"(?<![\w.])[\w.]++(?:(?: ?[+×÷^] ?| [-/x] )-?[\w.]*\w)+"
    r"|(?<!\S)\S*(?:\\[a-z]|[√π])\S*"
    r"|\b\d++,\d\d?\b(?!,\d)"  # A decimal comma, or two numbers?
)

_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60}"
_NUMBER = re.compile(
    rf"(?<![A-Za-z\d.])(?<!\d:)(?P<digits>(?:(?<![\w)])-)?(?:{_DIGITS})(?:e[-+]?\d{{1,3}})?)"
    r"(?:/(?P<denominator>[1-9]\d{0,60}))?(?![.:]?\d|[A-Za-z]\b)"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_RESULTS = (  # Where a sentence has its result, the surest first.
    re.compile(r".*=(.*)"),
    re.compile(r"(\S+) is the\b"),
    re.compile(r"(?!.*(?:, |\bbecause|\bsince)).*\b(?:is|are|was|were|equals) (.*)"),
)
_YEAR = re.compile(r"[12]\d{3}")

# Inside a sentence, "A", "I" and "no" are ordinary words.
_STANDS_ALONE = r"(?! (?!(?:is|or|and|because|since|as|seems|would)\b)[a-z])"
_LETTER = re.compile(
    rf"(?<![A-Za-z\d'.°-])(?:[AI]{_STANDS_ALONE}|(?<=[a-z] )A|[B-HJ-Z]|[a-z](?=\))|\A[a-z](?=[.,]|\Z))"
    r"(?![A-Za-z\d+#-]|['.]\w)"
)
_OPTION = re.compile(r"\(?([A-Za-z])[).]?")
_OPTION_LABEL = re.compile(r"^[-( ]{0,4}[A-Za-z][).:](?!\w)|\b[A-Z]\)", re.MULTILINE)
_VERDICT = re.compile(rf"\b(?:yes|true|false|no{_STANDS_ALONE})\b", re.IGNORECASE)

Mention = set[object]  # Its values: several, if it is a list, a range or a hedge.


def is_right(reply: str, expected: Sequence[str], *, exact: bool, is_cut_off: bool = False) -> bool:
    text = _plain(reply.rpartition("</think>")[2].partition("<think>")[0])
    return any(
        reply.strip() == answer.strip()
        or _is_all_of(text, _plain(answer))
        or (not exact and _gives(text, _plain(answer), is_cut_off=is_cut_off))
        for answer in expected
    )


def _plain(text: str) -> str:
    for pattern, replacement in _PLAIN.items():
        text = re.sub(pattern, replacement, text)
    return unicodedata.normalize("NFKC", text).replace("⁄", "/").strip()


def _is_all_of(text: str, answer: str) -> bool:
    if (number := _NUMBER.fullmatch(answer)) and (given := _NUMBER.fullmatch(text.removesuffix("."))):
        return _value(number) == _value(given)
    return bool(tokens := _tokens(answer)) and tokens == _tokens(text)


def _gives(text: str, answer: str, *, is_cut_off: bool) -> bool:
    marked = _marked(text)
    if number := _NUMBER.fullmatch(answer.removesuffix("%")):
        return _number_in(text, marked, is_cut_off=is_cut_off) == {_value(number)}
    if option := _OPTION.fullmatch(answer):
        return _letter_in(text, marked) == {option[1].lower()}
    if _VERDICT.fullmatch(answer):
        verdicts = _words_in(marked, _VERDICT) or _words_in(text, _VERDICT)
        return verdicts[:1] == [{answer.lower()}]
    return _holds(marked or text, answer)


def _marked(text: str) -> str:
    """What the reply last calls its answer, if anything."""
    if boxes := _BOXED.findall(text):
        return "".join(boxes[-1]).strip()
    if len(parts := _ANSWER_IS.split(text)) > 1:
        return _SENTENCE_END.split(parts[-1], maxsplit=1)[0]
    if len(parts := _IS_THE_ANSWER.split(text)) > 1:
        return re.split(r"[,;:.!?]\s|\n", parts[-2])[-1]
    return ""


def _number_in(text: str, marked: str, *, is_cut_off: bool) -> Mention | None:
    if found := _numbers(marked.rpartition("=")[2]):
        return found[0]
    if alone := _NUMBER.fullmatch(_first_line(text)):
        return {_value(alone)}
    last = next(filter(_numbers, reversed(_SENTENCE_END.split(text))), None)
    if last is None or (is_cut_off and len(_numbers(text)) > 1):  # Its last number is likely a step on the way.
        return None
    for pattern in _RESULTS:
        if (result := pattern.match(last)) and (found := _numbers(result[1])):
            return found[0]
    return _numbers(last)[-1]


def _first_line(text: str) -> str:
    return text.partition("\n")[0].strip().removesuffix(".")


def _numbers(text: str) -> list[Mention]:
    """Those in brackets or in a reason count only if there are no others."""
    stated = _OPERANDS.sub(";", _DENIED.sub(";", text))
    return _mentions(_ASIDE.sub(";", stated), _NUMBER, _value) or _mentions(stated, _NUMBER, _value)


def _value(number: re.Match[str]) -> Fraction:
    value = Fraction(number["digits"].replace(",", "")) / int(number["denominator"] or 1)
    return value * _SCALES.get(number["scale"], 1)


def _letter_in(text: str, marked: str) -> Mention:
    if found := _words_in(marked, _LETTER):
        return found[0]
    if len(alone := _first_line(text)) == 1:
        return {alone.lower()}
    found = _words_in(_REASON.sub(";", text), _LETTER)
    opens_with_one_option = _OPTION_LABEL.match(text) and len(_OPTION_LABEL.findall(text)) == 1
    return found[0] if found and opens_with_one_option else set().union(*found)


def _words_in(text: str, pattern: re.Pattern[str]) -> list[Mention]:
    return _mentions(_DENIED.sub(";", text), pattern, lambda match: match[0].lower())


def _mentions(text: str, pattern: re.Pattern[str], value_of: Callable[[re.Match[str]], object]) -> list[Mention]:
    mentions: list[Mention] = []
    end = 0
    for match in pattern.finditer(text):
        between = text[end : match.start()]
        ends_a_date = between == ", " and _YEAR.fullmatch(match[0])
        if not mentions or not _JOINT.fullmatch(between) or ends_a_date:
            mentions.append(set())
        mentions[-1].add(value_of(match))
        end = match.end()
    return mentions


def _holds(text: str, answer: str) -> bool:
    for pattern in (_DENIED, _ALTERNATIVES):
        if not pattern.search(answer):
            text = pattern.sub(";", text)
    wanted = _tokens(answer)
    return f" {wanted} " in f" {_tokens(text)} " if wanted else answer in text.split()


def _tokens(text: str) -> str:
    """With a space between each two."""
    return " ".join(_TOKEN.findall(_HYPHEN.sub(" ", text.casefold())))
