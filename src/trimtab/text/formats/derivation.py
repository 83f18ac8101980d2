"""Deriving a `ChatFormat` from a chat template.

The template is made to write calls whose names, keys and values are known. The text around those is the format.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

from trimtab.text.formats import known
from trimtab.text.formats.description import ATOM, MARKER, PLACEHOLDER, CallFormat, ChatFormat, ReasoningFormat
from trimtab.text.messages import Message
from trimtab.text.probes import (
    ANSWER_TEXT,
    CALL_IDS,
    FIRST_TOOL,
    QUESTION,
    SECOND_TOOL,
    TemplateAbilities,
    calling,
    said,
)
from trimtab.text.replies.parser import ReplyParser
from trimtab.text.tools import CallDelta, Toolset

# The text of a chat that offers the probes' tools, or nothing if the template fails. It ends with the last message
# if that is the assistant's, and else with the prompt for a reply.
Transcribe = Callable[[Sequence[Message]], str]

_THINKING_TAG = re.compile(r"<(\w+:think|think:\w+)>")
_CALL_WORDS = re.compile("tool|call|function|action", re.IGNORECASE)
_JSON_ARGUMENTS = re.compile(r'\{\s*"key_a"\s*:\s*"value_a"\s*,[^{}]*\}')
_LISTED_ARGUMENTS = re.compile("key_a(.*?)value_a(.*?)key_b(.*?)73914(.*?)key_c.*?value_c", re.DOTALL)
_TRIAL_ARGUMENTS = {"key_a": "two words", "key_b": 7, "key_c": ["x", {"y": 1.5}], "key_d": True}


def derive_format(source: str, transcribe: Transcribe, abilities: TemplateAbilities) -> ChatFormat:
    """It has no calls if the template writes none, or writes them in a way that is not understood."""
    given = next((each for sign, each in known.FORMATS_BY_SIGN.items() if sign in source), ChatFormat())
    reasoning = given.reasoning or reasoning_format(source)
    calls = given.calls or _call_formats(source, partial(_turn, transcribe, reasoning), abilities)
    return ChatFormat(reasoning=reasoning, calls=calls, answer=given.answer, markup=given.markup)


def reasoning_format(source: str) -> ReasoningFormat | None:
    candidates = [ReasoningFormat(open=f"<{tag}>", close=f"</{tag}>") for tag in _THINKING_TAG.findall(source)]
    for markers in (*candidates, *known.REASONING_MARKERS):
        if markers.open in source or markers.close in source:
            on_its_own_line = f"\\n{markers.close}" in source  # In one of the template's strings.
            return markers.model_copy(update={"before_close": "\n" if on_its_own_line else ""})
    return None


def _call_formats(
    source: str, turn_of: Callable[[Message], str], abilities: TemplateAbilities
) -> tuple[CallFormat, ...]:
    if not abilities.calls:
        by_sign = [form for sign, form in known.CALLS_BY_SIGN.items() if sign in source]
        return tuple(by_sign[:1]) if abilities.tools else ()
    turn = turn_of(calling(2 if abilities.parallel_calls else 1))
    try:
        form = _derive_calls(turn, parallel=abilities.parallel_calls)
    except ValueError:
        return ()
    if not _reads_back(form, turn_of(calling(arguments=_TRIAL_ARGUMENTS))):
        return ()
    wraps_function_tags = "<function={name}>" in form.call and form.argument and form.opener != "<function="
    return (form, known.FUNCTION_TAGS) if wraps_function_tags else (form,)


def _turn(transcribe: Transcribe, reasoning: ReasoningFormat | None, message: Message) -> str:
    """What the model writes for this message, after any reasoning and before the end of its turn."""
    text = transcribe([QUESTION, message])
    prompt = transcribe([QUESTION])
    plain = transcribe([QUESTION, said("assistant", ANSWER_TEXT)])
    # A prompt may open the turn otherwise than a past turn is opened.
    text = text.removeprefix(prompt if text.startswith(prompt) else _shared_start(text, plain))
    if reasoning and reasoning.close in text.partition(FIRST_TOOL)[0]:
        text = text.partition(reasoning.close)[2]
    ending = plain.partition(ANSWER_TEXT)[2]
    turn_end = MARKER.match(ending.lstrip())
    last_value = max(text.rfind("value_c"), 0)
    if turn_end and (place := text.find(turn_end[0], last_value)) > 0:
        return text[:place]
    return text.removesuffix(_shared_end(text, ending))


def _derive_calls(turn: str, *, parallel: bool) -> CallFormat:
    turn = re.sub(f"{FIRST_TOOL}|{SECOND_TOOL}", "{name}", turn)
    turn = re.sub("|".join(CALL_IDS), "{id}", turn)
    turn = re.sub(r"\b[012]\b", "{index}", turn)

    fields: dict[str, str] = {}
    if _JSON_ARGUMENTS.search(turn):
        around = _JSON_ARGUMENTS.split(turn)
    else:
        around, fields = _split_at_listed_arguments(turn)
    if len(around) != (3 if parallel else 2):
        raise ValueError("the arguments do not stand once in each call")
    if parallel:
        first, middle, last = around
        head = _shared_end(first, middle)
        tail = _shared_start(middle.removesuffix(head), last)
        fields["open"] = first.removesuffix(head)
        fields["separator"] = middle.removesuffix(head).removeprefix(tail)
        fields["close"] = last.removeprefix(tail)
    else:
        head, tail = around
    opener = _opener(fields.get("open", "") + head)
    return CallFormat.model_validate({**fields, "call": f"{head}{{arguments}}{tail}", "opener": opener})


def _split_at_listed_arguments(turn: str) -> tuple[list[str], dict[str, str]]:
    """The text around each call's arguments, and the fields of a `CallFormat` that describe those."""
    found = _LISTED_ARGUMENTS.search(turn)
    if found is None:
        raise ValueError("the arguments are neither JSON nor listed")
    before_string, after_string, before_number, after_number = found.groups()
    # What a string has around it, and a number lacks, is its quote.
    quote = before_string.removeprefix(before_number) if before_string.startswith(before_number) else ""
    if after_string != quote + after_number:
        raise ValueError("a string and a number end differently")
    before_key = _shared_end(turn[: found.start()], after_number)
    between = after_number.removesuffix(before_key)
    after_value = _shared_start(between, turn[found.end() :].removeprefix(quote))

    fields = {
        "argument": f"{before_key}{{key}}{before_number}{{value}}{after_value}",
        "argument_separator": between.removeprefix(after_value),
    }
    if quote:
        fields["quote"] = quote
    elif before_string != before_number:
        fields["string_argument"] = f"{before_key}{{key}}{before_string}{{value}}{after_value}"
    arguments = f"{re.escape(before_key)}key_a.*?value_c{re.escape(quote + after_value)}"
    return re.split(arguments, turn, flags=re.DOTALL), fields


