"""Dividing a request: what the upstream is asked for, what the gateway supplies, and what is refused."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import TYPE_CHECKING

from trimtab.apis.upstream import Upstream, UpstreamModel
from trimtab.apis.writing import Loss, Translation
from trimtab.backends.gateway.infill import markers_of, render
from trimtab.backends.gateway.tools import call_schema
from trimtab.core.precedence import check_fit, effective_knobs, refuse_warnings
from trimtab.core.request import Chat, Request
from trimtab.errors import KnobError, RequestError
from trimtab.knobs import Knobs
from trimtab.text.fitting import WITHOUT_TOOLS, fit_messages
from trimtab.text.formats.description import ChatFormat
from trimtab.text.infill.prompt import Infill
from trimtab.text.infill.template import InfillTemplate
from trimtab.text.tools import REQUIRED, Toolset

if TYPE_CHECKING:
    from trimtab.constraints.grammar import Grammar

_ONE_CHOICE = Knobs(n=1)
_NO_STOPS = Knobs(stop=[])
_STOP_LEFT_OUT = Knobs(include_stop=False)
_NO_SUFFIX_STOP = Knobs(stop_at_suffix=False)
_ONE_TOKEN = Knobs(max_output_tokens=1, min_output_tokens=0)
_ONE_ALTERNATIVE = Knobs(logprobs=1)
UNSUPPORTED = "unsupported"  # The code of a refusal.


@dataclass
class UpstreamPlan:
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
    grammar: Grammar | None = None  # Says where a stop may end constrained text.
    first: Translation = field(init=False)  # For choice 0.


@dataclass
class UpstreamPlanner:
    upstream: Upstream
    preset: Knobs
    infill_template: InfillTemplate | None
    strict: bool
    chat_format: ChatFormat | None = None
    fresh_seeds: bool = True  # Whether the upstream is sent a seed that nobody asked for.

    def check_preset(self, remote: UpstreamModel) -> None:
        """Raise if neither a chat nor a completion can honour it, since every request would then fail."""
        try:
            self._translate(Request(Chat([{"role": "user", "content": " "}])), remote)
        except RequestError:
            self._translate(Request(" "), remote)

    def plan(self, request: Request, remote: UpstreamModel) -> UpstreamPlan:
        plan = self._translate(request, remote)
        if self.strict:
            refuse_warnings(plan.warnings)
        return plan

    def compile_constraint(self, plan: UpstreamPlan, seconds: int) -> None:
        """For a plan whose pipeline needs an acceptor. It is slow, so it belongs on a thread."""
        from trimtab.backends.gateway.judging import byte_grammar  # Few gateways ever need llguidance.

        plan.grammar = byte_grammar(plan.knobs, seconds)
        if plan.grammar is None:
            stop = plan.knobs.spelling("stop" if plan.knobs.stop else "stop_at_suffix")
            self.warn(plan, f"{stop} is not applied, since only the upstream can tell when this constraint is met")

    def warn(self, plan: UpstreamPlan, warning: str) -> None:
        if self.strict:
            refuse_warnings([warning])
        if warning not in plan.warnings:
            plan.warnings.append(warning)

    def is_asked(self, request: Request, knob: str) -> bool:
        """Whether the client or the operator set a knob, and not the defaults of the client's dialect."""
        return knob in request.knobs.given or knob in self.preset.given

    def _translate(self, request: Request, remote: UpstreamModel) -> UpstreamPlan:
        knobs = effective_knobs(request, self.preset)
        # Where only the plug-in is missing, a stage's knobs are refused with the others that need it.
        lacks_plugin = self.upstream.at_best.has_plugin and not remote.has_plugin
        check_fit(knobs, self.upstream.at_best.stages if lacks_plugin else remote.stages, remote.vocab_size)
        sent = Request(request.prompt, knobs, reuse_cache=request.reuse_cache, prediction=request.prediction)
        plan = UpstreamPlan(request, knobs, sent, list(request.all_warnings))

        if isinstance(request.prompt, Chat):
            self._plan_tools(plan, request.prompt, remote)
        elif isinstance(request.prompt, Infill):
            self._plan_infill(plan, request.prompt)
        elif not request.prompt:
            raise RequestError("a gateway cannot continue an empty prompt", param="prompt")
        if not self.fresh_seeds and not self.is_asked(request, "seed"):
            plan.sent = replace(plan.sent, knobs=plan.sent.knobs.replace(seed=None))
        if knobs.n > 1:
            _override(plan, _ONE_CHOICE)
        if request.echo:
            self._plan_echo(plan)
        if request.evaluate_only:
            _override(plan, _ONE_TOKEN)  # Few upstreams can generate nothing, so one token is drawn and dropped.
        if knobs.stop_at_suffix:
            _override(plan, _NO_SUFFIX_STOP)  # The output pipeline applies it.
        self._plan_stops(plan)
        plan.first = self.upstream.write(plan.sent, remote, plan.markers)
        self._judge_losses(plan, remote)
        return plan

    def _plan_tools(self, plan: UpstreamPlan, chat: Chat, remote: UpstreamModel) -> None:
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

    def _plan_infill(self, plan: UpstreamPlan, infill: Infill) -> None:
        if self.infill_template is None:
            return
        text, broken = render(self.infill_template, infill)
        plan.sent = replace(plan.sent, prompt=text)
        plan.markers = markers_of(self.infill_template)
        if broken:
            plan.has_breaks = True
            plan.warnings.append(f"a zero-width space was put inside {', '.join(broken)}, to keep it ordinary text")

    def _plan_echo(self, plan: UpstreamPlan) -> None:
        if plan.knobs.logprobs is None:
            if not isinstance(plan.sent.prompt, str):
                raise RequestError("a gateway has no tokenizer, so it can echo only text", param="echo")
        elif not self.upstream.scores_prompts:
            raise RequestError("of the upstreams, only vLLM and SGLang score a prompt", param="echo")
        else:
            plan.sent = replace(plan.sent, echo=True)
            if not plan.knobs.logprobs:  # SGLang scores a prompt only when asked for alternatives.
                _override(plan, _ONE_ALTERNATIVE)

    def _plan_stops(self, plan: UpstreamPlan) -> None:
        knobs = plan.knobs
        request = plan.request
        if not plan.sent.knobs.constraint:
            plan.stops = knobs.stop
        elif request.min_indent or request.time_limit is not None:
            raise RequestError("a gateway cannot end constrained text by indentation or time")
        if knobs.stop and not self._may_pass_stops(plan):
            _override(plan, _NO_STOPS)
        if knobs.include_stop and not knobs.stop_token_ids:
            _override(plan, _STOP_LEFT_OUT)

    def _may_pass_stops(self, plan: UpstreamPlan) -> bool:
        """Only where the upstream cannot end the text anywhere else than the gateway would."""
        return (
            0 < len(plan.stops) <= self.upstream.most_stops
            and not (plan.knobs.include_stop or plan.knobs.min_output_tokens or plan.reply_format)
            and not plan.knobs.stop_at_suffix
            and not any(inner in outer for inner, outer in permutations(plan.stops, 2))
        )

    def _judge_losses(self, plan: UpstreamPlan, remote: UpstreamModel) -> None:
        """Nobody asked for the defaults of the client's dialect, so losing one of those is only a warning."""
        refused = []
        for loss in plan.first.losses:
            if loss.knob == "parallel_tool_calls":  # The relay drops a call too many.
                continue
            if loss.knob == "seed" and not self.is_asked(plan.request, "seed"):  # It was only drawn.
                continue
            is_default = loss.knob in plan.request.defaults.to_dict() and not self.is_asked(plan.request, loss.knob)
            if loss.kind == "impossible" and not is_default:
                refused.append(loss)
            else:
                plan.warnings.append(_described(loss, plan.knobs))
        if not refused:
            return
        names = [loss.knob for loss in refused]
        reasons = [_described(loss, plan.knobs) for loss in refused]
        if "suffix" in names:
            reasons.append("name a template with --infill-template")
        if advice := self.upstream.advice(names, remote):
            reasons.append(advice)
        raise RequestError("; ".join(reasons), param=plan.knobs.spelling(names[0]), code=UNSUPPORTED)


def _described(loss: Loss, knobs: Knobs) -> str:
    return str(loss._replace(knob=knobs.spelling(loss.knob)))


def _override(plan: UpstreamPlan, knobs: Knobs) -> None:
    plan.sent = replace(plan.sent, knobs=knobs.over(plan.sent.knobs))
