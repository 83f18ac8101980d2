"""Dividing a request: what the upstream is asked for, what the gateway supplies, and what is refused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

from trimtab.apis.upstream import Outgoing, Remote, Upstream
from trimtab.apis.writing import Loss
from trimtab.backends.gateway.infill import markers_of, render
from trimtab.backends.gateway.tools import call_schema
from trimtab.core.precedence import check_fit, effective_knobs, refuse_warnings
from trimtab.core.request import Chat, Request
from trimtab.errors import KnobError, RequestError
from trimtab.knobs import Knobs
from trimtab.sampling.noise import stream_key
from trimtab.text.fitting import WITHOUT_TOOLS, fit_messages
from trimtab.text.formats.description import ChatFormat
from trimtab.text.infill.prompt import Infill
from trimtab.text.infill.template import InfillTemplate
from trimtab.text.tools import REQUIRED, Toolset

_ONE_CHOICE, _NO_STOPS, _STOP_LEFT_OUT = Knobs(n=1), Knobs(stop=[]), Knobs(include_stop=False)
_ONE_TOKEN, _ONE_ALTERNATIVE = Knobs(max_output_tokens=1, min_output_tokens=0), Knobs(logprobs=1)


@dataclass
class Plan:
    request: Request
    knobs: Knobs  # The effective ones.
    sent: Request  # What is left for the upstream to do.
    warnings: list[str]
    stops: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()  # Each one ends an infill.
    has_breaks: bool = False  # The prompt holds `infill.BREAK`, which the model may copy.
    tools: Toolset | None = None
    reply_format: ChatFormat | None = None  # By which the gateway itself reads the text.
    parses_calls: bool = False
    first: Outgoing = field(init=False)  # For choice 0.


@dataclass
class Planner:
    upstream: Upstream
    preset: Knobs
    infill_template: InfillTemplate | None
    strict: bool
    chat_format: ChatFormat | None = None

    def __post_init__(self) -> None:
        """A preset that no route can honour would fail every request."""
        chat, refusals = Request(Chat([{"role": "user", "content": " "}])), []
        for request in (chat, replace(chat, prompt=" ")):
            try:
                self._translate(request, Remote())
            except RequestError as refusal:
                refusals.append(refusal)
        if len(refusals) == 2:
            raise refusals[1]

    def plan(self, request: Request, remote: Remote) -> Plan:
        plan = self._translate(request, remote)
        if self.strict:
            refuse_warnings(plan.warnings)
        return plan

    def attempts(self, plan: Plan, remote: Remote, choice: int) -> Iterator[Outgoing]:
        """What to send for one choice; and what to send next, if that does not fit the context."""
        sent = plan.sent
        if choice:  # Its seed is unrelated to the request's neighbours, which a client may well send next.
            sent = replace(sent, knobs=Knobs(seed=stream_key(plan.knobs.seed or 0, choice, "") >> 1).over(sent.knobs))
        yield self.upstream.write(sent, remote, plan.markers) if choice else plan.first
        if self.upstream.refuses_long_limits and remote.context and sent.knobs.max_output_tokens:
            # The context ends before the limit would, so leaving the limit out is cutting it to fit.
            unlimited = replace(sent, knobs=sent.knobs.replace(max_output_tokens=None))
            yield self.upstream.write(unlimited, remote, plan.markers)

    def _translate(self, request: Request, remote: Remote) -> Plan:
        knobs = effective_knobs(request, self.preset)
        check_fit(knobs, (), remote.vocab_size)
        sent = Request(request.prompt, knobs, reuse_cache=request.reuse_cache, prediction=request.prediction)
        plan = Plan(request, knobs, sent, list(request.all_warnings))

        if isinstance(request.prompt, Chat):
            self._plan_tools(plan, request.prompt, remote)
        elif isinstance(request.prompt, Infill):
            self._plan_infill(plan, request.prompt)
        elif not request.prompt:
            raise RequestError("a gateway cannot continue an empty prompt", param="prompt")
        if knobs.n > 1:
            _override(plan, _ONE_CHOICE)
        if request.echo:
            self._plan_echo(plan)
        if request.evaluate_only:
            _override(plan, _ONE_TOKEN)  # Few upstreams can generate nothing, so one token is drawn and dropped.
        self._plan_stops(plan)
        plan.first = self.upstream.write(plan.sent, remote, plan.markers)
        self._judge(plan, plan.first.losses)
        return plan

    def _plan_tools(self, plan: Plan, chat: Chat, remote: Remote) -> None:
        plan.tools = tools = chat.tools
        required = tools is not None and tools.choice == REQUIRED
        plan.reply_format = None if plan.knobs.constraint else self.chat_format
        if remote.knows_tools and (self.upstream.forces_calls or not required):
            plan.parses_calls = bool(tools and plan.reply_format and plan.reply_format.calls)
            return
        own_forms = self.chat_format.calls if self.chat_format and not required else ()
        messages = fit_messages(chat.messages, tools.callable_tools if tools else (), WITHOUT_TOOLS, *own_forms[:1])
        plan.sent = replace(plan.sent, prompt=replace(chat, messages=messages, tools=None))
        if tools:
            plan.reply_format = self.chat_format or ChatFormat()
            plan.parses_calls = True
        if tools and plan.knobs.constraint:
            rule = "cannot be combined with tools, which the gateway itself must supply for this upstream"
            raise KnobError([plan.knobs.fault(plan.knobs.constraint, rule)])
        if tools and required:
            _override(plan, Knobs(json_schema=call_schema(tools)))

    def _plan_infill(self, plan: Plan, infill: Infill) -> None:
        if self.infill_template is None:
            return
        text, broken = render(self.infill_template, infill)
        plan.sent, plan.markers = replace(plan.sent, prompt=text), markers_of(self.infill_template)
        if broken:
            plan.has_breaks = True
            plan.warnings.append(f"a zero-width space was put inside {', '.join(broken)}, to keep it ordinary text")

    def _plan_echo(self, plan: Plan) -> None:
        if plan.knobs.logprobs is None:
            if not isinstance(plan.sent.prompt, str):
                raise RequestError("a gateway has no tokenizer, so it can echo only text", param="echo")
        elif not self.upstream.scores_prompts:
            raise RequestError("of the upstreams, only vLLM and SGLang score a prompt", param="echo")
        else:
            plan.sent = replace(plan.sent, echo=True)
            if not plan.knobs.logprobs:  # SGLang scores a prompt only when asked for alternatives.
                _override(plan, _ONE_ALTERNATIVE)

    def _plan_stops(self, plan: Plan) -> None:
        knobs, request = plan.knobs, plan.request
        if not plan.sent.knobs.constraint:
            plan.stops = knobs.stop
        elif request.min_indent or request.time_limit is not None:
            raise RequestError("a gateway cannot end constrained text by indentation or time")
        elif knobs.stop:
            plan.warnings.append(f"{knobs.spelling('stop')} is not applied, since it might cut constrained text short")
        if knobs.stop and not self._may_pass_stops(plan):
            _override(plan, _NO_STOPS)
        if knobs.include_stop and not knobs.stop_token_ids:
            _override(plan, _STOP_LEFT_OUT)

    def _may_pass_stops(self, plan: Plan) -> bool:
        """Only where the upstream cannot end the text anywhere else than the gateway would."""
        return (
            0 < len(plan.stops) <= self.upstream.most_stops
            and not (plan.knobs.include_stop or plan.knobs.min_output_tokens or plan.reply_format)
            and not any(inner in outer for inner, outer in permutations(plan.stops, 2))
        )

    def _judge(self, plan: Plan, losses: Sequence[Loss]) -> None:
        """Nobody asked for the defaults of the client's dialect, so losing one of those is only a warning."""
        if not losses:
            return
        request, refused = plan.request, []
        unasked = request.defaults.to_dict().keys() - request.knobs.to_dict().keys() - self.preset.to_dict().keys()
        for loss in losses:
            if loss.knob == "parallel_tool_calls":  # The relay drops a call too many.
                continue
            if loss.knob == "seed" and request.knobs.seed is None and self.preset.seed is None:  # It was only drawn.
                continue
            spelt = loss._replace(knob=plan.knobs.spelling(loss.knob))
            if loss.kind == "impossible" and loss.knob not in unasked:
                refused.append(spelt)
            else:
                plan.warnings.append(str(spelt))
        if refused:
            hint = "; name a template with --infill-template" * any(loss.knob == "suffix" for loss in refused)
            raise RequestError("; ".join(map(str, refused)) + hint, param=refused[0].knob, code="unsupported")


def _override(plan: Plan, knobs: Knobs) -> None:
    plan.sent = replace(plan.sent, knobs=knobs.over(plan.sent.knobs))
