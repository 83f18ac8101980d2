"""Learning what a chat template can take, by rendering small chats with it and looking for their words."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, get_args

from trimtab.text.messages import Message, MessageCall, Role

# Gives a template's text for these variables, or nothing if it fails.
Render: TypeAlias = Callable[[Mapping[str, Any]], str]

FIRST_TOOL = "probe_first"
SECOND_TOOL = "probe_second"
ARGUMENTS = {"key_a": "value_a", "key_b": 73914, "key_c": "value_c"}
CALL_IDS = ("a1b2c3d4e", "f5g6h7i8j")
ANSWER_TEXT = "probed_answer"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "An argument."}
        for key, value in ARGUMENTS.items()
    },
    "required": list(ARGUMENTS),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in (FIRST_TOOL, SECOND_TOOL)
]


@dataclass(frozen=True)
class TemplateAbilities:
    """What a template shows without failing. The defaults leave a chat as it is."""

    needs_tool_list: bool = False  # Even an empty one.
    needs_parts: frozenset[Role] = frozenset()  # The roles whose content it reads only as a list of parts.
    shows_names: frozenset[Role] = frozenset(get_args(Role))  # The roles whose speaker it names.
    turns: bool = True  # Else it is given one message.
    needs_user: bool = False  # To speak first.
    system: bool = True
    several_systems: bool = True
    later_system: bool = True
    system_in_tool_loop: bool = True  # Mistral Nemo's shows it only if the last message is the user's.
    any_role_order: bool = True  # Else user and assistant must take turns.
    tools: bool = True
    calls: bool = True
    results: bool = True
    needs_results: bool = False  # For every call.
    empty_results: bool = True
    parallel_calls: bool = True
    # Where the text goes that an assistant wrote along with its calls.
    text_with_calls: Literal["beside", "before", "spliced"] = "beside"
    arguments_as_text: bool = False
    null_content: bool = False  # It shows calls only where the content is null.
    call_ids: Literal["any", "nine characters", "named"] = "any"
    needs_reasoning: bool = False  # In each of the assistant's messages, even if empty.
    reasoning_key: str = _REASONING_KEYS[0]


def said(role: Role, content: str) -> Message:
    return {"role": role, "content": content}


def calling(count: int = 1, content: str = "", arguments: Mapping[str, Any] = ARGUMENTS) -> Message:
    calls: list[MessageCall] = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": dict(arguments)}}
        for call_id, name in zip(CALL_IDS[:count], (FIRST_TOOL, SECOND_TOOL), strict=False)
    ]
    return {**said("assistant", content), "tool_calls": calls}


def _result(index: int = 0) -> Message:
    name = (FIRST_TOOL, SECOND_TOOL)[index]
    return {**said("tool", f"probed_result_{index}"), "tool_call_id": CALL_IDS[index], "name": name}


QUESTION = said("user", "probed_question")
_SECOND_QUESTION = said("user", "probed_follow_up")
_ANSWER = said("assistant", ANSWER_TEXT)


def find_abilities(
    render: Render, spell: Callable[[Sequence[Message], TemplateAbilities], object]
) -> TemplateAbilities:
    """`spell` gives messages the keys and types that some abilities call for."""
    abilities = TemplateAbilities()

    def text_of(messages: Sequence[Message], tools: object = None) -> str:
        spelt = spell(messages, abilities)
        return render({"messages": spelt, "tools": tools or ([] if abilities.needs_tool_list else None)})

    def shows(*messages: Message, tools: object = None) -> bool:
        text = text_of(messages, tools)
        return all(message["content"] in text for message in messages)

    def adopt_if_it_helps(change: Mapping[str, Any], *messages: Message, tools: object = None) -> None:
        nonlocal abilities
        if not shows(*messages, tools=tools):
            unchanged = abilities
            abilities = replace(abilities, **change)
            abilities = abilities if shows(*messages, tools=tools) else unchanged

    def try_parts(role: Role, *messages: Message, tools: object = None) -> None:
        adopt_if_it_helps({"needs_parts": abilities.needs_parts | {role}}, *messages, tools=tools)

    for needs_tool_list in (False, True):
        abilities = TemplateAbilities(needs_tool_list=needs_tool_list)
        try_parts("user", QUESTION)
        if shows(QUESTION):
            break
    else:
        return TemplateAbilities()
    system = said("system", "probed_system")
    try_parts("system", system, QUESTION)
    try_parts("assistant", QUESTION, _ANSWER, _SECOND_QUESTION)
    adopt_if_it_helps({"needs_reasoning": True}, QUESTION, _ANSWER, _SECOND_QUESTION)
    chats = {"system": [system, QUESTION], "user": [QUESTION], "assistant": [QUESTION, _ANSWER, _SECOND_QUESTION]}
    chats["tool"] = [QUESTION, _ANSWER, said("tool", "probed_result")]
    named = {role: text_of([each | {"name": f"probed_{each['role']}_name"} for each in chats[role]]) for role in chats}
    developer = said("system", "probed_developer")
    abilities = replace(
        abilities,
        shows_names=frozenset(role for role in get_args(Role) if f"probed_{role}_name" in named.get(role, "")),
        system=shows(system, QUESTION),
        several_systems=shows(system, developer, QUESTION),
        later_system=shows(system, QUESTION, _ANSWER, developer, _SECOND_QUESTION),
        any_role_order=shows(_ANSWER, QUESTION, _SECOND_QUESTION),
    )
    offered = text_of([QUESTION], TOOLS)
    if FIRST_TOOL not in offered and "value_a" not in text_of([QUESTION, calling()], TOOLS):
        # Some templates join the arguments to other text, and so fail unless those are text too.
        abilities = replace(abilities, arguments_as_text=True, null_content=True)
        if "value_a" not in text_of([QUESTION, calling()], TOOLS):
            return replace(abilities, tools=False, calls=False, results=False)

    loop = [QUESTION, calling(), _result()]
    known = replace(abilities, tools=FIRST_TOOL in offered)
    for as_text, null_content in ((False, False), (True, False), (False, True), (True, True)):
        abilities = replace(known, arguments_as_text=as_text, null_content=null_content)
        text = text_of(loop, TOOLS)
        if "value_a" in text and "{'key_a'" not in text:  # Python's way of printing is no format.
            break
    else:
        abilities = replace(known, calls=False)
        try_parts("tool", QUESTION, _ANSWER, _result(), tools=TOOLS)
        return replace(abilities, results=shows(QUESTION, _ANSWER, _result(), tools=TOOLS))

    try_parts("tool", *loop, tools=TOOLS)
    abilities = replace(abilities, results=shows(*loop, tools=TOOLS))
    abilities = replace(abilities, system_in_tool_loop="probed_system" in text_of([system, *loop], TOOLS))
    foreign_call = calling()
    foreign_call["tool_calls"][0]["id"] = "call_1"
    if CALL_IDS[0] in text and text.count(FIRST_TOOL) <= offered.count(FIRST_TOOL):
        abilities = replace(abilities, call_ids="named")  # It writes the id, and expects the tool's name in it.
    elif not text_of([QUESTION, foreign_call, _result() | {"tool_call_id": "call_1"}], TOOLS):
        abilities = replace(abilities, call_ids="nine characters")

    thinking = calling() | {"reasoning_content": "probed_thought"}
    for key in _REASONING_KEYS:
        abilities = replace(abilities, reasoning_key=key)
        if "probed_thought" in text_of([QUESTION, thinking, _result()], TOOLS):
            break
    else:
        abilities = replace(abilities, reasoning_key=_REASONING_KEYS[0])
    preamble = calling(content="probed_preamble") | {"reasoning_content": "probed_thought"}
    rest = (_result(), _ANSWER, _SECOND_QUESTION)
    text = text_of([QUESTION, preamble, *rest], TOOLS)
    if "probed_preamble" not in text or "value_a" not in text:
        before = shows(QUESTION, said("assistant", "probed_preamble"), calling(), *rest, tools=TOOLS)
        abilities = replace(abilities, text_with_calls="before" if before else "spliced")
    two_calls = text_of([QUESTION, calling(2), _result(0), _result(1)], TOOLS)
    # Kimi's templates name a result after the oldest call that has none, in whichever turn that was.
    second_call = calling() | {"tool_calls": calling(2)["tool_calls"][1:]}
    skipping = text_of([QUESTION, calling(), _SECOND_QUESTION, second_call, _result(1)], TOOLS)
    misnamed = FIRST_TOOL in skipping.partition("probed_result_1")[0].rpartition("value_c")[2]
    empty = text_of([QUESTION, calling(), _result() | {"content": ""}, _SECOND_QUESTION], TOOLS)
    return replace(
        abilities,
        parallel_calls=two_calls.count("value_a") > 1,
        needs_results=misnamed,
        empty_results=empty != text_of([QUESTION, calling(), _SECOND_QUESTION], TOOLS),
    )
