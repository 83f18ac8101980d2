"""Building a chat's prompt for one model: its template, what that can take, and the format of its replies."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from trimtab.errors import RequestError, bad_field, brief
from trimtab.text import probes
from trimtab.text.chat import ChatTemplate, RenderedChat, TemplateError
from trimtab.text.clock import Clock
from trimtab.text.conversation import leading_systems, with_results_tied
from trimtab.text.fitting import ever_plainer, fit_messages, fit_tied, spell_messages
from trimtab.text.formats.derivation import derive_format
from trimtab.text.formats.description import ChatFormat, ReasoningFormat
from trimtab.text.formats.known import PLAIN
from trimtab.text.messages import Message, developer_as_system
from trimtab.text.picture_marks import PictureSpelling
from trimtab.text.probes import TemplateAbilities
from trimtab.text.skeleton import Skeleton
from trimtab.text.splicing import Splicer
from trimtab.text.tool_fitting import Tool, ToolFitter, skeleton_of_tool
from trimtab.text.tools import Toolset
from trimtab.text.variables import fit_variables, wants_reasoning

UNKNOWN_CALLS = (
    "this model writes tool calls in a form that Trimtab does not understand, so they may come back as text; "
    'describe the form with --chat-format, or set tool_choice to "required"'
)
_UNKNOWN_REASONING = (
    "this model marks its reasoning in a way that Trimtab does not understand, so it may come back in the answer; "
    "describe it with --chat-format or --reasoning-markers"
)
_FIRST_TURN = "73160529481736204958"  # Digits, which no change of case or escaping alters.
_log = logging.getLogger(__name__)


class ChatPrompt(NamedTuple):
    rendered: RenderedChat
    warnings: list[str]
    reasoning_off: bool  # The caller has asked for none, whether or not the template has a way to say so.
    date: str | None  # Gives the same prompt again. None if the template read no clock.


class ChatBuilder:
    """What is given of `chat_format` replaces what is derived. `reasoning_markers` make the model always reason.

    `tool_source` is a template that chats with tools get instead. It has a builder, and so a format, of its own.
    """

    def __init__(
        self,
        template: ChatTemplate,
        chat_format: ChatFormat | None = None,
        reasoning_markers: tuple[str, str] | None = None,
        tool_source: str | None = None,
    ) -> None:
        self.template = template
        self.with_tools = self
        if tool_source:
            self.with_tools = ChatBuilder(template.with_source(tool_source), chat_format, reasoning_markers)
        self._abilities = probes.find_abilities(template.probe, spell_messages)
        self._tool_fitter = ToolFitter(template.source, lambda tools: self._ask({}, tools))
        fields = dict(derive_format(template.source, self._transcribe, self._abilities))
        if chat_format:
            fields |= {name: getattr(chat_format, name) for name in chat_format.model_fields_set}
        if reasoning_markers:
            fields["reasoning"] = _given_reasoning(reasoning_markers)
        self.format = ChatFormat(**fields)
        reasoning = self.format.reasoning
        self._reasoning_markers = (reasoning.open, reasoning.close) if reasoning else ()

        self.has_unknown_calls = not self.format.calls and self._writes("value_a", probes.calling())
        if self.has_unknown_calls and not tool_source:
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
        marks: Collection[str] = (),
    ) -> ChatPrompt:
        """The prompt holds every text of the messages and tools, but past reasoning. If none can, it raises.

        `marks` are those of the messages' pictures.
        """
        builder = self.with_tools if toolset else self
        if continue_final and "tool_calls" in messages[-1]:
            raise RequestError("the last message has tool calls, so it cannot be continued", param="messages")
        try:
            return builder._build(messages, toolset and toolset.listed, variables, continue_final, Clock(date), marks)
        except RecursionError:
            raise RequestError("a tool, a call or a variable is nested too deeply", param="messages") from None

    @cached_property
    def picture_spelling(self) -> PictureSpelling:
        return PictureSpelling(self.template.probe)

    def preamble(
        self, messages: Sequence[Message], toolset: Toolset | None, variables: Mapping[str, Any], date: str | None
    ) -> RenderedChat:
        """The start of the prompt that holds only the leading system messages and tools, and may serve other end users.

        Of the variables it gets only the switches, since one such as `documents` holds an end user's text.
        """
        opening = [*leading_systems(developer_as_system(messages)), probes.said("user", _FIRST_TURN)]
        switches = {key: value for key, value in variables.items() if type(value) is bool or key == "reasoning_effort"}
        try:
            rendered = self.build(opening, toolset, switches, continue_final=False, date=date).rendered
        except RequestError:
            return RenderedChat([])
        parts = []
        for text, own in rendered.parts:
            before, found, _ = text.partition(_FIRST_TURN)
            parts.append((before, own))
            if found:
                break
        return rendered._replace(parts=parts)

    def _build(
        self,
        messages: Sequence[Message],
        toolset: Toolset | None,
        variables: Mapping[str, Any],
        continue_final: bool,
        clock: Clock,
        marks: Collection[str],
    ) -> ChatPrompt:
        tied = with_results_tied(developer_as_system(messages))
        fitted, warnings = fit_variables(variables, self.template, self._ask, reasons=bool(self.format.reasoning))
        failures = []
        for abilities in ever_plainer(self._abilities):
            try:
                rendered = self._render_whole(tied, toolset, fitted, abilities, continue_final, clock, marks)
            except TemplateError as failure:
                failures.append(failure)
            else:
                return ChatPrompt(rendered, warnings, wants_reasoning(variables) is False, clock.pin)
        raise failures[0]

    def _render_whole(
        self,
        messages: Sequence[Message],
        toolset: Toolset | None,
        variables: Mapping[str, Any],
        abilities: TemplateAbilities,
        continue_final: bool,
        clock: Clock,
        marks: Collection[str],
    ) -> RenderedChat:
        render = partial(
            self.template.render,
            variables=variables,
            continue_final=continue_final,
            fit=partial(self._fit, abilities, marks),
            reasoning_markers=self._reasoning_markers,
            clock=clock,
        )
        tools: Sequence[Tool] = ()
        if toolset:
            tools = self._tool_fitter.fit(toolset.tools) if abilities.tools else toolset.callable_tools
        rendered = render(messages, tools)

        skeleton = Skeleton(self.template.source)
        bare_tools = [skeleton_of_tool(tool, skeleton) for tool in tools]
        bare = render(skeleton.of_messages(messages, self._reasoning_markers), bare_tools)
        if fault := skeleton.fault(bare.text):
            raise TemplateError(f"the chat template {fault}", param="messages")
        if damaged := skeleton.damaged(rendered.text):  # As by one that removes "/think" from "docs/thinker.md".
            rendered = render(messages, tools, verbatim=frozenset(damaged))
            if damaged := skeleton.damaged(rendered.text):
                raise TemplateError(f"the chat template leaves out some of {brief(damaged[0])}", param="messages")
        return rendered

    def _fit(
        self, abilities: TemplateAbilities, marks: Collection[str], context: dict[str, Any], run: probes.Render
    ) -> str:
        tools = context["tools"] or []
        form = self.format.calls[0] if self.format.calls else PLAIN
        messages = fit_tied(context["messages"], tools, abilities, form, self._reasoning_markers)
        splicer = Splicer(form)
        if abilities.text_with_calls == "spliced":
            messages = splicer.take_texts(messages)
        variables = context | self._spelt(messages, tools if abilities.tools else (), abilities)
        return splicer.put_texts(self.picture_spelling.render(run, variables, marks) if marks else run(variables))

    @staticmethod
    def _spelt(messages: Sequence[Message], tools: Sequence[Tool], abilities: TemplateAbilities) -> dict[str, Any]:
        no_tools: list[Tool] | None = [] if abilities.needs_tool_list else None
        return {"messages": spell_messages(messages, abilities), "tools": tools or no_tools}

    def _ask(self, variables: Mapping[str, Any], tools: Sequence[Tool] = ()) -> str:
        return self.template.probe({**variables, **self._spelt([probes.QUESTION], tools, self._abilities)})

    def _transcribe(self, messages: Sequence[Message]) -> str:
        spelt = self._spelt(fit_messages(messages, (), self._abilities), probes.TOOLS, self._abilities)
        return self.template.probe(spelt | {"add_generation_prompt": messages[-1]["role"] != "assistant"})

    def _writes(self, word: str, message: Message) -> bool:
        return self._abilities.calls and word in self._transcribe([probes.QUESTION, message])


def _given_reasoning(markers: tuple[str, str]) -> ReasoningFormat:
    for marker in markers:
        if not isinstance(marker, str) or not marker.strip():
            raise bad_field("reasoning_markers", marker, "must be text that is not blank")
    return ReasoningFormat(open=markers[0], close=markers[1], always=True)