def _opener(start: str) -> str:
    """The first marker, if it speaks of calls. Another, such as a turn's header, may be followed by anything."""
    fixed = PLACEHOLDER.split(start.lstrip())[0]
    if marker := MARKER.match(fixed):
        return marker[0] if _CALL_WORDS.search(marker[0]) else ""
    return fixed if fixed.startswith("<") and _CALL_WORDS.search(fixed) else ""


def _reads_back(form: CallFormat, turn: str) -> bool:
    parameters = {"properties": {"key_a": {"type": "string"}}}
    toolset = Toolset(({"function": {"name": FIRST_TOOL, "parameters": parameters}},))
    parser = ReplyParser(ChatFormat(calls=(form,)), toolset)
    parts = [*parser.feed(turn), *parser.finish()]
    try:
        arguments = json.loads("".join(part.arguments for part in parts if isinstance(part, CallDelta)))
    except ValueError:
        return False
    return bool(arguments == _TRIAL_ARGUMENTS)


def _shared_start(left: str, right: str) -> str:
    """In whole atoms, so that no marker is cut in two."""
    return "".join(_shared(ATOM.findall(left), ATOM.findall(right)))


def _shared_end(left: str, right: str) -> str:
    return "".join(_shared(ATOM.findall(left)[::-1], ATOM.findall(right)[::-1])[::-1])


def _shared(left: list[str], right: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(left, right, strict=False))]
