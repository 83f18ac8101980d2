"""Building a chat's prompt for one model: its template, what that can take, and the format of its replies."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trimtab.errors import RequestError, bad_field, brief
from trimtab.text import probes
from trimtab.text.chat import ChatTemplate, RenderedChat
from trimtab.text.clock import Clock
from trimtab.text.fitting import completed_tool, fit_messages, spell_message
from trimtab.text.formats.derivation import derive_format
from trimtab.text.formats.description import ChatFormat, ReasoningFormat
from trimtab.text.formats.known import PLAIN
from trimtab.text.messages import Message
from trimtab.text.tools import Toolset

UNKNOWN_CALLS = (
    "this model writes tool calls in a form that Trimtab does not understand, so they may come back as text; "
    'describe the form with --chat-format, or set tool_choice to "required"'
)
_UNKNOWN_REASONING = (
    "this model marks its reasoning in a way that Trimtab does not understand, so it may come back in the answer; "
    "describe it with --chat-format or --reasoning-markers"
)
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_log = logging.getLogger(__name__)


class ChatPrompt(NamedTuple):
    rendered: RenderedChat
    warnings: list[str]
    reasoning_off: bool  # The caller has asked for none, whether or not the template has a way to say so.
    date: str | None  # Gives the same prompt again. None if the template read no clock.


class ChatBuilder:
    """What is given of `chat_format` replaces what is derived. `reasoning_markers` make the model always reason."""

    def __init__(
        self,
        template: ChatTemplate,
        chat_format: ChatFormat | None = None,
        reasoning_markers: tuple[str, str] | None = None,
    ) -> None:
        self.template = template
        self._abilities = probes.find_abilities(template.probe, spell_message)
        fields = dict(derive_format(template.source, self._transcribe, self._abilities))
        if chat_format:
            fields |= {name: getattr(chat_format, name) for name in chat_format.model_fields_set}
        if reasoning_markers:
            fields["reasoning"] = _given_reasoning(reasoning_markers)
        self.format = ChatFormat(**fields)

        self.has_unknown_calls = not self.format.calls and self._writes("value_a", probes.calling())
        if self.has_unknown_calls:
            _log.warning(UNKNOWN_CALLS)
        thinking = probes.calling() | {"reasoning_content": "probed_thought"}
        if not self.format.reasoning and self._writes("probed_thought", thinking):
            _log.warning(_UNKNOWN_REASONING)

    def build(
        self,
        messages: Sequence[Message],
        toolset: Toolset | None,
        variables: Mapping[str, Any],
        *,
        continue_final: bool,
        date: str | None = None,
    ) -> ChatPrompt:
        clock = Clock(date)
        tools: Sequence[Mapping[str, Any]] = toolset.tools if toolset else ()
        if toolset and not self._abilities.tools:
            tools = toolset.callable_tools
        fitted, unused = self._fit_variables(variables)
        try:
            rendered = self._render(messages, tools, fitted, continue_final, clock)
        except RequestError:
            if (completed := list(map(completed_tool, tools))) == list(tools):
                raise
            rendered = self._render(messages, completed, fitted, continue_final, clock)

        warnings = [f"the chat template takes no variable {brief(unused)[1:-1]}"] if unused else []
        has_text_with_calls = any("tool_calls" in message and message["content"].strip() for message in messages)
        if has_text_with_calls and self._abilities.text_with_calls == "nowhere":
            warnings.append("the chat template leaves out the text of an assistant's message that has tool calls")
        return ChatPrompt(rendered, warnings, _wants_reasoning(variables) is False, clock.pin)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        continue_final: bool,
        clock: Clock,
    ) -> RenderedChat:
        reasoning = self.format.reasoning
        return self.template.render(
            messages,
            tools,
            variables,
            continue_final=continue_final,
            fit=self._fit,
            # Templates find past reasoning by these, and a reply may be begun with one.
            assistants_markers=(reasoning.open, reasoning.close) if reasoning else (),
            clock=clock,
        )

    def _fit(self, context: dict[str, Any]) -> dict[str, Any]:
        abilities = self._abilities
        tools = context["tools"] or []
        form = self.format.calls[0] if self.format.calls else PLAIN
        messages = self._spelt(fit_messages(context["messages"], tools, abilities, form))
        if not (tools and abilities.tools):
            tools = [] if abilities.needs_tool_list else None
        return context | {"messages": messages, "tools": tools}

    def _spelt(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        return [spell_message(message, self._abilities) for message in messages]

    def _fit_variables(self, variables: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Reasoning is switched under the template's own names. Also returns the variables that have no effect."""
        template = self.template
        fitted = dict(variables)
        honoured = set()
        wanted = _wants_reasoning(variables)
        if wanted is not None:
            fitted = {name: wanted for name in _THINKING_SWITCHES if template.uses(name)} | fitted
            if self.format.reasoning or not wanted or template.uses("thinking"):
                honoured.add("enable_thinking")
        if variables.get("reasoning_effort") == "none":
            honoured.add("reasoning_effort")
            if not re.search("""["']none["']""", template.source):
                fitted["reasoning_effort"] = "low"
        unused = [
            name for name in variables if name in ("messages", "tools") or not (name in honoured or template.uses(name))
        ]
        return fitted, unused

    def _transcribe(self, messages: Sequence[Message]) -> str:
        fitted = self._spelt(fit_messages(messages, (), self._abilities))
        asks = messages[-1]["role"] != "assistant"
        return self.template.probe({"messages": fitted, "tools": probes.TOOLS, "add_generation_prompt": asks})

    def _writes(self, word: str, message: Message) -> bool:
        return self._abilities.calls and word in self._transcribe([probes.QUESTION, message])


def _given_reasoning(markers: tuple[str, str]) -> ReasoningFormat:
    for marker in markers:
        if not isinstance(marker, str) or not marker.strip():
            raise bad_field("reasoning_markers", marker, "must be text that is not blank")
    return ReasoningFormat(open=markers[0], close=markers[1], always=True)


def _wants_reasoning(variables: Mapping[str, Any]) -> bool | None:
    """None if the caller has not said."""
    if isinstance(switch := variables.get("enable_thinking"), bool):
        return switch
    effort = variables.get("reasoning_effort")
    return None if effort is None else bool(effort != "none")
