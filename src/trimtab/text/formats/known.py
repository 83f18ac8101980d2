"""Formats that no template shows in full, and the forms of a call that are read from every model."""

from __future__ import annotations

from trimtab.text.formats.description import CallFormat, ChatFormat, ReasoningFormat

_ARGUMENTS = '{"name": "{name}", "arguments": {arguments}}'
_PARAMETERS = '{"name": "{name}", "parameters": {arguments}}'

PLAIN = CallFormat(call=_ARGUMENTS)  # What a model is asked for when its template knows no tools.
FENCED = CallFormat(open="```json\n", call=_ARGUMENTS, close="\n```")
HERMES = CallFormat(call=f"<tool_call>\n{_ARGUMENTS}\n</tool_call>", separator="\n", opener="<tool_call>")
LLAMA_3 = CallFormat(call=_PARAMETERS)
MISTRAL = CallFormat(open="[TOOL_CALLS][", call=_ARGUMENTS, separator=", ", close="]", opener="[TOOL_CALLS]")
# Qwen3-Coder and Qwen3.5 often leave out the <tool_call> around this.
FUNCTION_TAGS = CallFormat(
    call="<function={name}>{arguments}\n</function>",
    separator="\n",
    opener="<function=",
    argument="\n<parameter={key}>\n{value}\n</parameter>",
)

COMMON_CALLS = (
    HERMES,
    CallFormat(call=f"<tool_call>\n{FUNCTION_TAGS.call}\n</tool_call>", argument=FUNCTION_TAGS.argument),
    MISTRAL,
    CallFormat(call="[TOOL_CALLS]{name}[ARGS]{arguments}"),
    CallFormat(call="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"),
    CallFormat(open="<|python_tag|>", call=_PARAMETERS),
    CallFormat(call='{"type": "function", "name": "{name}", "parameters": {arguments}}'),
    PLAIN,
    LLAMA_3,
)

_LFM2 = CallFormat(
    open="<|tool_call_start|>[",
    call="{name}({arguments})",
    separator=", ",
    close="]<|tool_call_end|>",
    opener="<|tool_call_start|>",
    argument="{key}={value}",
    argument_separator=", ",
    quote='"',
)
_APRIEL = CallFormat(
    open="<tool_calls>[", call=_ARGUMENTS, separator=", ", close="]</tool_calls>", opener="<tool_calls>"
)
_GRANITE_3 = CallFormat(open="<|tool_call|>[", call=_ARGUMENTS, separator=", ", close="]", opener="<|tool_call|>")

# For a template that asks for calls and writes none itself: by the text that gives its family away.
CALLS_BY_SIGN = {
    "<tool_calls>": _APRIEL,
    "<tool_call>": HERMES,
    "[TOOL_CALLS]": MISTRAL,
    "<|tool_call|>": _GRANITE_3,
    "List of tools: ": _LFM2,
    "ipython": LLAMA_3,
}

REASONING_MARKERS = tuple(
    ReasoningFormat(open=opening, close=closing)
    for opening, closing in (
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<thought>", "</thought>"),
        ("<|channel>thought", "<channel|>"),
        ("<|inner_prefix|>", "<|inner_suffix|>"),
    )
)


def _harmony_call(opener: str, rest: str) -> CallFormat:
    return CallFormat(call=f"{opener}{{name}}{rest}<|message|>{{arguments}}", opener=opener.lstrip())


# gpt-oss writes a reply as several messages, each on a channel. A call names its tool before or after the channel.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_HARMONY = ChatFormat(
    reasoning=ReasoningFormat(open="<|channel|>analysis<|message|>", close=_NEXT_MESSAGE),
    answer="<|channel|>final<|message|>",
    markup=(
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        _NEXT_MESSAGE,
        "<|end|>",
    ),
    calls=(
        *(
            _harmony_call(" to=functions.", f"<|channel|>commentary{kind}")
            for kind in (" json", " <|constrain|>json", "")
        ),
        *(
            _harmony_call(f"<|channel|>{channel} to=functions.", kind)
            for channel in ("commentary", "analysis")
            for kind in (" <|constrain|>json", " json", "")
        ),
    ),
)

# What is given here is not derived from a template that holds the sign.
FORMATS_BY_SIGN = {
    "<|channel|>analysis": _HARMONY,
    "<|START_RESPONSE|>": ChatFormat(markup=("<|START_RESPONSE|>", "<|END_RESPONSE|>")),
}


def forms_read(chat_format: ChatFormat) -> tuple[CallFormat, ...]:
    """The forms that count as a call in a model's reply: its own first."""
    return tuple(dict.fromkeys((*chat_format.calls, *COMMON_CALLS, *(() if chat_format.calls else (FENCED,)))))
